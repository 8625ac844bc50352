"""Choosing who makes a run's steps: Lightning, or the runtime."""

from lightning.pytorch import Trainer
from torch.optim import LBFGS

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.logic import StepLogic, overrides
from torchport.runtime.resumable_loader import ResumableLoader
from torchport.runtime.steps.automatic import AutomaticStep
from torchport.runtime.steps.base import TrainStep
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
        and trainer.world_size == 1
        and trainer.strategy.root_device.type == "cpu"
        and trainer.precision == "32-true"
        and not any(overrides(module, hook) for hook in [*AUTOMATIC_HOOKS, *_BATCH_HOOKS])
        and not any(isinstance(optimizer, LBFGS) for optimizer in trainer.optimizers)
    )
    if module.automatic_optimization:
        if not is_unobserved or overrides(module, "training_step"):
            return AutomaticStep(module, trainer, reducer)
        state.is_direct = True
    return ManualStep(module, trainer, bursts=is_unobserved)
