"""Loading a TensorFlow checkpoint into a module and its optimizers."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchport.migrate.beside_translation import compare_with_translation, translated_graph
from torchport.migrate.in_place import LargeWeights
from torchport.migrate.keras_optimizer import keras_settings, name_keras_slots
from torchport.migrate.report import LoadReport, ambiguities, explain, mapping_error
from torchport.migrate.setting_checks.layers import setting_problems
from torchport.migrate.setting_checks.training import graph_problems, keras_problems
from torchport.migrate.slots import SlotReader
from torchport_compat import checks
from torchport_compat.checkpoint import Checkpoint, open_checkpoint
from torchport_compat.checkpoint.roles import Kind, Role, classify
from torchport_compat.errors import ConfigError, TorchportWarning, printable
from torchport_compat.files import StrPath
from torchport_compat.mapping.checkpoint_metadata import read_metadata
from torchport_compat.mapping.plan import MappingPlan
from torchport_compat.mapping.planner import Variables, make_plan
from torchport_compat.mapping.rules import NameMap, draft_map, draft_warnings, read_rules
from torchport_compat.mapping.spectral_norm import fit_vectors, vectors_of
from torchport_compat.mapping.trace import module_tensors, trace_module
from torchport_compat.mapping.values import assemble, by_parameter, read_tensor
from torchport_compat.printing import listed
from torchport_compat.torch_utils.optimizers import parameters_of
from torchport_compat.torch_utils.wrappers import unwrap


def load_tf_checkpoint(
    module: nn.Module,
    path: StrPath,
    *,
    example_inputs: Any = None,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    name_map: NameMap | None = None,
    strict: bool = True,
    scope: str | None = None,
    moving_averages: bool = False,
    forget_bias: float | None = None,
    updates: int | None = None,
    compare: bool = True,
) -> LoadReport:
    """Load a checkpoint's weights, pruning masks, optimizer slots and step, without TensorFlow.

    Layers are matched by the rules in `name_map`, then by their names, by the graph and by the
    order in which they run. Pruned weights are set to zero. If anything raises, the module and the
    optimizers are as they were.

    Args:
        module: The port, made of any layers and under any names.
        path: A model directory, a checkpoint, a SavedModel or a Keras file.
        example_inputs: A tuple of `forward`'s arguments, a dictionary of them by name, or the only
            one. One run on them shows the order of the layers and of each flatten. Without them,
            neither can be checked.
        optimizer: The optimizer that takes the slots, or several in the order TensorFlow made them.
        name_map: A YAML map's path or text, the same as a dict, or `{TensorFlow's name: yours}`.
        strict: If false, load what fits and list the rest in the report, as for fine-tuning.
        scope: Consider only the variables under this scope.
        moving_averages: Load each weight's moving average in its place, where it has one.
        forget_bias: What TensorFlow 1's LSTM cells added to the forget gate. By default the graph
            says, or else it is taken to be 1.
        updates: How many updates the optimizer has made. By default the checkpoint says.
        compare: Given example inputs and a graph, run the graph's translation beside
            the module, and warn of the first layer that differs.

    Returns:
        A report that says what happened to every variable and every parameter. Print it for a
        table.

    Raises:
        CheckpointError: If the checkpoint is missing or damaged.
        MappingError: If a variable or a parameter is left over, ambiguous or of the wrong shape.

    Example:
        >>> from torchport.demo import DigitsNet, copy_run
        >>> net, images = DigitsNet(), torch.zeros(1, 1, 8, 8)
        >>> load_tf_checkpoint(net, copy_run("tf_run"), example_inputs=(images,)).global_step
        120
    """
    optimizers = _checked(module, optimizer)
    forget_bias = None if forget_bias is None else checks.number("forget_bias", forget_bias)
    updates = checks.optional_count("updates", updates, least=0)
    module = unwrap(module)  # DDP and the compiler must not take part in the trial run
    rules = read_rules(name_map)
    with open_checkpoint(path) as checkpoint:
        roles, metadata = classify(checkpoint), read_metadata(checkpoint)
        shapes = {name: checkpoint.info(name).shape for name in checkpoint}
        if example_inputs is None:
            example_inputs = getattr(module, "example_input_array", None)
        large, trace = LargeWeights(checkpoint), None
        if example_inputs is not None:
            overwrites_all = large.is_enabled and strict and not rules.keep
            trace = trace_module(module, example_inputs, weights=not overwrites_all)
        tensors = _materialized(module)
        variables = Variables(shapes, roles, metadata)
        plan = make_plan(variables, module, trace, rules, scope=scope, forget_bias=forget_bias)
        if not plan.is_complete and (strict or not plan.matches):
            headline = f"Cannot load {checkpoint.path} into {type(module).__name__}:"
            raise mapping_error(headline, explain(plan, shapes, tensors), draft_map(plan, rules))

        report = _report(checkpoint, plan)
        averages = _averages(roles, plan, report, chosen=moving_averages)
        values = _read_values(checkpoint, plan, tensors, averages, large, report)
        if unstored := fit_vectors(values, tensors):
            report.warnings.append(
                f"The spectral norm of {listed(unstored)} has no `u` in the checkpoint, so its "
                "power iteration was run from scratch. Check that TensorFlow's layer was "
                "normalized."
            )
        step, settings = report.global_step, keras_settings(checkpoint, roles) if optimizers else {}
        roles |= name_keras_slots(checkpoint, settings.get("family"))
        slots = SlotReader(checkpoint, roles, plan.matches, tensors, step, metadata.graph)
        pending = slots.read(optimizers, updates)

    report.slots = pending.slots
    listed_already = {*report.names, *plan.unused, *plan.ignored, *pending.slots}
    listed_already.update(mismatch.variable for mismatch in plan.mismatched)
    report.other = {n: str(role.kind) for n, role in roles.items() if n not in listed_already}
    if trace is None:
        report.notes.append("Without example_inputs, order and flattens could not be checked.")
    report.warnings += [*ambiguities(plan), *draft_warnings(name_map, plan)]
    report.warnings += pending.warnings + setting_problems(
        plan, module, trace, metadata, optimizers
    )
    if len(optimizers) == 1:
        report.warnings += keras_problems(settings, metadata.configs, module, optimizers[0])
    if optimizers and (graph := metadata.graph) and not graph.whole.has_objects:
        with _noting_failure(report, "The training op could not be checked."):
            found = graph_problems(graph.whole, plan, module, optimizers, step)
            report.warnings = list(dict.fromkeys([*report.warnings, *found]))
    has_graph = metadata.graph or (metadata.configs and checkpoint.format in ("hdf5", "keras"))
    if compare and trace is not None and has_graph:
        with _noting_failure(report, "The module was not compared with the translation."):
            if averages:
                raise ConfigError("It takes moving averages, and the graph does not.")
            with translated_graph(path, metadata.graph) as graph:
                verdict, differs = compare_with_translation(
                    graph, module, plan, trace, values, large, example_inputs
                )
            (report.warnings if differs else report.notes).append(verdict)
    elif compare and trace is not None:
        report.notes.append("With no graph, the module's outputs were not compared.")
    for warning in report.warnings:  # first, since a filter may turn one into an error
        warnings.warn(printable(warning), TorchportWarning, stacklevel=2)
    large.read()
    with torch.no_grad():
        for name, value in values.items():
            tensors[name].copy_(value)
    pending.write()
    return report


@contextmanager
def _noting_failure(report: LoadReport, consequence: str) -> Iterator[None]:
    """A check that cannot run must not stop a load, whatever the graph or the module raises."""
    try:
        yield
    except Exception as error:
        reason = str(error).partition("\n")[0]
        report.notes.append(f"{consequence} {reason}")


def _checked(module: object, optimizer: Any) -> list[Optimizer]:
    if not isinstance(module, nn.Module):
        raise ConfigError(
            f"The first argument must be an nn.Module, not a {type(module).__name__}. "
            "Call load_tf_checkpoint(module, path)."
        )
    given = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
    optimizers: list[Any] = [_unwrap_optimizer(item) for item in given if item is not None]
    ours = {id(parameter) for parameter in module.parameters()}
    for item in optimizers:
        if not isinstance(item, Optimizer):
            raise ConfigError(
                f"optimizer must be a torch optimizer or a list of them, not {item!r}. Make one "
                "with torchport.optim.create(name, module.parameters())."
            )
    if optimizers and ours.isdisjoint(map(id, parameters_of(*optimizers))):
        raise ConfigError(
            "The optimizer holds none of this module's parameters. Give it module.parameters()."
        )
    return optimizers


def _unwrap_optimizer(optimizer: Any) -> Any:
    """The optimizer inside a wrapper, such as those that Lightning hands out."""
    inner = getattr(optimizer, "optimizer", None)
    return inner if isinstance(inner, Optimizer) else optimizer


def _materialized(module: nn.Module) -> dict[str, Tensor]:
    tensors = module_tensors(module)
    if lazy := [name for name, tensor in tensors.items() if nn.parameter.is_lazy(tensor)]:
        raise ConfigError(
            f"The lazy parameters {listed(lazy)} have no shape yet. Pass example_inputs that "
            "reach them, or run the module once."
        )
    if meta := [name for name, tensor in tensors.items() if tensor.is_meta]:
        raise ConfigError(f"{listed(meta)} are on the meta device. Call module.to_empty() first.")
    return tensors


def _report(checkpoint: Checkpoint, plan: MappingPlan) -> LoadReport:
    return LoadReport(
        checkpoint.path,
        checkpoint.step or 0,
        plan.matches,
        missing=plan.missing,
        unused=plan.unused,
        mismatched=plan.mismatched,
        constants=plan.constants,
        ignored=plan.ignored,
        kept=plan.kept,
        warnings=list(plan.warnings),
    )


def _averages(
    roles: Mapping[str, Role], plan: MappingPlan, report: LoadReport, *, chosen: bool
) -> dict[str, str]:
    """The moving average to read in place of each variable."""
    loaded = {match.variable for match in plan.matches}.difference(plan.ignored)
    averages = {
        role.owner: name
        for name, role in reversed(list(roles.items()))
        if role.kind is Kind.MOVING_AVERAGE and role.owner in loaded
    }
    if chosen and not averages:
        raise ConfigError(
            f"{report.path} holds no moving averages of these weights. Leave moving_averages off."
        )
    if averages:
        report.notes.append(
            f"Both the weights and moving averages are there ({listed([*averages.values()], 1)}). "
            + (
                "The averages were loaded."
                if chosen
                else "The weights were loaded; moving_averages=True loads the averages."
            )
        )
    return averages if chosen else {}


def _read_values(
    checkpoint: Checkpoint,
    plan: MappingPlan,
    tensors: Mapping[str, Tensor],
    averages: Mapping[str, str],
    large: LargeWeights,
    report: LoadReport,
) -> dict[str, Tensor]:
    """The values that `large` does not take. Masks, and what they hide, go in the report."""

    def read_weight(variable: str) -> Tensor:
        return read_tensor(checkpoint, averages.get(variable, variable))

    values = {name: torch.tensor(value) for name, value in plan.constants.items()}
    for name, matches in by_parameter(plan.matches).items():
        target = torch.zeros_like(tensors[name]) if name in plan.zero_filled else tensors[name]
        is_masked = any(match.variable in plan.masks for match in matches)
        stored = averages.get(matches[0].variable, matches[0].variable)
        if not (is_masked or vectors_of(name, tensors)) and large.add(target, matches, stored):
            continue
        values[name] = assemble(matches, read_weight, target, constants=True)
        if is_masked:
            everything = torch.ones(target.shape, dtype=torch.bool)
            mask = assemble(matches, partial(_read_mask, checkpoint, plan), everything)
            report.masks[name] = mask.contiguous()
            report.unmasked[name] = values[name].to(target.dtype).contiguous()
            values[name] = values[name].masked_fill(~mask, 0)
    return values


def _read_mask(checkpoint: Checkpoint, plan: MappingPlan, variable: str) -> Tensor:
    mask = torch.ones(checkpoint.info(variable).shape, dtype=torch.bool)
    for name in plan.masks.get(variable, ()):
        mask &= read_tensor(checkpoint, name) != 0
    return mask
