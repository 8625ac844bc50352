"""Functions that are copied into `training.py` where it needs them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport import metrics


def weighted(values: Tensor, *weights: Tensor | None) -> Tensor:
    """Each value times the weights, such as a mask, of its example or its step."""
    for weight in weights:
        if weight is not None:
            shape = (*weight.shape, *[1] * values.ndim)[: max(values.ndim, 1)]
            values = values * weight.reshape(shape).to(values.dtype)
    return values


def counted_share(weight: Tensor | None) -> Tensor | float:
    """The share of examples or steps whose weight is not zero."""
    return 1.0 if weight is None else (weight != 0).float().mean().clamp(min=1e-12)


def weighted_mean(values: Tensor, *weights: Tensor | None) -> Tensor:
    """The weighted sum over the sum of the weights, each counted once however far it spreads."""
    given = [weight for weight in weights if weight is not None]
    if not given:
        return values.mean()
    total = weighted(given[0].float(), *given[1:]).sum()
    return weighted(values, *given).sum() / torch.where(total == 0, 1.0, total)


def limit_norm(weight: Tensor, dims: Sequence[int], low: float, high: float, rate: float) -> None:
    """Move the norms over `dims` by the share `rate` of the way into the range."""
    norms = torch.linalg.vector_norm(weight, dim=dims, keepdim=True)
    weight.mul_(norms.lerp(norms.clamp(low, high), rate) / (norms + 1e-7))


def hinge(y_true: Tensor, y_pred: Tensor, power: int = 1) -> Tensor:
    """The hinge loss of Keras before 2.3, which did not read a label of 0 as -1."""
    return ((1 - y_true.reshape(y_pred.shape) * y_pred).clamp(min=0) ** power).mean(-1)


def cosine_loss(y_true: Tensor, y_pred: Tensor, axis: int = -1, scale: float = 1.0) -> Tensor:
    """Minus the cosine of the angle between the two."""
    y_true, y_pred = (F.normalize(x.to(y_pred), dim=axis, eps=1e-6) for x in (y_true, y_pred))
    return -scale * (y_true * y_pred).sum(axis)


def binary_focal_loss(
    y_true: Tensor,
    logits: Tensor,
    gamma: float = 2.0,
    alpha: float | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy in which easy examples count less. `alpha` is the weight of class 1."""
    y_true = y_true.reshape(logits.shape).to(logits) * (1 - label_smoothing) + label_smoothing / 2
    wrong = y_true * (-logits).sigmoid() + (1 - y_true) * logits.sigmoid()
    losses = wrong**gamma * F.binary_cross_entropy_with_logits(logits, y_true, reduction="none")
    if alpha is not None:
        losses = losses * (y_true * alpha + (1 - y_true) * (1 - alpha))
    return losses.mean(-1)


def categorical_focal_loss(
    y_true: Tensor,
    y_pred: Tensor,
    gamma: float = 2.0,
    alpha: Any = 0.25,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy in which easy examples count less. `alpha` weighs the classes."""
    y_true = y_true * (1 - label_smoothing) + label_smoothing / y_pred.shape[-1]
    y_pred = (y_pred / y_pred.sum(-1, keepdim=True)).clamp(1e-7, 1 - 1e-7)
    return -(y_pred.new_tensor(alpha) * (1 - y_pred) ** gamma * y_true * y_pred.log()).sum(-1)


def tversky_loss(
    y_true: Tensor, y_pred: Tensor, alpha: float = 0.5, beta: float = 0.5, axis: Any = None
) -> Tensor:
    """One less the overlap, where `alpha` weighs false positives and `beta` false negatives."""
    y_true = y_true.reshape(y_pred.shape).to(y_pred)
    both = (y_true * y_pred).sum(axis)
    errors = alpha * (y_pred.sum(axis) - both) + beta * (y_true.sum(axis) - both)
    return 1 - both / (both + errors + 1e-7)


def dice_loss(y_true: Tensor, y_pred: Tensor, axis: Any = None) -> Tensor:
    """One less the Dice coefficient."""
    y_true = y_true.reshape(y_pred.shape).to(y_pred)
    return 1 - 2 * (y_true * y_pred).sum(axis) / ((y_true + y_pred).sum(axis) + 1e-7)


class RootOfMean(metrics.MeanMetricWrapper):
    """The root of a formula's mean over all examples."""

    def compute(self) -> Tensor:
        return super().compute().sqrt()
