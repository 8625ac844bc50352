"""Metrics that are the running mean of a formula."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from torchport.metrics import functional
from torchport.metrics.shapes import spread
from torchport.metrics.torchmetrics_internals import UPDATE_BOOKKEEPING
from torchport_compat import checks


class KerasNames:
    """Keras's method names and argument order, for a torchmetrics `Metric`."""

    name: str | None

    def update_state(self: Any, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        """`update`, with the targets first. Also takes arrays and lists."""
        weights = () if sample_weight is None else (sample_weight,)
        values = (y_pred, y_true, *weights)
        self.update(*(torch.as_tensor(value, device=self.device) for value in values))

    def result(self: Any) -> Any:
        """`compute`."""
        return self.compute()

    def reset_states(self: Any) -> None:
        """`reset`."""
        self.reset()


class _RunningMean(Metric):
    # torchmetrics' MeanMetric looks for NaNs in each update, which waits for the device.
    full_state_update = False
    total: Tensor
    count: Tensor

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self.add_state("total", torch.zeros(()), dist_reduce_fx="sum")
        self.add_state("count", torch.zeros(()), dist_reduce_fx="sum")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in UPDATE_BOOKKEEPING:
            vars(self)[name] = value
        else:
            super().__setattr__(name, value)

    def _add(self, values: Tensor, sample_weight: Tensor | float | None) -> None:
        if sample_weight is None:
            self.total.add_(values.sum(dtype=self.total.dtype))
            self.count.add_(values.numel())
        else:
            weights = spread(sample_weight, values)
            self.total.add_((values * weights).sum())
            self.count.add_(weights.sum())

    def compute(self) -> Tensor:
        return torch.where(self.count == 0, 0.0, self.total / self.count)


class Mean(_RunningMean):
    """The weighted mean of all the values given so far.

    Args:
        name: The name under which results are reported.

    Example:
        >>> mean = Mean()
        >>> mean.update(torch.tensor([1.0, 3.0]))
        >>> mean.compute()
        tensor(2.)
    """

    def update(self, values: Tensor, sample_weight: Tensor | float | None = None) -> None:
        values = torch.as_tensor(values)
        if values.ndim == 0 and isinstance(sample_weight, int | float):  # a batch's mean and size
            self.total.add_(values, alpha=sample_weight)
            self.count.add_(sample_weight)
        else:
            self._add(values, sample_weight)


class MeanMetricWrapper(KerasNames, _RunningMean):
    """The mean of a function's values over all examples.

    Args:
        function: Takes `(y_true, y_pred)`, and returns a value for each example or the batch's
            mean.
        name: The name under which results are reported.
        **arguments: More keyword arguments for the function.

    Example:
        >>> bias = MeanMetricWrapper(lambda y_true, y_pred: y_pred - y_true)
        >>> bias(torch.tensor([2.0, 4.0]), torch.ones(2))
        tensor(2.)
    """

    def __init__(
        self, function: Callable[..., Tensor], name: str | None = None, **arguments: Any
    ) -> None:
        super().__init__(name)
        self.function = function
        self.arguments = arguments

    def update(self, preds: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> None:
        values = torch.as_tensor(self.function(target, preds, **self.arguments))
        if values.ndim == 0:
            values = values.expand(preds.shape[:1])
        self._add(values, sample_weight)


class Accuracy(MeanMetricWrapper):
    """How often predictions equal their targets exactly. For scores, use the name `"accuracy"`.

    Args:
        name: The name under which results are reported.

    Example:
        >>> Accuracy()(torch.tensor([1, 2]), torch.tensor([1, 3]))
        tensor(0.5000)
    """

    def __init__(self, name: str | None = None) -> None:
        super().__init__(functional.exact_accuracy, name)


class BinaryAccuracy(MeanMetricWrapper):
    """How often a prediction is on the right side of a threshold, for labels of 0 and 1.

    Args:
        name: The name under which results are reported.
        threshold: A prediction above it means 1.

    Example:
        >>> BinaryAccuracy()(torch.tensor([0.9, 0.2]), torch.tensor([1, 1]))
        tensor(0.5000)
    """

    def __init__(self, name: str | None = None, *, threshold: float = 0.5) -> None:
        super().__init__(functional.binary_accuracy, name, threshold=threshold)


class CategoricalAccuracy(MeanMetricWrapper):
    """How often the true class has the highest score. Targets are one-hot or class indices.

    Args:
        name: The name under which results are reported.
        axis: The axis of the classes.

    Example:
        >>> CategoricalAccuracy()(torch.tensor([[0.1, 0.9], [0.2, 0.8]]), torch.eye(2))
        tensor(0.5000)
    """

    def __init__(self, name: str | None = None, *, axis: int = -1) -> None:
        super().__init__(functional.categorical_accuracy, name, axis=axis)


class SparseCategoricalAccuracy(MeanMetricWrapper):
    """How often the true class has the highest score. Targets are class indices.

    Args:
        name: The name under which results are reported.
        axis: The axis of the classes.

    Example:
        >>> scores = torch.tensor([[0.1, 0.9], [0.2, 0.8]])
        >>> SparseCategoricalAccuracy()(scores, torch.tensor([0, 1]))
        tensor(0.5000)
    """

    def __init__(self, name: str | None = None, *, axis: int = -1) -> None:
        super().__init__(functional.sparse_categorical_accuracy, name, axis=axis)


class TopKCategoricalAccuracy(MeanMetricWrapper):
    """How often the true class is among the best. Targets are one-hot or class indices.

    Args:
        k: How many of the highest scores count.
        name: The name under which results are reported.

    Example:
        >>> TopKCategoricalAccuracy(2)(torch.tensor([[0.1, 0.6, 0.3]]), torch.tensor([2]))
        tensor(1.)
    """

    def __init__(self, k: int = 5, name: str | None = None) -> None:
        k = checks.count("k", k)
        super().__init__(functional.top_k_categorical_accuracy, name, k=k)
