"""What every head offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

Logits = Tensor | dict[str, Tensor]  # a dictionary has one entry for each part of a MultiHead
MetricInputs = dict[str, tuple[Tensor, ...]]


class Head(ABC):
    """The task that a model solves: its loss, its predictions and its metrics.

    Attributes:
        logits_dimension: The width of the logits.
        weight_columns: The features that hold example weights. Subnetworks do not see them.

    Example:
        >>> class AbsoluteError(Head):
        ...     logits_dimension = 1
        ...
        ...     def loss(self, logits, labels, features=None):
        ...         return (logits - labels).abs().mean()
        ...
        ...     def predictions(self, logits):
        ...         return {"value": logits}
        >>> AbsoluteError().loss(torch.zeros(1, 1), torch.tensor([[3.0]]))
        tensor(3.)
    """

    logits_dimension: int
    weight_columns: frozenset[str] = frozenset()

    @abstractmethod
    def loss(self, logits: Logits, labels: Any, features: Any = None) -> Tensor:
        """Return the batch's loss, as a scalar."""

    def losses(self, logits: Sequence[Logits], labels: Any, features: Any = None) -> Tensor:
        """Return the `loss` of each of several candidates. Heads override this to be quicker."""
        return torch.stack([self.loss(each, labels, features) for each in logits])

    @abstractmethod
    def predictions(self, logits: Logits) -> dict[str, Tensor]:
        """Return what `predict` yields."""

    def create_metrics(self) -> dict[str, Metric]:
        """Return a fresh set of the head's metrics."""
        return {}

    def metric_inputs(self, logits: Logits, labels: Any, features: Any = None) -> MetricInputs:
        """Return the arguments of each metric's `update` for this batch."""
        return {}

    def check_labels(self, labels: Any) -> None:  # noqa: B027
        """Raise if a label is out of range. This waits for the device."""
