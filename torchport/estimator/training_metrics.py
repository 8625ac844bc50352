"""The Estimator's metrics on training batches, over windows of steps."""

from collections.abc import Callable, Mapping

from lightning.pytorch import LightningModule, Trainer
from torchmetrics import Metric

from torchport.runtime import StepModule
from torchport.runtime.callbacks.metric_state import (
    MetricState,
    TrainingMetricsCallback,
    restart_metric,
)
from torchport.runtime.callbacks.summaries import write_summaries
from torchport.runtime.evaluation import numbers_in, plain_results
from torchport.runtime.event_files import EventFiles
from torchport_compat.files import StrPath


class TrainingMetrics(TrainingMetricsCallback):
    """Writes the training metrics at the end of each window, and resets them for the next."""

    def __init__(
        self, get_metrics: Callable[[], Mapping[str, Metric]], window: int, logs_dir: StrPath | None
    ) -> None:
        super().__init__()
        self._get_metrics, self._window = get_metrics, window
        self._files = None if logs_dir is None else EventFiles(logs_dir)

    def metrics(self) -> Mapping[str, Metric]:
        return self._get_metrics()

    def resume(self, module: LightningModule, states: Mapping[str, MetricState]) -> None:
        for name, metric in self.metrics().items():
            restart_metric(metric, states.get(name))

    def on_step_start(self, trainer: Trainer, module: StepModule, step: int) -> None:
        if step % self._window == 0:
            for metric in self.metrics().values():
                metric.reset()

    def on_step_end(self, trainer: Trainer, module: StepModule, step: int) -> None:
        if step % self._window:
            return
        values = plain_results(self.metrics())
        if not trainer.is_global_zero:
            return
        if self._files is not None:
            self._files.write(values, step)
        else:
            write_summaries(trainer, values, step)
        for logger in trainer.loggers:
            logger.log_metrics(numbers_in(values), step)
