"""Helpers for the operations that the stages add."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F


def shared_dropout(x: Tensor, rate: float, shape: Sequence[int], training: bool = True) -> Tensor:
    """Dropout whose mask has the given shape, and is broadcast over the rest."""
    return x * F.dropout(x.new_ones(shape), rate) if training else x


def put(items: list[Any], index: int, item: Tensor) -> None:
    """Set an item of a list, which grows as needed."""
    items.extend([None] * (index + 1 - len(items)))
    items[index] = item


def with_count(indices: Tensor, size: int | None = None) -> tuple[Tensor, Tensor]:
    """The indices, padded with zeros if a size is given, and how many they were."""
    count = indices.shape[0]
    padded = indices if size is None else F.pad(indices, (0, size - count))
    return padded, indices.new_full((), count)
