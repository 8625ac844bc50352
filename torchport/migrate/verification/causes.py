"""Why two tensors differ. Each check knows one common slip, and says nothing unless it sees it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from torchport.migrate.verification.activations import CapturedTensor
from torchport.migrate.verification.difference import (
    Array,
    arrangements,
    difference,
    is_numeric,
    widened,
)
from torchport.migrate.verification.experiments import Change, experiments
from torchport.migrate.verification.pairing import TensorPair
from torchport.migrate.verification.recording import Recorded

_CLOSE = 1e-4
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "ReLU": functional.relu,
    "ReLU6": functional.relu6,
    "leaky ReLU of slope 0.2": lambda x: functional.leaky_relu(x, 0.2),
    "ELU": functional.elu,
    "SELU": functional.selu,
    "softplus": functional.softplus,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(-1),
    "log-softmax": lambda x: x.log_softmax(-1),
    "exponential": torch.exp,
}


def likely_cause(
    pair: TensorPair, earlier: Sequence[CapturedTensor], mends: Callable[[Change], bool]
) -> str | None:
    """A sentence on what went wrong and what to do, or None if no check explains the difference.

    Args:
        pair: The first tensors that differ.
        earlier: The module's results, up to and including its side of the pair.
        mends: Runs the module again with a change, and says whether the tensor then agrees.
    """
    if cause := _not_comparable(pair):
        return cause
    assert pair.actual is not None
    expected, actual = widened(pair.recorded.value), widened(pair.actual)
    if pair.recorded.value.dtype.kind != "f" or not np.isfinite([expected, actual]).all():
        return None
    with np.errstate(all="ignore"):
        return (
            _activation(expected, actual)
            or _order(expected, actual)
            or next((cause for cause, change in experiments(pair, earlier) if mends(change)), None)
            or _other_activation(pair, earlier)
            or _border(expected, actual)
            or _per_channel(expected, actual)
        )


def is_rounding(pair: TensorPair) -> bool:
    """Whether the differences are as small as float32's rounding, at the tensor's scale."""
    value = pair.recorded.value
    is_measured = value.dtype.kind == "f" and math.isfinite(pair.difference.absolute)
    return is_measured and pair.difference.absolute < 1e-5 * float(np.abs(value).mean())


def nudged(tensor: Recorded) -> Recorded:
    """An input with its last bits changed. Whole numbers stay, since they may be indices."""
    x = tensor.value
    if x.dtype.kind != "f":
        return tensor
    return replace(tensor, value=np.where(x == np.round(x), x, np.nextafter(x, np.zeros_like(x))))


def amplified_rounding(pair: TensorPair, again: TensorPair) -> str | None:
    """The cause, if `nudged` inputs move the module's own result about as far as it is off."""
    if pair.actual is None or again.actual is None or pair.actual.dtype.kind != "f":
        return None
    moved = difference(pair.actual, again.actual).absolute
    if not pair.difference.absolute / 4 <= moved < math.inf:
        return None
    return (
        f"The model amplifies rounding on these inputs: changing only their last bits moves its "
        f"own result by {moved:.1e}. Record real inputs with --data, or raise the tolerance."
    )


def _not_comparable(pair: TensorPair) -> str | None:
    expected = pair.recorded.value
    if not expected.size:
        return "The recorded tensor is empty, so it proves nothing. Record a batch with examples."
    if not is_numeric(expected):
        return "The recorded tensor holds text. Leave it out with outputs= (--outputs)."
    if np.isnan(expected).any() or not np.isfinite(expected).any():
        return "TensorFlow itself computed NaN or only infinities. Record other inputs."
    if pair.shape is None:
        return "The module computes no tensor of this shape."
    if pair.actual is None or pair.actual.shape != expected.shape:
        shapes = f"The module gives {list(pair.shape)} and TensorFlow {list(expected.shape)}."
        if math.prod(pair.shape) == expected.size:
            return f"{shapes} Reshape or permute the result; nothing is broadcast."
        if len(pair.shape) == expected.ndim > 2 and expected.shape[-1] in pair.shape:
            return f"{shapes} Check the stride, and SAME against VALID padding."
        return shapes
    if (~np.isfinite(pair.actual) & np.isfinite(expected)).any():
        return "The module computes NaN or infinity where TensorFlow does not."
    return None


def _activation(expected: Array, actual: Array) -> str | None:
    for name, function in _ACTIVATIONS.items():
        if expected.ndim and _close(expected, function(torch.tensor(actual)).numpy()):
            return f"TensorFlow applies {name} here, and the module does not."
        if expected.ndim and _close(actual, function(torch.tensor(expected)).numpy()):
            return f"The module applies {name} here, and TensorFlow does not."
    below = (expected < 0) & (actual < 0)
    if below.sum() > 2 and _close(expected[~below], actual[~below]):
        ratios = actual[below] / expected[below]
        if np.ptp(ratios) < 1e-2 * ratios.mean():
            return "Negative values have another slope. TensorFlow's leaky ReLU has 0.2 or 0.3."
    return None


def _order(expected: Array, actual: Array) -> str | None:
    if _close(np.sort(expected, axis=None), np.sort(actual, axis=None)):
        return (
            "These are the same values in another order. TensorFlow keeps channels last when it "
            "flattens, reshapes or concatenates: permute first, or use torchport.nn.Flatten."
        )
    return None


def _other_activation(pair: TensorPair, earlier: Sequence[CapturedTensor]) -> str | None:
    """Apply each activation to what the module had just before."""
    expected, ours = pair.recorded.value, pair.source.function if pair.source else None
    before = [
        a.value for a in earlier[:-1] if a.value is not None and a.value.size == expected.size
    ]
    for view in (
        arrangements(before[-1], expected.shape) if before and ours and expected.ndim else ()
    ):
        for name, function in _ACTIVATIONS.items():
            if _close(expected, function(torch.tensor(widened(view))).numpy()):
                return f"TensorFlow applies {name} here, and the module {ours}."
    return None


def _border(expected: Array, actual: Array) -> str | None:
    if expected.ndim < 3:
        return None
    for width in (1, 2, 3):
        inner: Any = [slice(width, -width) if n > 2 else slice(None) for n in expected.shape[1:-1]]
        if _close(expected[:, *inner], actual[:, *inner]):
            return (
                "Only the border differs, so the padding does. TensorFlow pads with zeros, and its "
                "average pools leave them out of the count, as torchport.nn's do."
            )
    return None


def _per_channel(expected: Array, actual: Array) -> str | None:
    """Look for `actual = scale * expected + offset`, in each channel."""
    if not expected.ndim:
        return None
    wanted, found = (array.reshape(-1, array.shape[-1]) for array in (expected, actual))
    if len(wanted) < 3:
        return None  # a line fits any two points
    if _close(wanted, found - (found - wanted).mean(0)):
        return "Each channel is off by a constant, so a bias is missing or was not loaded."
    ratio = (wanted * found).sum() / np.square(wanted).sum()
    if ratio and _close(wanted, found / ratio):
        return f"The module's values are {ratio:.4g} times TensorFlow's. Check for a scale factor."
    wanted_spread, found_spread = wanted - wanted.mean(0), found - found.mean(0)
    scales = np.nan_to_num((wanted_spread * found_spread).sum(0) / np.square(found_spread).sum(0))
    if _close(wanted, found_spread * scales + wanted.mean(0)):
        return (
            "Each channel is scaled and shifted. Check batch norm's epsilon (1e-3 in TensorFlow, "
            "1e-5 in torch) and its statistics, and that TensorFlow was not in training mode."
        )
    return None


def _close(expected: Array, actual: Array) -> bool:
    return difference(expected, actual).error <= _CLOSE
