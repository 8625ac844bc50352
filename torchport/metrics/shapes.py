"""Lining targets up with predictions, without ever broadcasting one against the other."""

import torch
from torch import Tensor

from torchport_compat.errors import ConfigError


def aligned(y_true: Tensor, y_pred: Tensor) -> tuple[Tensor, Tensor]:
    """Return both as floats of `y_pred`'s shape. Only a last axis of size 1 may differ."""
    if y_true.shape != y_pred.shape:
        if (*y_true.shape, 1) != y_pred.shape and y_true.shape != (*y_pred.shape, 1):
            raise ConfigError(
                f"Targets of shape {list(y_true.shape)} do not match predictions of shape "
                f"{list(y_pred.shape)}. Give targets of the predictions' shape, or choose a loss "
                "or metric that takes class indices."
            )
        y_true = y_true.reshape(y_pred.shape)
    y_pred = widened(y_pred)
    return y_true.to(y_pred.dtype), y_pred


def with_same_rank(y_true: Tensor, y_pred: Tensor) -> Tensor:
    """Return `y_true` with a last axis of size 1 added or dropped, if that makes the shapes agree.

    Left alone, [N] against [N, 1] would broadcast to [N, N].
    """
    if y_pred.is_floating_point() and (*y_true.shape, 1) == y_pred.shape:
        return y_true.unsqueeze(-1)
    return y_true.squeeze(-1) if y_true.shape == (*y_pred.shape, 1) else y_true


def widened(values: Tensor) -> Tensor:
    """Return at least single precision, below which 1 - 1e-7 is 1."""
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def class_indices(y_true: Tensor, y_pred: Tensor, axis: int = -1) -> Tensor:
    """Return `y_true` as integers, shaped like `y_pred` without its class axis."""
    shape = list(y_pred.shape)
    del shape[axis]
    given = list(y_true.shape)
    if given != shape:
        column = list(y_pred.shape)
        column[axis] = 1
        if given not in (column, [*shape, 1]):
            raise ConfigError(
                f"Predictions of shape {list(y_pred.shape)} need class indices of shape {shape}, "
                f"but the targets have shape {given}. For one-hot targets choose a loss or metric "
                "that is not sparse; for channels-first predictions give it axis=1."
            )
        y_true = y_true.reshape(shape)
    return y_true.long()


def true_classes(y_true: Tensor, y_pred: Tensor, axis: int = -1) -> Tensor:
    """Return class indices, from either one-hot targets or indices."""
    if y_true.shape == y_pred.shape:
        return y_true.byte().argmax(axis) if y_true.dtype == torch.bool else y_true.argmax(axis)
    return class_indices(y_true, y_pred, axis)


def spread(sample_weight: Tensor | float, values: Tensor) -> Tensor:
    """Return a weight for each of `values`, from weights that cover its leading axes."""
    weights = torch.as_tensor(sample_weight, dtype=widened(values).dtype, device=values.device)
    if weights.ndim == values.ndim + 1:
        weights = weights.squeeze(-1)
    if weights.ndim > values.ndim or any(
        size not in (1, wanted) for size, wanted in zip(weights.shape, values.shape, strict=False)
    ):
        raise ConfigError(
            f"sample_weight has shape {list(weights.shape)}, but the values to weight have shape "
            f"{list(values.shape)}. Give one weight for each example."
        )
    return weights.reshape((*weights.shape, *[1] * (values.ndim - weights.ndim))).expand_as(values)
