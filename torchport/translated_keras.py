"""The files with which a compiled Keras model trains on. They are those of a training op."""

from pathlib import Path
from typing import Any

from torchport.optim import TFOptimizer
from torchport.runtime import StepModule
from torchport.translated import account_for_recipe, read_like, start_module, write_run
from torchport.translation.keras_training.plan import KerasTraining, for_network
from torchport.translation.keras_training.source import RATE, training_source
from torchport.translation.pipeline import Translation
from torchport.translation.training.source import Pruning
from torchport_compat.checkpoint.keras_state import AVERAGE
from torchport_compat.printing import listed
from torchport_compat.recipes import Recipe


def write_keras_training(
    folder: Path,
    translation: Translation,
    plan: KerasTraining,
    recipe: Recipe | None,
    steps_per_epoch: int | None,
) -> list[str]:
    """Add the files for training to a folder that has the network. Return notes for the user."""
    network, plan = translation.module(), for_network(plan, translation)
    pruning = None if recipe is None else Pruning(True, steps_per_epoch)
    source = training_source(plan, translation, network, pruning)
    # A schedule that is left to write would raise. Loading the checkpoint asks it anew.
    stand_ins: dict[str, Any] = {RATE: lambda step: 0.0} if RATE in source.missing else {}
    module = start_module(folder, source.text, translation, network, plan.step, recipe, stand_ins)
    notes = [*plan.notes, *account_for_recipe(recipe, module)]
    _load_state(module, plan, translation)
    write_run(folder, module, source.batch, recipe)
    if source.missing:
        notes.append(f"Left for you to write in training.py: {listed(source.missing, 10)}.")
    return notes


def _load_state(module: StepModule, plan: KerasTraining, translation: Translation) -> None:
    (optimizer,) = module.named_optimizers.values()
    assert isinstance(optimizer, TFOptimizer)
    optimizer.set_global_step(plan.step)
    if plan.slots and plan.state.momentum_product is not None:
        for group in optimizer.param_groups:
            group["momentum_product"] = plan.state.momentum_product
    network = module.get_network()
    parameters = dict(network.named_parameters())

    def read(slot: str) -> dict[str, Any]:
        twins = {variable: own[slot] for variable, own in plan.slots.items() if slot in own}
        return read_like(translation, twins, parameters)

    slots = {slot: read(slot) for slot in optimizer.slot_names}
    for name in next(iter(slots.values()), ()):
        optimizer.load_slots(
            parameters[name], {s: own[name] for s, own in slots.items()}, plan.updates
        )
    if plan.optimizer.average is not None:
        module.get_submodule("averaged").load_state_dict(network.state_dict() | read(AVERAGE))
