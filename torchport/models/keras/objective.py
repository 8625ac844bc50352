"""What a compiled Model is scored by, and the running results of one epoch or evaluation."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor
from torchmetrics import Metric

from torchport.metrics import Mean
from torchport.runtime import StepModule
from torchport.runtime.callbacks.metric_state import MetricState, on_device, restart_metric
from torchport.runtime.evaluation import plain_results


class RunningMetrics:
    """Metrics by name, in the order in which they are reported."""

    def __init__(self) -> None:
        self.metrics: dict[str, Metric] = {}
        self._saved: Mapping[str, MetricState] = {}  # for metrics that the next batch makes

    def add_mean(self, name: str, value: Tensor, examples: int) -> None:
        """Count a batch's mean by the size of the batch."""
        if name not in self.metrics:
            self.copy_of(Mean(), name, value.device)
        self.metrics[name].update(value.detach(), examples)

    def copy_of(self, metric: Metric, name: str, device: torch.device) -> Metric:
        """Its own copy of a metric, which starts empty."""
        if name not in self.metrics:
            self.metrics[name] = metric.clone().to(device)
            restart_metric(self.metrics[name], self._saved.get(name))
        return self.metrics[name]

    def start(self, device: torch.device, saved: Mapping[str, MetricState]) -> None:
        """Begin anew, or from the states that a checkpoint holds."""
        self._saved = saved
        for name, metric in on_device(self.metrics, device).items():
            restart_metric(metric, saved.get(name))

    def results(self) -> dict[str, Any]:
        """Over all ranks, each of which must call this."""
        return plain_results(self.metrics)


class CompiledObjective:
    """One of the two styles of `compile`.

    Attributes:
        has_loss: Whether there is anything to score.
        is_ready: Whether a batch has been scored, which settles the metrics' names and the hooks.
    """

    def __init__(self, has_loss: bool) -> None:
        self.has_loss = has_loss
        self.is_ready = False
        self.train_hooks: list[Callback] = []
        self.val_hooks: list[Callback] = []

    def score(
        self, model: StepModule, x: Any, y: Any, running: RunningMetrics, examples: int
    ) -> Tensor:
        """Return the batch's total loss, and add it and the metrics to `running`.

        `examples` is 0 for a batch that another rank counts.
        """
        raise NotImplementedError

    def predict(self, model: StepModule, x: Any) -> Any:
        raise NotImplementedError


def unique_name(name: str, taken: Mapping[str, object] | set[str]) -> str:
    """`name`, or as in Keras `name_1`, `name_2`... if that is taken."""
    candidate, number = name, 0
    while candidate in taken:
        number += 1
        candidate = f"{name}_{number}"
    return candidate
