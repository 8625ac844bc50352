"""Helpers for TensorFlow 2's lists, in which an item that was never written is zeros."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def or_zeros(item: Tensor | None, zeros: Tensor) -> Tensor:
    """An item of a list, or zeros if it was never written."""
    return zeros if item is None else item


def scattered(items: Sequence[Any], indices: Tensor, rows: Tensor) -> list[Any]:
    """A copy of a list with these rows at these indices. It grows as needed."""
    placed = dict(enumerate(items)) | dict(zip(indices.tolist(), rows, strict=True))
    return [placed.get(index) for index in range(max(placed, default=-1) + 1)]


def resized(items: Sequence[Any], size: int) -> list[Any]:
    """A copy of a list, cut or lengthened to this size."""
    return [*items[:size], *[None] * (size - len(items))]
