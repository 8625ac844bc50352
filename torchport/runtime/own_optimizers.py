"""Optimizers and schedulers that a user's `configure_optimizers` makes anew for each `fit`."""

import warnings
from typing import Any

from lightning.pytorch import Trainer
from torch.optim import Optimizer

from torchport.runtime.logic import StepLogic, overrides
from torchport.runtime.optimizer_state import OtherOptimizersError, could_have_saved
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.torch_utils.optimizers import parameters_of


def adopt_optimizers(module: StepLogic, trainer: Trainer, *, is_resuming: bool) -> None:
    """Make the Trainer's optimizers the module's, with the state that the run has reached."""
    if not overrides(module, "configure_optimizers"):
        return
    try:
        before = module.named_optimizers
    except NotImplementedError:
        before = {}
    names, progress = list(before) or [""], module.run_progress
    if len(names) != len(trainer.optimizers):
        raise ConfigError(
            f"{type(module).__name__}.configure_optimizers returned {len(trainer.optimizers)} "
            f"optimizers, but the module has losses for {len(names)}. Return one for each, in "
            "their order."
        )
    if trainer.optimizers != list(before.values()):
        module.named_optimizers = dict(zip(names, trainer.optimizers, strict=True))
    if progress.optimizer_states:
        _load(trainer, progress.optimizer_states, progress.scheduler_states)
        progress.optimizer_states = progress.scheduler_states = []
    elif not is_resuming:
        for old, new in zip(before.values(), trainer.optimizers, strict=False):
            _carry_slots(old, new)


def _load(trainer: Trainer, optimizers: list[dict[str, Any]], schedulers: list[Any]) -> None:
    own = trainer.optimizers
    if len(own) != len(optimizers) or not all(map(could_have_saved, own, optimizers)):
        raise OtherOptimizersError("The checkpoint")
    for optimizer, state in zip(own, optimizers, strict=True):
        optimizer.load_state_dict(state)
    for config, state in zip(trainer.lr_scheduler_configs, schedulers, strict=False):
        config.scheduler.load_state_dict(state)


def _carry_slots(old: Optimizer, new: Optimizer) -> None:
    if old is new or not any(slots.keys() - {"step"} for slots in old.state.values()):
        return
    if type(old) is type(new):
        new.state.update({p: old.state[p] for p in parameters_of(new) if p in old.state})
    else:
        warnings.warn(
            f"The run's {type(old).__name__} state is dropped, because configure_optimizers "
            f"returns a new {type(new).__name__}. To keep it, return the optimizer that "
            "super().configure_optimizers() gives.",
            TorchportWarning,
            stacklevel=2,
        )
