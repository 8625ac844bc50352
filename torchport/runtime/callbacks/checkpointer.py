"""The callback that saves: at intervals, at the end, and on SIGTERM."""

import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer

from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.checkpointing.files import (
    PREFIX,
    checkpoint_path,
    remove_old,
    write_checkpoint,
)
from torchport.runtime.checkpointing.module_state import check_finite, take_snapshot
from torchport.runtime.distributed.collectives import any_rank, has_xla_ranks
from torchport.runtime.logic import StepLogic
from torchport_compat.files import StrPath

# A vote among XLA's ranks waits for the devices, so they hold one only every so many steps.
_XLA_VOTE_STEPS = 50


class Checkpointer(StepCallback):
    """Writes `<prefix>-<step>.ckpt`, after all callbacks have seen the step.

    Args:
        folder: Where the files go.
        every_steps: Save at multiples of this step.
        every_secs: Save when this long has passed since the last save.
        every_epoch: Save at the end of each epoch.
        when: Save after each step for which this function is true.
        keep: How many files to keep; None or 0 keeps all.
        prefix: How the files' names begin. An Engine resumes from the default alone.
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
        self.folder = Path(folder)
        self.every_steps, self.every_secs, self.when, self.keep = (
            every_steps,
            every_secs,
            when,
            keep,
        )
        self.every_epoch, self.prefix = every_epoch, prefix
        self._saved_step = 0
        self._saved_at = 0.0
        self._is_due = self._is_terminating = self._got_sigterm = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._saved_step, self._saved_at = pl_module.global_step, time.monotonic()
        self._is_due = self._is_terminating = self._got_sigterm = False
        # This replaces Lightning's handler, which does not save. Lightning restores the original.
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._note_sigterm)

    def on_step_end(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        is_late = bool(self.every_secs and time.monotonic() - self._saved_at >= self.every_secs)
        if has_xla_ranks(trainer) and step % _XLA_VOTE_STEPS:
            is_late = False
        else:
            is_late, self._is_terminating = any_rank(trainer, is_late, self._got_sigterm)
        is_chosen = (self.every_steps and step % self.every_steps == 0) or (
            self.when is not None and self.when(step)
        )
        ends_epoch = self.every_epoch and not module.run_progress.batches
        if is_chosen or ends_epoch or is_late or self._is_terminating:
            self._is_due = True
            module.fit_state.end_burst()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._is_due:
            self.save(trainer, cast(StepLogic, pl_module))
        if self._is_terminating:
            raise SystemExit(128 + signal.SIGTERM)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.global_step != self._saved_step:
            self.save(trainer, cast(StepLogic, pl_module))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A SIGTERM that came after the last step must still end a script that would go on.
        if self._got_sigterm if has_xla_ranks(trainer) else any_rank(trainer, self._got_sigterm)[0]:
            raise SystemExit(128 + signal.SIGTERM)

    def save(self, trainer: Trainer, module: StepLogic) -> None:
        """Save now. All ranks must call this, and rank 0 writes."""
        checkpoint = take_snapshot(module)
        check_finite(module, checkpoint)
        path = checkpoint_path(self.folder, module.global_step, self.prefix)
        if trainer.is_global_zero:
            write_checkpoint(checkpoint, path)
            remove_old(self.folder, module.global_step, self.keep, self.prefix)
        trainer.strategy.barrier()
        self._saved_step, self._saved_at, self._is_due = module.global_step, time.monotonic(), False

    def _note_sigterm(self, *_: object) -> None:
        self._got_sigterm = True
