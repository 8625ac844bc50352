"""The limit of one call of `train`, which may span several iterations."""

from typing import Any, cast

from lightning.pytorch import LightningModule, Trainer

from torchport.runtime import StepCallback, StepModule


class Budget(StepCallback):
    """Fixes where a call ends, once its first iteration has been restored."""

    def __init__(self, steps: int | None, max_steps: int | None, *, one_pass: bool) -> None:
        self._steps, self._max_steps, self._one_pass = steps, max_steps, one_pass
        self._first_epoch: int | None = None

    def limits(self) -> dict[str, Any]:
        """The arguments of the next `Engine.train`."""
        epochs = 1 if self._one_pass else None
        return {"steps": self._steps, "max_steps": self._max_steps, "epochs": epochs}

    def is_spent(self, module: StepModule) -> bool:
        if self._one_pass:
            return module.run_progress.epoch != self._first_epoch
        return self._max_steps is not None and module.global_step >= self._max_steps

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._first_epoch is None:
            self._first_epoch = cast(StepModule, pl_module).run_progress.epoch
        if self._steps is not None:
            self._steps, self._max_steps = None, pl_module.global_step + int(self._steps)
