"""The end of a Model's epoch: results, validation and the history."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torchmetrics import Metric

from torchport.data.sharding import InputFn
from torchport.models.keras.objective import RunningMetrics
from torchport.runtime import StepModule, evaluate_in_place
from torchport.runtime.callbacks.base import notify
from torchport.runtime.callbacks.metric_state import MetricState, TrainingMetricsCallback
from torchport.runtime.callbacks.summaries import write_summaries
from torchport.runtime.distributed.collectives import connect_metrics
from torchport.runtime.evaluation import numbers_in
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError

logger = logging.getLogger("torchport")

_MONITORS = (EarlyStopping, ModelCheckpoint)


class History(dict[str, list[Any]]):
    """What `Model.fit` returns: for the loss and each metric, a list with a value for each epoch.

    Validation results have names that start with `val_`.

    Example:
        >>> History({"loss": [0.9, 0.4]}).history["loss"]
        [0.9, 0.4]
    """

    @property
    def history(self) -> Self:
        """The dictionary itself, where Keras keeps it."""
        return self


@dataclass(frozen=True)
class Validation:
    input_fn: InputFn
    steps: int | None
    hooks: Sequence[Callback]


def training_limits(
    epochs: int | None, initial_epoch: int, steps_per_epoch: int | None, max_steps: int | None
) -> dict[str, int]:
    """`fit`'s length as arguments for `Engine.train`. Empty if there is nothing left to do."""
    limits = {} if max_steps is None else {"max_steps": count("max_steps", max_steps, least=0)}
    if epochs is None and limits:
        return limits
    total = count("epochs", 1 if epochs is None else epochs, least=0)
    left = total - count("initial_epoch", initial_epoch, least=0)
    if left <= 0:
        return {}
    if steps_per_epoch is None:
        return {**limits, "epochs": left}
    if limits:
        raise ConfigError("With steps_per_epoch, give epochs or max_steps, not both.")
    return {"steps": steps_per_epoch * left}


class EpochReporter(TrainingMetricsCallback):
    """Closes an epoch at the end of each pass over the input, or of each `steps` steps.

    That is also when those of `hooks` that monitor a result look at it. Left to Lightning, they
    would look at the end of each pass, and might judge the weights by an earlier epoch's results.
    """

    def __init__(
        self,
        running: RunningMetrics,
        validation: Validation | None = None,
        steps: int | None = None,
        hooks: Sequence[Callback] = (),
    ) -> None:
        super().__init__()
        self._monitors = [hook for hook in hooks if isinstance(hook, _MONITORS)]
        self.history = History()
        self.running, self._validation, self._steps = running, validation, steps
        self._opened_at = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if self._monitors:  # this has them act after a validation, and not as a pass ends
            trainer.check_val_every_n_epoch = None

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._steps:
            cast(StepModule, pl_module).steps_per_epoch = self._steps

    def metrics(self) -> Mapping[str, Metric]:
        return self.running.metrics

    def resume(self, module: LightningModule, states: Mapping[str, MetricState]) -> None:
        is_mid_epoch = not self._steps and cast(StepModule, module).run_progress.batches
        self._open(module, states if is_mid_epoch else {})

    def on_step_end(self, trainer: Trainer, module: StepModule, step: int) -> None:
        ends = (
            step - self._opened_at == self._steps
            if self._steps
            else not module.run_progress.batches
        )
        if ends:
            self._report(trainer, module)
            self._open(module, {})

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if pl_module.global_step > self._opened_at:  # stopped within an epoch
            self._report(trainer, cast(StepModule, pl_module))

    def _open(self, module: LightningModule, states: Mapping[str, MetricState]) -> None:
        self.running.start(module.device, states)
        self._opened_at = module.global_step

    def _report(self, trainer: Trainer, module: StepModule) -> None:
        connect_metrics(trainer, self.running.metrics.values())
        results, step = self.running.results(), module.global_step
        numbers = numbers_in(results)
        trainer.callback_metrics.update({name: torch.tensor(n) for name, n in numbers.items()})
        scalars = {f"epoch_{name}": value for name, value in numbers.items()}
        for lightning_logger in trainer.loggers:
            lightning_logger.log_metrics(scalars, step)
        write_summaries(trainer, scalars, step)
        if (validation := self._validation) is not None:
            validated = evaluate_in_place(
                module, validation.input_fn, validation.steps, validation.hooks
            )
            results |= {f"val_{name}": value for name, value in validated.items()}
            write_summaries(trainer, validated, step, "eval")
        for name, value in results.items():
            self.history.setdefault(name, []).append(value)
        if trainer.is_global_zero:
            logger.info("Epoch %d, step %d: %s", len(self.history["loss"]), step, results)
        notify(self._monitors, "on_validation_end", trainer, module)
