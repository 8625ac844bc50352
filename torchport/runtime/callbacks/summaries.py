"""TensorBoard summaries under TensorFlow's tags, and the step counter."""

import logging
import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer

from torchport.runtime import lightning_internals
from torchport.runtime.callbacks.base import StepCallback, find_callback
from torchport.runtime.event_files import EventFiles
from torchport.runtime.logic import Scalars, StepLogic
from torchport.runtime.xla.devices import run_pending
from torchport_compat.files import StrPath

logger = logging.getLogger("torchport")


class Summaries(StepCallback):
    """Writes `loss`, the module's and the callbacks' summaries, and `global_step/sec`.

    Values stay on the device between intervals. Only rank 0 writes.

    Args:
        folder: Where the event files go. With None, steps are only logged to the `torchport`
            logger.
        every_steps: Write summaries after a run's first step and at multiples of this one.
        count_every_steps: Log the loss and the step rate at multiples of this step.
        count_every_secs: The same by time, in place of `count_every_steps`.

    Example:
        >>> trainer = Trainer(callbacks=[Summaries("run", every_steps=10)], logger=False)
    """

    def __init__(
        self,
        folder: StrPath | None,
        every_steps: int | None = 100,
        *,
        count_every_steps: int | None = 100,
        count_every_secs: float | None = None,
    ) -> None:
        self.files = None if folder is None else EventFiles(folder)
        self.every_steps = every_steps
        self.count_every_steps, self.count_every_secs = count_every_steps, count_every_secs
        self._counted = (0, 0.0)

    def is_due(self, step: int) -> bool:
        """Whether to write summaries now that `step` steps are complete."""
        return bool(self.every_steps and (step == 1 or step % self.every_steps == 0))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._counted = (pl_module.global_step, time.monotonic())

    def on_step_end(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        if self.is_due(step):
            module.fit_state.check_losses()
            if self.files is not None:
                self.write(trainer, collect_summaries(trainer, module), step)
        if self.count_every_secs:
            is_time = time.monotonic() - self._counted[1] >= self.count_every_secs
        else:
            is_time = bool(self.count_every_steps and step % self.count_every_steps == 0)
        if is_time and trainer.is_global_zero:
            self._count(trainer, module, step)

    def write(self, trainer: Trainer, scalars: Scalars, step: int) -> None:
        if self.files is not None and trainer.is_global_zero:
            self.files.write(scalars, step)

    def _count(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        now = time.monotonic()
        rate = (step - self._counted[0]) / max(now - self._counted[1], 1e-9)
        self._counted = (step, now)
        self.write(trainer, {"global_step/sec": rate}, step)
        if logger.isEnabledFor(logging.INFO) and module.last_loss is not None:
            logger.info("step %d: loss %.6g, %.4g steps/sec", step, module.last_loss.item(), rate)


def find_summaries(trainer: Trainer) -> Summaries | None:
    """The run's Summaries, for a callback that has scalars or images of its own to write."""
    return find_callback(trainer, Summaries)


def write_summaries(
    trainer: Trainer, values: Scalars, step: int, folder: str | None = None
) -> None:
    """Add to the run's summaries if it has any, or to those in their subfolder `folder`."""
    if summaries := find_summaries(trainer):
        tagged = {(folder, tag): value for tag, value in values.items()} if folder else values
        summaries.write(trainer, tagged, step)


def collect_summaries(trainer: Trainer, module: StepLogic) -> Scalars:
    """All that the last step has to show, `self.log`'s values included."""
    scalars: dict[Any, Any] = dict(trainer.callback_metrics)
    scalars.pop("loss", None)
    if module.last_loss is not None:
        scalars["loss"] = module.last_loss
    scalars.update(module.summaries())
    for callback in lightning_internals.callbacks(trainer):
        if isinstance(callback, StepCallback):
            scalars.update(callback.summaries(module.global_step))
    run_pending(module.device)  # one graph for them all, and on every rank
    return scalars
