"""A tensor's range, spread and sparsity, in little more memory than the tensor."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_BLOCK = 2**18


class Statistics(NamedTuple):
    """The first four describe the finite values, and are None if there are none."""

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    zeros: int
    non_finite: int


def statistics(array: NDArray[Any]) -> Statistics:
    """Summarize an array of numbers. Complex numbers count by their magnitude."""
    count = zeros = 0
    low, high = math.inf, -math.inf
    for block in _finite_blocks(array):
        count, zeros = count + block.size, zeros + int(np.count_nonzero(block == 0))
        low, high = float(block.min(initial=low)), float(block.max(initial=high))
    if not count:
        return Statistics(None, None, None, None, zeros, array.size)
    scale = max(-low, high) or 1.0  # keeps the sums of very large values finite
    mean = sum(float((block / scale).sum()) for block in _finite_blocks(array)) / count
    squares = sum(float(np.square(block / scale - mean).sum()) for block in _finite_blocks(array))
    std = math.sqrt(squares / count)
    return Statistics(low, high, mean * scale, std * scale, zeros, array.size - count)


def _finite_blocks(array: NDArray[Any]) -> Iterator[NDArray[np.float64]]:
    flat = array.reshape(-1)
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        with np.errstate(all="ignore"):
            values = (np.abs(block) if np.iscomplexobj(block) else block).astype(np.float64)
        yield values[np.isfinite(values)]
