"""The formulas. Each takes `(y_true, y_pred)` and gives one value per example, or per position.

The last axis holds an example's classes or features. A vector is a batch of scalars.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from torchport.metrics.logits import sigmoid_logits, softmax_logits
from torchport.metrics.shapes import aligned, class_indices, true_classes, widened
from torchport_compat.torch_utils.clipping import clip

Reduction = Literal["none", "mean"]  # the mean is quicker within the kernel than after it

EPSILON = 1e-7  # Keras's

# torch leaves out the label -100 by default, where TensorFlow refuses it.
_NO_IGNORED_LABEL = -(2**31)


def mean_squared_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """mean((y_pred - y_true)²)"""
    y_true, y_pred = aligned(y_true, y_pred)
    return _mean((y_pred - y_true).square())


def mean_absolute_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """mean(|y_pred - y_true|)"""
    y_true, y_pred = aligned(y_true, y_pred)
    return _mean((y_pred - y_true).abs())


def mean_absolute_percentage_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """100 mean(|y_pred - y_true| / max(|y_true|, ε))"""
    y_true, y_pred = aligned(y_true, y_pred)
    return 100 * _mean((y_pred - y_true).abs() / y_true.abs().clamp(min=EPSILON))


def mean_squared_logarithmic_error(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """mean((log(1 + y_pred) - log(1 + y_true))²), with both clipped below at ε"""
    y_true, y_pred = aligned(y_true, y_pred)
    return _mean((clip(y_pred, EPSILON).log1p() - clip(y_true, EPSILON).log1p()).square())


def huber(y_true: Tensor, y_pred: Tensor, delta: float = 1.0) -> Tensor:
    """Half the squared error up to `delta`, and linear beyond it."""
    y_true, y_pred = aligned(y_true, y_pred)
    return _mean(F.huber_loss(y_pred, y_true, reduction="none", delta=delta))


def log_cosh(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """mean(log(cosh(y_pred - y_true))), in a form that does not overflow"""
    y_true, y_pred = aligned(y_true, y_pred)
    error = y_pred - y_true
    return _mean(error + F.softplus(-2 * error) - math.log(2))


def poisson(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """mean(y_pred - y_true log(y_pred + ε))"""
    y_true, y_pred = aligned(y_true, y_pred)
    return _mean(y_pred - y_true * (y_pred + EPSILON).log())


def kl_divergence(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """sum(y_true log(y_true / y_pred)), with both clipped to [ε, 1]"""
    y_true, y_pred = (clip(values, EPSILON, 1) for values in aligned(y_true, y_pred))
    return _sum(y_true * (y_true / y_pred).log())


def cosine_similarity(y_true: Tensor, y_pred: Tensor, axis: int = -1) -> Tensor:
    """The cosine of the angle between the two."""
    y_true, y_pred = (
        values * values.square().sum(axis, keepdim=True).clamp(min=1e-12).rsqrt()
        for values in aligned(y_true, y_pred)
    )
    return (y_true * y_pred).sum(axis)


def hinge(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """mean(max(1 - y_true y_pred, 0)). Labels that are all 0 or 1 are read as -1 or 1."""
    return _mean(_margin_violation(y_true, y_pred))


def squared_hinge(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """mean(max(1 - y_true y_pred, 0)²). Labels that are all 0 or 1 are read as -1 or 1."""
    return _mean(_margin_violation(y_true, y_pred).square())


def categorical_hinge(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """max(1 + max((1 - y_true) y_pred) - sum(y_true y_pred), 0), on one-hot targets"""
    y_true, y_pred = aligned(y_true, y_pred)
    return F.relu(((1 - y_true) * y_pred).amax(-1) - (y_true * y_pred).sum(-1) + 1)


def categorical_crossentropy(
    y_true: Tensor,
    y_pred: Tensor,
    from_logits: bool = False,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Reduction = "none",
) -> Tensor:
    """-sum(y_true log(y_pred)). The targets are distributions or class indices."""
    logits = y_pred if from_logits else softmax_logits(y_pred, axis)
    if y_true.shape == y_pred.shape:
        y_true, y_pred = aligned(y_true, y_pred)
    else:
        y_true, y_pred = class_indices(y_true, y_pred, axis), widened(y_pred)
    if logits is not None:
        return _cross_entropy(widened(logits), y_true, axis, reduction, label_smoothing)
    if not y_true.is_floating_point():
        y_true = F.one_hot(y_true, y_pred.shape[axis]).movedim(-1, axis)
    y_true = y_true * (1 - label_smoothing) + label_smoothing / y_true.shape[axis]
    values = -(y_true * _clipped(y_pred / y_pred.sum(axis, keepdim=True)).log()).sum(axis)
    return values.mean() if reduction == "mean" else values


def sparse_categorical_crossentropy(
    y_true: Tensor,
    y_pred: Tensor,
    from_logits: bool = False,
    axis: int = -1,
    reduction: Reduction = "none",
) -> Tensor:
    """-log(y_pred[y_true]). The targets are class indices."""
    indices = class_indices(y_true, y_pred, axis)
    logits = y_pred if from_logits else softmax_logits(y_pred, axis)
    logits = _clipped(widened(y_pred)).log() if logits is None else widened(logits)
    return _cross_entropy(logits, indices, axis, reduction)


def binary_crossentropy(
    y_true: Tensor, y_pred: Tensor, from_logits: bool = False, label_smoothing: float = 0.0
) -> Tensor:
    """-mean(y_true log(y_pred) + (1 - y_true) log(1 - y_pred)), finite at 0 and 1"""
    logits = y_pred if from_logits else sigmoid_logits(y_pred)
    y_true, y_pred = aligned(y_true, y_pred if logits is None else logits)
    if label_smoothing:
        y_true = y_true * (1 - label_smoothing) + label_smoothing / 2
    if logits is not None:
        return _mean(F.binary_cross_entropy_with_logits(y_pred, y_true, reduction="none"))
    y_pred = _clipped(y_pred)
    return -_mean(y_true * (y_pred + EPSILON).log() + (1 - y_true) * (1 - y_pred + EPSILON).log())


def exact_accuracy(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """The share of predictions that equal their target."""
    y_true, y_pred = aligned(y_true, y_pred)
    return _mean((y_true == y_pred).float())


def binary_accuracy(y_true: Tensor, y_pred: Tensor, threshold: float = 0.5) -> Tensor:
    """The share of predictions on their label's side of `threshold`. A label of -1 reads as 0."""
    return exact_accuracy(widened(y_true).clamp(min=0), y_pred > threshold)


def categorical_accuracy(y_true: Tensor, y_pred: Tensor, axis: int = -1) -> Tensor:
    """Whether the highest score is the true class's. The targets are one-hot or class indices."""
    return y_pred.argmax(axis) == true_classes(y_true, y_pred, axis)


def sparse_categorical_accuracy(y_true: Tensor, y_pred: Tensor, axis: int = -1) -> Tensor:
    """Whether the highest score is the true class's. The targets are class indices."""
    return y_pred.argmax(axis) == class_indices(y_true, y_pred, axis)


def top_k_categorical_accuracy(y_true: Tensor, y_pred: Tensor, k: int = 5) -> Tensor:
    """Whether fewer than `k` classes score higher than the true one, so that ties count."""
    score = y_pred.gather(-1, true_classes(y_true, y_pred).unsqueeze(-1))
    return ((y_pred > score).sum(-1) < k) & y_pred.isfinite().all(-1)


def _cross_entropy(
    logits: Tensor, targets: Tensor, axis: int, reduction: Reduction, label_smoothing: float = 0.0
) -> Tensor:
    if logits.ndim > 1 and axis % logits.ndim != 1:
        targets = targets.movedim(axis, 1) if targets.ndim == logits.ndim else targets
        logits = logits.movedim(axis, 1)
    return F.cross_entropy(
        logits,
        targets,
        reduction=reduction,
        ignore_index=_NO_IGNORED_LABEL,
        label_smoothing=label_smoothing,
    )


def _margin_violation(y_true: Tensor, y_pred: Tensor) -> Tensor:
    y_true, y_pred = aligned(y_true, y_pred)
    is_binary = ((y_true == 0) | (y_true == 1)).all()
    return clip(1 - torch.where(is_binary, 2 * y_true - 1, y_true) * y_pred, min=0)


def _clipped(probabilities: Tensor) -> Tensor:
    return clip(probabilities, EPSILON, 1 - EPSILON)


def _mean(values: Tensor) -> Tensor:
    return values.mean(-1) if values.ndim > 1 else values


def _sum(values: Tensor) -> Tensor:
    return values.sum(-1) if values.ndim > 1 else values
