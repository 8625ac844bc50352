"""The files with which a translated run trains on: `training.py`, its checkpoint and `fit.yaml`."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
import yaml
from torch import Tensor

from torchport.optim import TFOptimizer
from torchport.recipes.quantizing import make_plans
from torchport.runtime import StepModule
from torchport.runtime.checkpointing.files import write_checkpoint
from torchport.runtime.checkpointing.module_state import take_snapshot
from torchport.sparsity.names import ParameterNames
from torchport.translation.pipeline import Translation
from torchport.translation.training.groups import group_updates
from torchport.translation.training.plan import Training, TrainingError
from torchport.translation.training.revising import parameters_of, reads_pruned_values
from torchport.translation.training.source import CHECKPOINT, RECIPE, Pruning, training_source
from torchport_compat.files import write_text
from torchport_compat.graph import Graph
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.values import assemble, by_parameter, read_tensor
from torchport_compat.printing import counted, listed
from torchport_compat.recipes import Recipe
from torchport_compat.recipes.modifiers import Distillation

_FURTHER_STEPS = 1000  # for `fit.yaml`, where no recipe says when the run ends


def write_training(
    folder: Path,
    translation: Translation,
    training: Training,
    recipe: Recipe | None,
    steps_per_epoch: int | None,
) -> list[str]:
    """Add the files for training to a folder that has the network. Return notes for the user."""
    graph, inputs = translation.graph, translation.request.inputs
    notes = [*training.notes, *_account_for_others(training, translation, recipe)]
    is_pruned = recipe is not None or translation.masks
    pruning = Pruning(recipe is not None, steps_per_epoch) if is_pruned else None
    network = translation.module()
    source = training_source(training, translation, network, pruning)
    module = start_module(folder, source, translation, network, training.step, recipe)
    notes += account_for_recipe(recipe, module)
    notes += _load_slots(module, graph, training, translation)
    _load_averages(module, graph, training, translation)
    write_run(folder, module, [translation.input_names[ref] for ref in inputs], recipe)
    return notes


def start_module(
    folder: Path,
    source: str,
    translation: Translation,
    network: torch.nn.Module,
    step: int,
    recipe: Recipe | None,
    stand_ins: Mapping[str, Any] | None = None,
) -> StepModule:
    """Write `training.py` and the recipe. Return its module, with `network`'s weights, at `step`.

    In that module, `stand_ins` take the place of the file's functions of the same names.
    """
    write_text(folder / "training.py", source)
    if recipe is not None:
        recipe.save(folder / RECIPE)
    with torch.random.fork_rng([]), torch.inference_mode(False):
        training = import_training(folder)
        vars(training).update(stand_ins or {})
        module: StepModule = training.Training()
    checkpoint = translation.graph.checkpoint
    assert checkpoint is not None
    module.import_tf_checkpoint(checkpoint.path, optimizer=None, name_map=folder / "map.yaml")
    module.get_network().load_state_dict(network.state_dict())  # no checkpoint has its constants
    module.global_step = step
    assert module.tf_import is not None
    module.tf_import["global_step"] = step
    if translation.graph.keras:  # a recipe says "dense/kernel", which is no key of the file
        module.tf_import["names"] = parameters_of(translation)
    if recipe is not None:  # so that a name which matches nothing shows now
        ParameterNames(module.get_network(), [module.tf_import["names"]], module).resolve(recipe)
    return module


def write_run(
    folder: Path, module: StepModule, batch: Sequence[str], recipe: Recipe | None
) -> None:
    """Write the module's checkpoint, and `fit.yaml` for batches with these parts."""
    write_checkpoint(take_snapshot(module), folder / CHECKPOINT)
    has_end = recipe is not None and recipe.end_epoch is not None
    write_text(folder / "fit.yaml", _fit_settings(batch, None if has_end else module.global_step))


def import_training(folder: Path) -> ModuleType:
    """Import a folder's `training.py` with its own `model.py`, leaving `sys.modules` alone."""
    before = {name: sys.modules.pop(name, None) for name in ("model", "training")}
    try:
        for name in before:
            path = folder.resolve() / f"{name}.py"
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = str(path)
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        return module
    finally:
        for name, earlier in before.items():
            sys.modules.pop(name, None)
            sys.modules.update({name: earlier} if earlier else {})


def _account_for_others(
    training: Training, translation: Translation, recipe: Recipe | None
) -> Iterator[str]:
    """Refuse a write that would change the network's results, and say which are left out."""
    masks = set(translation.masks.values())
    done = {*translation.updated, *training.changes}
    others = {name: node for name, node in training.others.items() if name not in done}
    for name, node in others.items():
        if name in translation.homes and name not in masks:
            raise TrainingError(node, f"changes {name!r}, which the network reads")
    if left := [name for name in others if name not in masks]:
        yield f"The training op also writes {listed(left, 2)}, which the network does not read."
    written = {
        *training.others,
        *training.counters,
        *(average.average for average in training.averages),
    }
    if extra := [name for name in sorted(translation.updated) if name not in written]:
        yield (
            f"The training op does not itself update {listed(extra, 2)}. The network does, as if "
            "the update ops ran together with it."
        )
    apart = {n: op for n, op in training.elsewhere.items() if n not in {*done, *masks}}
    if apart := {name: op for name, op in apart.items() if name in translation.homes}:
        yield (
            f"Ops outside the training op, such as {next(iter(apart.values())).name}, change "
            f"{listed(list(apart), 2)}. If the program ran them, add that to training.py."
        )
    if training.changes:
        yield (
            f"Each step sets {listed(list(training.changes), 2)} from its last batch. With several "
            "processes, each one does so from its own."
        )
    if training.keeps_masks:
        yield (
            "A penalty reads the weights under the pruning masks, so the network multiplies by "
            "the masks as the graph does, and holds them fixed. Give --recipe to continue "
            "pruning."
        )
    elif reads_pruned_values(training, translation):
        yield "Pruned weights are now zero, so their share of the penalty is gone from the loss."
    if masks and recipe is None:
        yield (
            f"Training holds {counted(len(masks), 'mask')} fixed. Give --recipe to continue "
            "pruning."
        )


def account_for_recipe(recipe: Recipe | None, module: StepModule) -> Iterator[str]:
    """Refuse layers that the network lacks, and say what the recipe leaves to the user."""
    if recipe is None:
        return
    for modifier, _ in make_plans(recipe, module.get_network(), module):
        yield (
            f"{modifier.where}: quantization in the {modifier.form} form. If its keys fit both "
            "forms, `torchport recipe convert --quantization-form` makes a recipe in the other."
        )
    if recipe.of_type(Distillation):
        yield "The recipe distills, so give teacher= to the RecipeCallback in training.py."


def _load_slots(
    module: StepModule, graph: Graph, training: Training, translation: Translation
) -> Iterator[str]:
    """The graph says which slots are this op's, where names alone would leave it open."""
    parameters = dict(module.get_network().named_parameters())
    unsaved = []
    for planned in group_updates(training.updates):
        optimizer = module.named_optimizers[planned.name]
        assert isinstance(optimizer, TFOptimizer)
        optimizer.set_global_step(training.step)
        saved = []
        for update in planned.updates:
            is_saved = all(graph.variables[slot].key for slot in update.slots.values())
            saved += [update] if is_saved else []
            unsaved += [] if is_saved else [update.variable]
        counts = {m.parameter: u.count for u in saved for m in translation.homes[u.variable]}
        slots = {
            slot: _laid_out(
                graph, translation, {u.variable: u.slots[slot] for u in saved}, parameters
            )
            for slot in optimizer.slot_names
        }
        for name, count in counts.items():
            optimizer.load_slots(
                parameters[name], {s: own[name] for s, own in slots.items()}, count
            )
    if unsaved:
        yield (
            f"The checkpoint has no slots for {listed(unsaved, 2)}, so they start from their "
            "initial values."
        )


def _load_averages(
    module: StepModule, graph: Graph, training: Training, translation: Translation
) -> None:
    if kept := training.averages_beside(translation.homes):
        state = module.get_network().state_dict()
        saved = {a.variable: a.average for a in kept if graph.variables[a.average].key}
        averages = _laid_out(graph, translation, saved, state)
        module.get_submodule("averaged").load_state_dict(state | averages)


def _laid_out(
    graph: Graph, translation: Translation, twins: Mapping[str, str], like: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """The values of each variable's twin, such as a slot, in the layouts of its parameters."""
    keys = {variable: str(graph.variables[twin].key) for variable, twin in twins.items()}
    return read_like(translation, keys, like)


def read_like(
    translation: Translation, twins: Mapping[str, str], like: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A tensor of the checkpoint for each variable, in the layouts of the variable's parameters."""
    graph = translation.graph
    matches: list[Match] = [m for variable in twins for m in translation.homes[variable]]
    keys = {graph.variables[variable].key: twin for variable, twin in twins.items()}

    def read(key: str) -> Tensor:
        assert graph.checkpoint is not None
        return read_tensor(graph.checkpoint, keys[key])

    return {
        name: assemble(own, read, torch.zeros_like(like[name]))
        for name, own in by_parameter(matches).items()
    }


def _fit_settings(inputs: Sequence[str], step: int | None) -> str:
    data = {"path": "data.npz", "inputs": list(inputs), "batch_size": 32}
    settings = {
        "model": {"class_path": "training.load"},
        "data": {"class_path": "torchport.runtime.NpzData", "init_args": data},
        **({} if step is None else {"trainer": {"max_steps": step + _FURTHER_STEPS}}),
    }
    return (
        "# For `torchport fit`. Name a file with one array for each input, or any other\n"
        "# LightningDataModule whose batches are tuples of those.\n"
        + yaml.safe_dump(settings, sort_keys=False, default_flow_style=None)
    )
