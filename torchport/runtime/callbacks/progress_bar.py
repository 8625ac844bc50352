"""A progress bar that counts steps."""

import time
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from rich import progress
from rich.console import Console

from torchport.runtime.callbacks.base import StepCallback
from torchport.runtime.logic import StepLogic

_REDRAW_SECONDS = 0.2


class StepBar(StepCallback):
    """Shows the step, the time left and the loss on standard error, if that is a terminal."""

    def __init__(self) -> None:
        self._bar: progress.Progress | None = None
        self._drawn_at = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        console = Console(stderr=True)
        if trainer.progress_bar_callback or not (trainer.is_global_zero and console.is_terminal):
            return
        assert isinstance(pl_module, StepLogic)
        step, ends = pl_module.global_step, [trainer.max_steps, pl_module.last_step()]
        if pl_module.steps_per_epoch and (trainer.max_epochs or 0) > 0:
            epochs_left = (trainer.max_epochs or 0) - trainer.current_epoch
            ends.append(step + epochs_left * pl_module.steps_per_epoch)
        self._bar = progress.Progress(
            progress.TextColumn("step"),
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.description}"),
            console=console,
            auto_refresh=False,
            redirect_stdout=False,
        )
        total = min((end for end in ends if end is not None and end >= 0), default=None)
        self._bar.add_task("", total=total, completed=step)
        self._bar.start()

    def on_step_end(self, trainer: Trainer, module: StepLogic, step: int) -> None:
        if self._bar is not None and time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw(self._bar, module)

    def on_train_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if self._bar is not None:
            assert isinstance(pl_module, StepLogic)
            self._draw(self._bar, pl_module)
            self._bar.stop()
            self._bar = None

    on_exception = on_train_end

    def _draw(self, bar: progress.Progress, module: StepLogic) -> None:
        loss = module.last_loss
        shows_loss = loss is not None and loss.device.type != "xla"  # reading it would stall XLA
        description = f"loss {loss:.4g}" if shows_loss else None
        bar.update(
            bar.task_ids[0], completed=module.global_step, description=description, refresh=True
        )
        self._drawn_at = time.monotonic()
