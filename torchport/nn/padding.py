"""The arithmetic of TensorFlow's SAME padding, in one place."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport_compat.errors import ConfigError

Ints = int | Sequence[int]
Margins = list[tuple[int, int]]


def padding_name(padding: object) -> str | None:
    """Return "same" or "valid" for either in any case, and None for torch's numbers."""
    if not isinstance(padding, str):
        return None
    if padding.lower() not in ("same", "valid"):
        raise ConfigError(f"padding must be 'same', 'valid' or numbers, not {padding!r}.")
    return padding.lower()


def per_axis(value: Any, axes: int) -> tuple[int, ...]:
    """Repeat a single number for each spatial axis."""
    values = tuple(value) if isinstance(value, Sequence) else (value,)
    if len(values) not in (1, axes):
        raise ConfigError(f"Expected one number or {axes}, one for each axis, but got {value}.")
    return values * (axes // len(values))


def window_spans(kernel_size: Sequence[int], dilation: Sequence[int]) -> list[int]:
    """How far a dilated window reaches along each axis."""
    return [(size - 1) * step + 1 for size, step in zip(kernel_size, dilation, strict=True)]


def same_margins(sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]) -> Margins:
    """The padding before and after each axis that gives `ceil(size / stride)` outputs.

    An odd total puts the extra element after the input.

    Example:
        >>> same_margins([4], [3], [2])
        [(0, 1)]
    """
    margins = []
    for size, span, stride in zip(sizes, spans, strides, strict=True):
        total = span - 1
        if stride > 1 and span > 1:  # only then does the size matter; in export it is a symbol
            total = torch.sym_max(total - (size - 1) % stride, 0)
        margins.append((total // 2, total - total // 2))
    return margins


def is_symmetric(margins: Margins) -> bool:
    """Whether torch's kernels can add these margins themselves, which saves a copy."""
    return all(isinstance(before, int) and before == after for before, after in margins)


def pad(input: Tensor, margins: Margins, value: float = 0.0, mode: str = "constant") -> Tensor:
    """Add the margins to the last axes of `input`."""
    amounts = [amount for margin in reversed(margins) for amount in margin]
    if value == -math.inf and not input.is_floating_point():
        value = torch.iinfo(input.dtype).min
    return F.pad(input, amounts, mode, value if mode == "constant" else None)
