"""The heads with one tensor of labels: regression, and three kinds of classification."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from torchport.heads.base import Head, Logits, MetricInputs
from torchport.heads.labels import check_label_range
from torchport.heads.metrics import HeadAUC, MajorityAccuracy
from torchport.metrics import Mean
from torchport_compat.checks import choice, count
from torchport_compat.errors import ConfigError


class SingleHead(Head):
    """A head with one tensor of labels.

    Args:
        logits_dimension: The width of the logits.
        weight_column: The key, in a dictionary of features, of each example's weight.
        loss_reduction: The weighted losses are added up, then divided by their number
            ("sum_over_batch_size"), by the sum of the weights ("mean") or by nothing ("sum").
        name: Its key within a `MultiHead`.
    """

    def __init__(
        self,
        logits_dimension: int,
        weight_column: str | None = None,
        loss_reduction: str = "sum_over_batch_size",
        name: str | None = None,
    ) -> None:
        choice("loss_reduction", loss_reduction, ["sum_over_batch_size", "mean", "sum"])
        self.logits_dimension = logits_dimension
        self.weight_column = weight_column
        self.weight_columns = frozenset([] if weight_column is None else [weight_column])
        self.loss_reduction = loss_reduction
        self.name = name

    def loss(self, logits: Logits, labels: Any, features: Any = None) -> Tensor:
        checked = self._checked(logits)
        return self._reduced(self._losses(checked, self._targets(checked, labels)), features, 0)

    def losses(self, logits: Sequence[Logits], labels: Any, features: Any = None) -> Tensor:
        checked = [self._checked(each) for each in logits]
        stacked, targets = torch.stack(checked), self._targets(checked[0], labels)
        losses = self._losses(stacked, targets.expand(len(checked), *targets.shape))
        return self._reduced(losses, features, 1)

    def predictions(self, logits: Logits) -> dict[str, Tensor]:
        return self._predictions(self._checked(logits))

    def metric_inputs(self, logits: Logits, labels: Any, features: Any = None) -> MetricInputs:
        logits = self._checked(logits)
        targets = self._targets(logits, labels)
        losses = self._losses(logits, targets)
        weights = self._weights(losses, features)
        return {"average_loss": (losses, weights), **self._metric_inputs(logits, targets, weights)}

    @abstractmethod
    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Unweighted losses, with as many axes as the logits."""

    @abstractmethod
    def _predictions(self, logits: Tensor) -> dict[str, Tensor]: ...

    @abstractmethod
    def _metric_inputs(self, logits: Tensor, targets: Tensor, weights: Tensor) -> MetricInputs: ...

    def _reduced(self, losses: Tensor, features: Any, batch_axis: int) -> Tensor:
        axes = tuple(range(batch_axis, losses.ndim))
        if self.weight_column is not None:
            one = losses[0] if batch_axis else losses
            weights = self._weights(one, features).expand_as(one)
            losses = losses * weights
            if self.loss_reduction == "mean":
                return losses.sum(axes) / torch.where(weights.sum() == 0, 1, weights.sum())
        return losses.sum(axes) if self.loss_reduction == "sum" else losses.mean(axes)

    def _targets(self, logits: Tensor, labels: Any) -> Tensor:
        return self._shaped("labels", labels, logits.shape).to(logits.dtype)

    def _checked(self, logits: Logits) -> Tensor:
        width = self.logits_dimension
        if not isinstance(logits, Tensor) or logits.ndim < 2 or logits.shape[-1] != width:
            raise ConfigError(
                f"{type(self).__name__} needs logits of shape [batch, {width}], but got "
                f"{_describe(logits)}. Give the subnetwork's last layer {width} outputs."
            )
        # Labels and weights take this type, and bfloat16 would round 1001 to 1000.
        return logits if logits.element_size() >= 4 else logits.float()

    def _weights(self, losses: Tensor, features: Any) -> Tensor:
        if self.weight_column is None:
            return losses.new_ones(())
        if not isinstance(features, Mapping) or self.weight_column not in features:
            raise ConfigError(
                f"weight_column is {self.weight_column!r}, so the features must be a dictionary "
                f"with that key, but they are {_describe(features)}."
            )
        weights = features[self.weight_column]
        if not isinstance(weights, Tensor) or weights.shape != losses.shape:
            weights = self._shaped("weights", weights, (*losses.shape[:-1], 1))
        return weights.to(losses.dtype)

    def _shaped(self, what: str, values: Any, shape: tuple[int, ...]) -> Tensor:
        """Add a last axis of 1 if it is missing. Anything else could broadcast silently."""
        if isinstance(values, Tensor):
            if values.shape == shape:
                return values
            if (*values.shape, 1) == shape:
                return values.unsqueeze(-1)
        raise ConfigError(
            f"{type(self).__name__} needs {what} of shape {list(shape)}, but got "
            f"{_describe(values)}. Check what input_fn yields."
        )


class RegressionHead(SingleHead):
    """Squared error. Labels are `[batch, label_dimension]`.

    Args:
        label_dimension: How many numbers each label has.
        weight_column: The key of the feature that holds each example's weight.
        **options: `loss_reduction` and `name`, as for `SingleHead`.

    Example:
        >>> RegressionHead().loss(torch.zeros(1, 1), torch.tensor([[3.0]]))
        tensor(9.)
    """

    def __init__(self, label_dimension: int = 1, weight_column: str | None = None, **options: Any):
        label_dimension = count("label_dimension", label_dimension)
        super().__init__(label_dimension, weight_column, **options)

    def create_metrics(self) -> dict[str, Metric]:
        return {name: Mean() for name in ("average_loss", "label/mean", "prediction/mean")}

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return (logits - targets).square()

    def _predictions(self, logits: Tensor) -> dict[str, Tensor]:
        return {"predictions": logits}

    def _metric_inputs(self, logits: Tensor, targets: Tensor, weights: Tensor) -> MetricInputs:
        return {"label/mean": (targets, weights), "prediction/mean": (logits, weights)}


class BinaryClassHead(SingleHead):
    """Sigmoid cross-entropy on one logit. Labels are 0 or 1.

    Args:
        weight_column: The key of the feature that holds each example's weight.
        **options: `loss_reduction` and `name`, as for `SingleHead`.

    Example:
        >>> BinaryClassHead().loss(torch.zeros(1, 1), torch.tensor([1]))  # log(2)
        tensor(0.6931)
    """

    def __init__(self, weight_column: str | None = None, **options: Any) -> None:
        super().__init__(1, weight_column, **options)

    def create_metrics(self) -> dict[str, Metric]:
        means = ("average_loss", "accuracy", "precision", "recall", "label/mean", "prediction/mean")
        return {
            **{name: Mean() for name in means},
            "accuracy_baseline": MajorityAccuracy(),
            "auc": HeadAUC(),
            "auc_precision_recall": HeadAUC(precision_recall=True),
        }

    def check_labels(self, labels: Any) -> None:
        check_label_range(type(self).__name__, labels, 1)

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, targets, reduction="none")

    def _predictions(self, logits: Tensor) -> dict[str, Tensor]:
        return {
            "logits": logits,
            "logistic": logits.sigmoid(),
            "probabilities": torch.cat([-logits, logits], dim=-1).sigmoid(),
            "class_ids": (logits > 0).long(),
        }

    def _metric_inputs(self, logits: Tensor, targets: Tensor, weights: Tensor) -> MetricInputs:
        predicted, positive, logistic = logits > 0, targets != 0, logits.sigmoid()
        return {
            "accuracy": (predicted.to(targets.dtype) == targets, weights),
            "precision": (positive, weights * predicted),
            "recall": (predicted, weights * positive),
            "label/mean": (targets, weights),
            "prediction/mean": (logistic, weights),
            "accuracy_baseline": (targets, weights),
            "auc": (logistic, targets, weights),
            "auc_precision_recall": (logistic, targets, weights),
        }


class MultiClassHead(SingleHead):
    """Softmax cross-entropy. Labels are class indices.

    Args:
        n_classes: The number of classes.
        weight_column: The key of the feature that holds each example's weight.
        **options: `loss_reduction` and `name`, as for `SingleHead`.

    Example:
        >>> MultiClassHead(3).loss(torch.zeros(1, 3), torch.tensor([2]))  # log(3)
        tensor(1.0986)
    """

    def __init__(self, n_classes: int, weight_column: str | None = None, **options: Any) -> None:
        n_classes = count("n_classes", n_classes, least=2)
        super().__init__(n_classes, weight_column, **options)

    def create_metrics(self) -> dict[str, Metric]:
        return {"average_loss": Mean(), "accuracy": Mean()}

    def check_labels(self, labels: Any) -> None:
        check_label_range(type(self).__name__, labels, self.logits_dimension - 1, whole=True)

    def _targets(self, logits: Tensor, labels: Any) -> Tensor:
        return self._shaped("class indices", labels, (*logits.shape[:-1], 1)).long()

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        return -logits.log_softmax(-1).gather(-1, targets)

    def _predictions(self, logits: Tensor) -> dict[str, Tensor]:
        return {
            "logits": logits,
            "probabilities": logits.softmax(-1),
            "class_ids": logits.argmax(-1, keepdim=True),
        }

    def _metric_inputs(self, logits: Tensor, targets: Tensor, weights: Tensor) -> MetricInputs:
        return {"accuracy": (logits.argmax(-1, keepdim=True) == targets, weights)}


class MultiLabelHead(SingleHead):
    """Sigmoid cross-entropy, averaged over classes. Labels are `[batch, n_classes]` of 0 or 1.

    Args:
        n_classes: The number of classes.
        weight_column: The key of the feature that holds each example's weight.
        **options: `loss_reduction` and `name`, as for `SingleHead`.

    Example:
        >>> MultiLabelHead(2).predictions(torch.zeros(1, 2))["probabilities"]
        tensor([[0.5000, 0.5000]])
    """

    def __init__(self, n_classes: int, weight_column: str | None = None, **options: Any) -> None:
        n_classes = count("n_classes", n_classes, least=2)
        super().__init__(n_classes, weight_column, **options)

    def create_metrics(self) -> dict[str, Metric]:
        return {
            "average_loss": Mean(),
            "auc": HeadAUC(),
            "auc_precision_recall": HeadAUC(precision_recall=True),
        }

    def check_labels(self, labels: Any) -> None:
        check_label_range(type(self).__name__, labels, 1)

    def _losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        return losses.mean(-1, keepdim=True)

    def _predictions(self, logits: Tensor) -> dict[str, Tensor]:
        return {"logits": logits, "probabilities": logits.sigmoid()}

    def _metric_inputs(self, logits: Tensor, targets: Tensor, weights: Tensor) -> MetricInputs:
        return dict.fromkeys(("auc", "auc_precision_recall"), (logits.sigmoid(), targets, weights))


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return (
        f"a dictionary of {sorted(value)}" if isinstance(value, Mapping) else type(value).__name__
    )
