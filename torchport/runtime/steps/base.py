"""What comes before and after the update, however that is made."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.logic import StepLogic
from torchport.runtime.resumable_loader import ResumableLoader
from torchport.runtime.steps.hooks import bound_hooks
from torchport.runtime.steps.memory_layout import with_channels_last
from torchport.runtime.xla import devices as xla
from torchport_compat.errors import ConfigError


class TrainStep:
    """Sets a step's rates, computes its losses, and counts it. It lasts for one `fit`."""

    def __init__(self, module: StepLogic, trainer: Trainer) -> None:
        self._module, self._trainer = module, trainer
        self._progress, self._state = module.run_progress, module.fit_state
        self._optimizers = module.named_optimizers
        self._world = trainer.world_size
        self._device = trainer.strategy.root_device
        self._is_xla = self._device.type == "xla"
        self._is_summed = module.loss_reduction == "sum"
        self._scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._counters = lightning_internals.step_counters(trainer)

        callbacks = lightning_internals.callbacks(trainer)
        self._at_start = bound_hooks(callbacks, "on_step_start", StepCallback)
        self._at_end = bound_hooks(callbacks, "on_step_end", StepCallback)
        loader = trainer.train_dataloader
        self._loader = loader if isinstance(loader, ResumableLoader) else None
        self._compute_losses: Callable[[Any], Mapping[str, Tensor]] = module.compute_losses
        config = module.engine_settings and module.engine_settings[1]
        if config and config.channels_last and not config.compile and self._device.type == "cpu":
            self._compute_losses = with_channels_last(module.compute_losses, module)
        for wrap in bound_hooks(callbacks, "wrap_losses", StepCallback):
            self._compute_losses = wrap(self._compute_losses)
        limits = [trainer.max_steps, module.last_step()]
        self._last_step = min((n for n in limits if n is not None and n >= 0), default=math.inf)
        self._batches = 0  # that the present step has had

    def run(self, batch: Any) -> Tensor | None:
        """Do the work of `training_step`, and return its result."""
        raise NotImplementedError

    def before_batch(self) -> None:
        """Called once Lightning has fetched a batch."""
        if self._loader is not None and self._loader.is_at_end:  # which its length may not show
            lightning_internals.mark_last_batch(self._trainer)

    def after_backward(self) -> None:
        """Called once Lightning has made a backward pass."""

    def after_batch(self) -> None:
        """Called once Lightning is done with a batch, before any callback sees that."""

    def _losses(self, batch: Any) -> Mapping[str, Tensor]:
        step, state = self._progress.step, self._state
        if not self._batches:
            set_rates(self._module, step)
            for hook in self._at_start:
                hook(self._trainer, self._module, step)
        if self._loader is not None and self._loader.shard is not None:
            state.is_filler = self._loader.shard.is_filler
        if self._is_summed:
            state.counts_penalties = not self._batches and self._trainer.is_global_zero
        if self._is_xla:
            xla.run_pending(self._device)  # what callbacks left, which would vary the step's graph
            xla.seed_batch(step, self._batches, self._trainer.global_rank)
        try:
            losses = self._compute_losses(batch)
        finally:
            state.is_filler, state.counts_penalties = False, True
        for name, loss in losses.items():
            self._check(name, loss)
        return losses

    def _weight(self, examples: int) -> int:
        """What the present batch's loss counts for, beside the step's other batches."""
        shard = None if self._loader is None else self._loader.shard
        return 0 if shard and shard.is_filler else 1 if self._is_summed else examples

    def _check(self, name: str, loss: Any) -> None:
        # A module that leaves its one optimizer to `configure_optimizers` has no name for it.
        if name not in self._optimizers and list(self._optimizers) != [""]:
            raise ConfigError(
                f"There is a loss for {name!r}, but the optimizers are {list(self._optimizers)}."
            )
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
            raise ConfigError(f"The loss must be a tensor of one number; {name!r} has {found}.")

    def _record(self, total: Tensor | None, losses: dict[str, Tensor]) -> None:
        self._progress.loss, self._progress.losses = total, losses
        if total is not None and not self._module.tolerates_nan:
            self._state.watch_loss(total, self._progress.step + 1)

    def _log(self) -> None:
        if self._state.logs_to_lightning and (loss := self._progress.loss) is not None:
            # The progress bar reads its values at every step, which would stall XLA.
            self._module.log("loss", loss, prog_bar=not self._is_xla, batch_size=1)
            lightning_internals.settle_logged(self._trainer, "loss")

    def _finish(self) -> None:
        progress, trainer = self._progress, self._trainer
        if self._loader is not None:
            self._loader.commit()
        else:
            progress.batches += self._batches * self._world
            if trainer.is_last_batch:
                progress.rewind()
        self._batches = 0
        progress.step += 1
        for counter in self._counters:
            counter.ready = counter.completed = progress.step
        self._module.after_step()
        if self._device.type == "cpu":
            self._state.heap.grow_if_needed()
        if self._is_xla:  # before any hook, which would compute it twice by reading a value
            xla.run_pending(self._device)
        for hook in self._at_end:
            hook(trainer, self._module, progress.step)
            if self._is_xla:
                xla.run_pending(self._device)
        if progress.step >= self._last_step and progress.step != trainer.max_steps:
            trainer.should_stop = True
        if progress.step >= self._last_step or trainer.should_stop:
            self._state.end_burst()


def set_rates(module: StepLogic, step: int) -> None:
    """Give the optimizers the module's own rates for the step that follows `step` complete ones."""
    optimizers = module.named_optimizers
    for optimizer in optimizers.values():
        if hasattr(optimizer, "set_global_step"):
            optimizer.set_global_step(module.schedule_step(step))
    for name, rate in module.learning_rates(step).items():
        for group in optimizers[name].param_groups:
            group["lr"] = rate
