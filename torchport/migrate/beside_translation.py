"""Running a module beside its graph's translation, before the load changes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from itertools import islice, permutations, product
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchport.migrate.in_place import LargeWeights
from torchport.migrate.translation_verdict import TOLERANCE, agrees, verdict
from torchport.migrate.verification.activations import capture, to_array
from torchport.migrate.verification.difference import Array
from torchport.migrate.verification.pairing import pair_layers
from torchport.migrate.verification.recording import Recorded
from torchport.migrate.verification.reference import Reference, scope_of
from torchport.migrate.verification.running import ForwardPass, using_batch_statistics
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.graph import TensorSpec
from torchport_compat.mapping.forward_graph import FORMS, ForwardGraph
from torchport_compat.mapping.observer import Trace
from torchport_compat.mapping.plan import MappingPlan
from torchport_compat.mapping.trace import module_tensors, runnable
from torchport_compat.torch_utils import trees
from torchport_compat.torch_utils.binding import as_tensors, bind_inputs
from torchport_compat.torch_utils.state import dry_run, on_cpu

_MOST_TRIALS = 8  # of the ways to give the example inputs to the graph
_MOST_INPUTS = 6
_LAYER_ENDS = {*FORMS, "BiasAdd", "Add", "AddV2"}


@contextmanager
def translated_graph(path: StrPath, known: ForwardGraph | None) -> Iterator[ForwardGraph]:
    """The graph that the translator reads: `known`, with its calls opened, or a Keras file's."""
    # The translator is a large import, and a load with no graph has no use for it.
    from torchport.translation.reading import read_model
    from torchport.translation.saved_model import flatten

    if known is not None:
        yield ForwardGraph(flatten(known.whole)) if known.whole.has_objects else known
        return
    graph = read_model(path)
    with graph.checkpoint or nullcontext():
        yield ForwardGraph(graph)


def compare_with_translation(
    graph: ForwardGraph,
    module: nn.Module,
    plan: MappingPlan,
    trace: Trace,
    values: Mapping[str, Tensor],
    large: LargeWeights,
    example_inputs: Any,
) -> tuple[str, bool]:
    """A sentence on how the module compares once it has `values`, and whether it differs.

    The weights in `large` are left with undefined values.

    Raises:
        Exception: Whatever keeps either side from running.
    """
    if any(p.dtype in (torch.float16, torch.bfloat16) for p in module.parameters()):
        raise ConfigError("The module is in half precision.")
    nodes = {variable.key or name: name for name, variable in graph.whole.variables.items()}

    def layer_of(variable: str) -> str:
        return scope_of(nodes.get(variable, variable))

    ran = {m.variable for m in plan.matches if m.parameter in trace.flow.first_use}
    idle = {source.ports[0].name for source, _ in plan.pairs} - ran
    foreign = {*plan.ignored, *plan.unused, *(mismatch.variable for mismatch in plan.mismatched)}
    network = runnable(module)
    with large.released():  # so that the translation's weights and the module's take turns
        reference, is_whole = _reference(graph, ran, idle, foreign.intersection(graph.uses))
        specs = list(reference.inputs.values())
        given = _in_fixed_batch(as_tensors(example_inputs, module, "cpu"), specs)
        inputs = bind_inputs(network, _telling(given))
        recordings = _record(reference, [*map(to_array, trees.tensors(inputs.arguments))])
        draws = [_drawn_at_random(reference, recording) for recording in recordings]
        reference.drop_weights()
    large.read()
    sizes = {tensor.value.size for recording in recordings for tensor in recording}
    skipped = {*map(layer_of, idle)} - {*map(layer_of, ran)}
    paths = {layer_of(m.variable): m.parameter.rpartition(".")[0] for m in reversed(plan.matches)}
    norms = _in_training(reference, paths, values)
    with on_cpu(module, shared=large), dry_run(module, weights=False), ExitStack() as modes:
        for path in norms:
            modes.enter_context(using_batch_statistics(module.get_submodule(path)))
        tensors = module_tensors(module)
        for name, value in values.items():
            tensors[name].copy_(value)
        with capture(network, sizes) as activations:
            results = [*map(to_array, trees.tensors([network(*inputs.args, **inputs.kwargs)]))]
    run = ForwardPass(False, (), {}, activations)
    trials = []
    for recording, drawn in zip(recordings, draws, strict=True):
        compared = [x for x in recording if x.kind != "input" and x.name not in skipped]
        trials.append((pair_layers(compared, run, {}, TOLERANCE), drawn))
    pairs, drawn = max(trials, key=lambda trial: sum(map(agrees, trial[0])))
    if not all(np.isfinite(pair.recorded.value).all() for pair in pairs if not agrees(pair)):
        raise ConfigError("The translation computes NaN or infinity from example_inputs.")
    if not all(map(agrees, pairs)):  # what follows from random draws proves nothing
        pairs = [pair for pair in pairs if pair.recorded.name not in drawn]
        is_whole &= not drawn
    text, differs = verdict(pairs, results if is_whole else None, reference.has_only_layers, paths)
    if norms:
        text += " Its batch norms used the batch's statistics, as the graph's do."
    return text, differs


def _record(reference: Reference, examples: Sequence[Array]) -> list[list[Recorded]]:
    """A recording for each way of feeding the examples that works."""
    specs = list(reference.inputs.values())
    recordings, failure = [], ConfigError(f"The graph takes other inputs: {[*reference.inputs]}.")
    for fed in islice(_ways_to_feed(examples, specs), _MOST_TRIALS):
        try:
            recordings.append(reference.record(fed))
        except (RuntimeError, IndexError, ValueError) as error:
            failure = ConfigError(f"The translation fails on example_inputs: {error}")
    if not recordings:
        raise failure
    return recordings


def _drawn_at_random(reference: Reference, recording: Sequence[Recorded]) -> set[str]:
    """The names of the recorded tensors that change with the seed."""
    again = reference.record([x.value for x in recording if x.kind == "input"], seed=1)
    twice = zip(recording, again, strict=True)
    return {a.name for a, b in twice if not np.array_equal(a.value, b.value, equal_nan=True)}


def _reference(
    graph: ForwardGraph, ran: set[str], idle: set[str], foreign: set[str]
) -> tuple[Reference, bool]:
    """The translation up to the graph's outputs (True), or else as far as the module follows it.

    The sets hold variables: those that the module ran, holds but did not run, and lacks.
    """
    if not foreign:
        with suppress(ConfigError):  # a graph with several networks has no evident outputs
            return Reference(graph.whole), True
    # Where a layer runs twice, nothing says which of the two the module stands for.
    twice = {v for v in ran if sum(node.op in FORMS for node, _ in graph.readers(v)) > 1}
    barred = {graph.uses[v].node.name for v in idle | foreign | twice if v in graph.uses}
    for name, node in graph.nodes.items():
        if any(ref.node in barred for ref in node.inputs):
            barred.add(name)
    nodes = (use.node for variable, use in graph.uses.items() if variable in ran)
    ends = {x.name: x for x in nodes if x.op in _LAYER_ENDS and x.name not in barred}
    ends = {name: x for name, x in ends.items() if {"while", "cond"}.isdisjoint(name.split("/"))}
    earlier = graph.whole.needed(ref.node for node in ends.values() for ref in node.inputs)
    if not (last := [name for name in ends if name not in earlier]):
        raise ConfigError("No part of the graph takes the module's inputs and matches its layers.")
    return Reference(graph.whole, outputs=last), False


def _in_training(
    reference: Reference, paths: Mapping[str, str], values: Mapping[str, Tensor]
) -> list[str]:
    """The norms that the graph trains. One whose average never moved has no other mode."""
    means = {
        name.rpartition(".")[0]
        for name, x in values.items()
        if name.endswith("running_mean") and x.any()
    }
    return [paths[scope] for scope in reference.batch_normed if paths.get(scope) in means]


def _in_fixed_batch(inputs: Any, specs: Sequence[TensorSpec]) -> Any:
    """Repeat a single example, if the graph takes only batches of one size."""
    sizes = {spec.shape[0] if spec.shape else None for spec in specs}
    tensors = list(trees.tensors([inputs]))
    if len(sizes) != 1 or not (size := sizes.pop()) or any(x.shape[:1] != (1,) for x in tensors):
        return inputs
    return trees.map_arrays(lambda x: torch.cat([x] * size), inputs)


def _telling(inputs: Any) -> Any:
    """Random numbers in place of zeros or ones, on which most slips have no effect."""
    random = torch.Generator().manual_seed(0)

    def vary(x: Any) -> Any:
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        if is_float and x.numel() > 1 and x.min() == x.max():
            return x + 2 * torch.rand(x.shape, generator=random, dtype=x.dtype) - 1
        return x

    return trees.map_arrays(vary, inputs)


def _ways_to_feed(examples: Sequence[Array], specs: Sequence[TensorSpec]) -> Iterator[list[Array]]:
    """The examples in each order and layout that the graph's inputs could take."""
    for order in permutations(examples, len(specs)) if len(examples) <= _MOST_INPUTS else ():
        yield from map(list, product(*map(_layouts, order, specs)))


def _layouts(example: Array, spec: TensorSpec) -> list[Array]:
    if (example.dtype.kind == "f") != str(spec.dtype).startswith("float"):
        return []
    views = [np.moveaxis(example, 1, -1), example] if example.ndim > 2 else [example]
    sizes = [size or 0 for size in (spec.shape or ())[1:]]
    if 0 < len(sizes) < example.ndim - 1 and prod(sizes) == prod(example.shape[1:]):
        views = [view.reshape(-1, *sizes) for view in views]  # the graph takes its images flat
    return [np.asarray(view, spec.dtype, order="C") for view in views if _fits(view, spec)]


def _fits(example: Array, spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    sizes = zip(spec.shape[1:], example.shape[1:], strict=False)
    return len(spec.shape) == example.ndim and all(size in (None, ours) for size, ours in sizes)
