"""When a BaseModel validates and saves: by the zero-based iterations of one `fit`."""

import logging
from collections.abc import Callable
from typing import cast

from lightning.pytorch import LightningModule, Trainer

from torchport.data.sharding import InputFn
from torchport.models.base_model.checkpoints import split_prefix
from torchport.runtime import Checkpointer, StepModule, Summaries, evaluate_in_place
from torchport.runtime.callbacks.summaries import collect_summaries
from torchport.runtime.logic import StepLogic
from torchport_compat.files import StrPath

logger = logging.getLogger("torchport")


class IterationReports(Summaries):
    """After iterations 0, k, 2k...: validates, logs, and writes the loss and the metrics."""

    def __init__(
        self,
        folder: StrPath | None,
        interval: int | None,
        validation: InputFn | None,
        steps_per_epoch: Callable[[], int | None],
    ) -> None:
        super().__init__(folder, None, count_every_steps=None)
        self._interval, self._validation = interval, validation
        self._steps_per_epoch = steps_per_epoch
        self._first = 0

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first = pl_module.global_step
        if steps := self._steps_per_epoch():  # the runtime's epoch is longer if batches wrap around
            cast(StepModule, pl_module).steps_per_epoch = steps

    def on_step_end(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        iteration = step - 1 - self._first
        if not self._interval or iteration % self._interval:
            return
        module.fit_state.check_losses()
        metrics = {} if self._validation is None else evaluate_in_place(module, self._validation)
        # "loss" is the tag of the training loss.
        metrics = {"val_loss" if name == "loss" else name: value for name, value in metrics.items()}
        if self.files is not None:
            self.write(trainer, collect_summaries(trainer, module), step - 1)
            self.write(trainer, metrics, step - 1)
        if trainer.is_global_zero and logger.isEnabledFor(logging.INFO):
            values = "".join(f", {name} {value:.4f}" for name, value in metrics.items())
            logger.info("Iter %4d: loss %.4f%s", iteration, module.last_loss, values)


class IterationSaver(Checkpointer):
    """Saves after iterations k, 2k..., or with no interval after the last."""

    def __init__(self, prefix: StrPath, interval: int | None, keep: int | None) -> None:
        folder, name = split_prefix(prefix)
        super().__init__(folder, when=self._is_chosen, keep=keep, prefix=name)
        self._interval = interval
        self._first = 0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._first = pl_module.global_step

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._interval:
            super().on_train_end(trainer, pl_module)

    def _is_chosen(self, step: int) -> bool:
        iteration = step - 1 - self._first
        return bool(self._interval and iteration and iteration % self._interval == 0)
