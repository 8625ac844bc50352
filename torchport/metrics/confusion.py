"""Metrics of the confusion matrix, as `tf.keras.metrics` defines them."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.classification import MulticlassJaccardIndex

from torchport.metrics.functional import EPSILON
from torchport.metrics.means import KerasNames
from torchport.metrics.shapes import aligned, class_indices, spread, true_classes
from torchport_compat.errors import ConfigError


class _PositiveCounts(KerasNames, Metric):
    # torchmetrics has neither a list of thresholds nor top_k together with a threshold.
    full_state_update = False
    higher_is_better = True
    thresholds: Tensor
    true_positives: Tensor
    predicted: Tensor
    actual: Tensor
    out_of_range: Tensor

    def __init__(
        self,
        thresholds: float | Sequence[float] | None = None,
        top_k: int | None = None,
        class_id: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__()
        if top_k is not None and top_k < 1:
            raise ConfigError(f"top_k must be 1 or more, but is {top_k!r}.")
        if thresholds is None:
            levels = torch.tensor([0.5 if top_k is None else -torch.inf])
        else:
            levels = torch.as_tensor(thresholds, dtype=torch.float32).flatten()
            if not len(levels) or not ((levels >= 0) & (levels <= 1)).all():
                raise ConfigError(f"thresholds must be from 0 to 1, but are {thresholds!r}.")
        self.name = name
        self.top_k = top_k
        self.class_id = class_id
        self._needs_probabilities = thresholds is not None or top_k is None
        self.register_buffer("thresholds", levels, persistent=False)
        for state in ("true_positives", "predicted"):
            self.add_state(state, torch.zeros(len(levels)), dist_reduce_fx="sum")
        for state in ("actual", "out_of_range"):
            self.add_state(state, torch.zeros(()), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> None:
        target, preds = _indicators(target, preds)
        if self._needs_probabilities:
            self.out_of_range.add_(((preds < 0) | (preds > 1)).sum())
        weights = torch.ones_like(preds) if sample_weight is None else spread(sample_weight, preds)
        classes = preds.shape[-1]
        if self.top_k is not None:
            if self.top_k > classes:
                raise ConfigError(f"top_k is {self.top_k}, but there are only {classes} classes.")
            # The sort is stable, so that a tie goes to the lower class as it does in TensorFlow.
            order = preds.argsort(dim=-1, descending=True, stable=True)
            preds = preds.scatter(-1, order[..., self.top_k :], -torch.inf)
        if self.class_id is not None:
            if not -classes <= self.class_id < classes:
                raise ConfigError(f"class_id is {self.class_id}, but there are {classes} classes.")
            preds, target, weights = (each[..., self.class_id] for each in (preds, target, weights))
        is_true = (target != 0).flatten()
        predicted = (preds.flatten() > self.thresholds[:, None]) * weights.flatten()
        self.true_positives.add_((predicted * is_true).sum(1))
        self.predicted.add_(predicted.sum(1))
        self.actual.add_((weights.flatten() * is_true).sum())

    def _share_of(self, total: Tensor) -> Tensor:
        if self.out_of_range:
            raise ConfigError(
                f"{type(self).__name__} needs predictions from 0 to 1, and some were not. "
                "Apply a sigmoid or a softmax first, or use top_k without thresholds."
            )
        return torch.where(total == 0, 0.0, self.true_positives / total).squeeze(0)


class Precision(_PositiveCounts):
    """The share of predicted positives that are true, or 0 if none were predicted.

    Args:
        thresholds: A prediction above the threshold is positive. Several give a vector of results.
            The default is 0.5, or no threshold with `top_k`.
        top_k: Only an example's `top_k` highest predictions can be positive.
        class_id: Count only this class.
        name: The name under which results are reported.

    Example:
        >>> Precision()(torch.tensor([1.0, 0.0, 1.0, 1.0]), torch.tensor([0, 1, 1, 1]))
        tensor(0.6667)
    """

    def compute(self) -> Tensor:
        return self._share_of(self.predicted)


class Recall(_PositiveCounts):
    """The share of actual positives that were predicted. It takes the arguments of `Precision`.

    Example:
        >>> Recall()(torch.tensor([0.9, 0.2]), torch.tensor([1, 1]))
        tensor(0.5000)
    """

    def compute(self) -> Tensor:
        return self._share_of(self.actual)


class AUC(KerasNames, Metric):
    """The area under the ROC curve, approximated as in Keras. A NaN prediction makes it NaN.

    Args:
        num_thresholds: The number of evenly spaced thresholds at which the curve is evaluated.
        name: The name under which results are reported.
        from_logits: Whether predictions are logits. By default they are probabilities.

    Example:
        >>> AUC()(torch.tensor([0.1, 0.6, 0.4, 0.9]), torch.tensor([0, 0, 1, 1]))
        tensor(0.7500)
    """

    # torchmetrics' AUROC has no weights, and guesses for each batch whether it holds logits.
    full_state_update = False
    higher_is_better = True
    thresholds: Tensor
    positives: Tensor
    negatives: Tensor
    out_of_range: Tensor

    def __init__(
        self, num_thresholds: int = 200, name: str | None = None, *, from_logits: bool = False
    ) -> None:
        super().__init__()
        if num_thresholds < 2:
            raise ConfigError(f"num_thresholds must be 2 or more, but is {num_thresholds!r}.")
        self.name, self.from_logits = name, from_logits
        levels = np.linspace(0, 1, num_thresholds).astype(np.float32)
        levels[[0, -1]] = -EPSILON, 1 + EPSILON
        self.register_buffer("thresholds", torch.from_numpy(levels), persistent=False)
        for state in ("positives", "negatives"):  # entry k: those above exactly k thresholds
            self.add_state(state, torch.zeros(num_thresholds + 1), dist_reduce_fx="sum")
        self.add_state("out_of_range", torch.zeros(()), dist_reduce_fx="sum")

    def update(self, preds: Tensor, target: Tensor, sample_weight: Tensor | None = None) -> None:
        target, preds = _indicators(target, preds)
        preds = preds.sigmoid() if self.from_logits else preds
        self.out_of_range.add_(((preds < 0) | (preds > 1)).sum())
        weights = 1.0 if sample_weight is None else spread(sample_weight, preds)
        weights = (weights + 0 * preds).flatten().to(self.positives)  # the zeros carry a NaN
        preds, is_true = preds.flatten(), (target != 0).flatten()
        nearest = (preds.nan_to_num(0.5).clamp(0, 1) * (len(self.thresholds) - 1)).round().long()
        bins = nearest + (preds > self.thresholds[nearest])
        for counts, chosen in ((self.positives, is_true), (self.negatives, ~is_true)):
            counts.add_(torch.zeros_like(counts).index_add(0, bins, weights * chosen))

    def compute(self) -> Tensor:
        true, false = (torch.where(n[0] == 0, 0.0, n / n[0]) for n in self._above_thresholds())
        return torch.trapezoid(true.flip(0), false.flip(0))

    def _above_thresholds(self) -> list[Tensor]:
        """The weight of the true positives at each threshold, and that of the false ones."""
        if self.out_of_range:
            raise ConfigError(
                "AUC needs predictions from 0 to 1, and some were not. Use AUC(from_logits=True)."
            )
        return [n[1:].flip(0).cumsum(0).flip(0) for n in (self.positives, self.negatives)]


class MeanIoU(KerasNames, MulticlassJaccardIndex):
    """Intersection over union, averaged over the classes that occur.

    Predictions are class indices, or scores along `axis`. With two classes, a single score above
    0.5 means class 1.

    Args:
        num_classes: The number of classes.
        name: The name under which results are reported.
        axis: The axis of the classes.

    Example:
        >>> MeanIoU(2)(torch.tensor([0, 0]), torch.tensor([0, 1]))
        tensor(0.2500)
    """

    def __init__(self, num_classes: int, name: str | None = None, *, axis: int = -1) -> None:
        super().__init__(num_classes, validate_args=False)
        self.name = name
        self.axis = axis

    def update(self, preds: Tensor, target: Tensor) -> None:
        are_scores = preds.is_floating_point()
        if are_scores and preds.ndim > 1 and preds.shape[self.axis] == self.num_classes:
            target, preds = true_classes(target, preds, self.axis), preds.argmax(self.axis)
        else:
            target, preds = aligned(target, preds > 0.5 if self.num_classes == 2 else preds)
        super().update(preds.long().flatten(), target.long().flatten())


MeanIou = MeanIoU  # tensorlib's spelling


def _indicators(target: Tensor, preds: Tensor) -> tuple[Tensor, Tensor]:
    """Return a target for each prediction, turning class indices into one-hot rows."""
    if preds.ndim > 1 and target.numel() != preds.numel():
        target = F.one_hot(class_indices(target, preds), preds.shape[-1])
    return aligned(target, preds)
