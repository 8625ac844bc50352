"""Choosing who makes a run's steps: Lightning, or the runtime."""

from lightning.pytorch import Trainer
from torch.optim import LBFGS

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.logic import StepLogic, overrides
from torchport.runtime.resumable_loader import ResumableLoader
from torchport.runtime.steps.automatic import AutomaticStep
from torchport.runtime.steps.base import TrainStep
from torchport.runtime.steps.direct_ddp import DirectDDPStep
from torchport.runtime.steps.manual import ManualStep
from torchport.runtime.steps.reducer import Reducer

# Hooks that only Lightning's automatic optimization calls.
AUTOMATIC_HOOKS = ["backward", "optimizer_step", "optimizer_zero_grad"]
_BATCH_HOOKS = [
    "on_train_batch_start",
    "on_train_batch_end",
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
]


def choose_step(module: StepLogic, trainer: Trainer, reducer: Reducer | None) -> TrainStep:
    """Make the step for this `fit`, and note the choice in the module's `fit_state`.

    Lightning's loop costs as much as a small model's step on a CPU. So where nothing could tell
    the difference, an Engine makes the same update by hand, several to one of Lightning's batches.
    """
    state, callbacks = module.fit_state, lightning_internals.callbacks(trainer)
    state.logs_to_lightning = (
        not isinstance(trainer.train_dataloader, ResumableLoader)
        or bool(trainer.loggers or trainer.lr_scheduler_configs)
        or not all(isinstance(callback, StepCallback) for callback in callbacks)
    )
    is_unobserved = (
        not state.logs_to_lightning
        and trainer.strategy.root_device.type == "cpu"
        and trainer.precision == "32-true"
        and not any(overrides(module, hook) for hook in [*AUTOMATIC_HOOKS, *_BATCH_HOOKS])
        and not any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers)
    )
    is_alone = trainer.world_size == 1
    if not module.automatic_optimization:
        return ManualStep(module, trainer, bursts=is_unobserved and is_alone)
    if is_unobserved and not overrides(module, "training_step"):
        if is_alone:
            state.is_direct = True
            return ManualStep(module, trainer, bursts=True)
        if reducer is not None and _has_plain_ddp(module, trainer):
            state.is_direct = True
            return DirectDDPStep(module, trainer, reducer)
    return AutomaticStep(module, trainer, reducer)


def _has_plain_ddp(module: StepLogic, trainer: Trainer) -> bool:
    """Whether the Engine chose the strategy, and each batch makes a step."""
    settings = module.engine_settings
    is_ours = settings is not None and "strategy" not in settings[1].trainer_options
    return is_ours and trainer.accumulate_grad_batches == 1
