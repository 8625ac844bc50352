"""How far one of the module's tensors lies from one of TensorFlow's."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_SAMPLES = 64


class Difference(NamedTuple):
    """The largest differences. Both are infinite where the tensors cannot be compared."""

    absolute: float
    error: float


INCOMPARABLE = Difference(math.inf, math.inf)


def difference(expected: Array, actual: Array) -> Difference:
    """Compare two arrays, with no broadcasting.

    error = max(|actual - expected| / max(|expected|, min(1, max|expected|)))

    So it is absolute up to 1 and relative above, and a tensor that is small throughout is judged
    at its own scale. Integers must be equal. Infinities must agree, and a NaN agrees with nothing.
    """
    if expected.shape != actual.shape or not expected.size or not is_numeric(expected):
        return INCOMPARABLE
    wanted, found = widened(expected), widened(actual)
    finite = np.isfinite(wanted)
    if not finite.any() or not np.isfinite(found[finite]).all():
        return INCOMPARABLE
    if (wanted[~finite] != found[~finite]).any():
        return INCOMPARABLE
    with np.errstate(over="ignore"):
        gaps, sizes = np.abs(found[finite] - wanted[finite]), np.abs(wanted[finite])
        if expected.dtype.kind in "biu":
            return Difference(float(gaps.max()), math.inf if (expected != actual).any() else 0.0)
        floor = min(1.0, sizes.max()) or 1.0
        return Difference(float(gaps.max()), float((gaps / np.maximum(sizes, floor)).max()))


def is_numeric(array: Array) -> bool:
    """Whether an array holds numbers, and not text."""
    return array.dtype.kind in "biufc"


def widened(array: Array) -> Array:
    """The same values in double precision."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def arrangements(actual: Array, shape: tuple[int, ...], *, loose: bool = False) -> list[Array]:
    """`actual` as it is and with its channels last, where that has TensorFlow's shape.

    Args:
        actual: The module's tensor.
        shape: The shape of TensorFlow's.
        loose: Also allow for axes of length one, merged leading axes and time before batch. These
            are details of how a layer was written, and do not matter inside a model.
    """
    views = [actual, np.moveaxis(actual, 1, -1)] if actual.ndim > 2 else [actual]
    if not loose:
        return [view for view in views if view.shape == shape]
    views += [actual.swapaxes(0, 1)] if actual.ndim == 3 else []
    return [view.reshape(shape) for view in views if _same_rows(view.shape, shape)]


def closest(expected: Array, views: list[Array]) -> Array:
    """The view that is most like `expected`, judged by a sample of its elements."""
    return min(views, key=lambda view: sampled_gap(expected, view))


def sampled_gap(expected: Array, actual: Array) -> float:
    """The mean difference over a few elements, which is enough to rank candidates."""
    if not expected.size or not is_numeric(expected):
        return math.inf
    places = np.arange(_SAMPLES) * 2_654_435_761 % expected.size  # spread over every axis
    with np.errstate(all="ignore"):
        gaps = np.abs(widened(expected.flat[places]) - widened(actual.flat[places]))
    return float(np.nan_to_num(gaps, nan=0.0).clip(max=1e30).mean())


def _same_rows(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    a, b = (tuple(size for size in shape if size != 1) for shape in (a, b))
    is_merged = 2 in (len(a), len(b)) and a[-1:] == b[-1:] and math.prod(a) == math.prod(b)
    return a == b or is_merged
