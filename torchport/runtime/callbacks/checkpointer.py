"""The callback that saves: at intervals, at the end, and on a signal to stop."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer

from torchport.runtime.callbacks.stopping import StopOnSignal
from torchport.runtime.checkpointing.files import (
    PREFIX,
    write_step,
)
from torchport.runtime.checkpointing.lock import sole_writer
from torchport.runtime.checkpointing.module_state import take_snapshot
from torchport.runtime.logic import StepLogic
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path


class Checkpointer(StopOnSignal):
    """Writes `<prefix>-<step>.ckpt`, after all callbacks have seen the step.

    Args:
        folder: Where the files go.
        every_steps: Save at multiples of this step.
        every_secs: Save when this long has passed since the last save.
        every_epoch: Save at the end of each epoch.
        when: Save after each step for which this function is true.
        keep: How many files to keep; None or 0 keeps all.
        prefix: How the files' names begin. An Engine resumes from the default alone.

    Example:
        >>> checkpointer = Checkpointer("run", every_steps=100, keep=2)
        >>> trainer = Trainer(callbacks=[checkpointer], logger=False)
    """

    def __init__(
        self,
        folder: StrPath,
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        every_epoch: bool = False,
        when: Callable[[int], bool] | None = None,
        keep: int | None = 5,
        prefix: str = PREFIX,
    ) -> None:
        super().__init__()
        self.folder = as_path(folder)
        self.every_steps, self.every_secs, self.every_epoch = every_steps, every_secs, every_epoch
        self.when, self.keep, self.prefix = when, keep, prefix
        self._saved_step = 0
        self._saved_at = 0.0
        self._is_due = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        engine_folder, _ = cast(StepLogic, pl_module).engine_settings or (None, None)
        # An Engine has locked its own folder already, before reading it.
        if stage == "fit" and trainer.is_global_zero and not self.serves(engine_folder):
            self._undo.enter_context(sole_writer(self.folder, self.prefix))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        super().on_train_start(trainer, pl_module)
        self._saved_step, self._saved_at = pl_module.global_step, time.monotonic()
        self._is_due = False

    def on_step_end(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        is_late = bool(self.every_secs and time.monotonic() - self._saved_at >= self.every_secs)
        is_late = self._vote(trainer, module, step, is_late)
        is_chosen = (self.every_steps and step % self.every_steps == 0) or (
            self.when is not None and self.when(step)
        )
        ends_epoch = self.every_epoch and not module.run_progress.batches
        if is_chosen or ends_epoch or is_late or self._is_stopping:
            self._is_due = True
            module.fit_state.end_burst()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._is_due:
            self.save(trainer, cast(StepLogic, pl_module))
        super().on_train_batch_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.global_step != self._saved_step:
            self.save(trainer, cast(StepLogic, pl_module))

    def serves(self, model_dir: Path | None) -> bool:
        """Whether these are the checkpoints from which an Engine on `model_dir` resumes."""
        own = (self.folder.resolve(), self.prefix)
        return model_dir is not None and own == (model_dir.resolve(), PREFIX)

    def save(self, trainer: Trainer, module: StepLogic) -> None:
        """Save now. All ranks must call this, and rank 0 writes."""
        checkpoint = take_snapshot(module)
        if trainer.is_global_zero:
            write_step(checkpoint, self.folder, module.global_step, self.keep, self.prefix)
        trainer.strategy.barrier()
        self._saved_step, self._saved_at, self._is_due = module.global_step, time.monotonic(), False
