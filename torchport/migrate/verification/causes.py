"""Why two tensors differ. Each check knows one common slip, and says nothing unless it sees it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from torchport.migrate.verification.difference import Array, difference, is_numeric, widened
from torchport.migrate.verification.pairing import TensorPair

_CLOSE = 1e-4
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "ReLU": functional.relu,
    "ReLU6": functional.relu6,
    "leaky ReLU of slope 0.2": lambda x: functional.leaky_relu(x, 0.2),
    "ELU": functional.elu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(-1),
    "log-softmax": lambda x: x.log_softmax(-1),
    "exponential": torch.exp,
}
_ACTIVATION_NAMES = {
    "relu",
    "relu6",
    "leakyrelu",
    "elu",
    "selu",
    "tanh",
    "sigmoid",
    "softplus",
    "softmax",
}


def likely_cause(pair: TensorPair) -> str | None:
    """A sentence on what went wrong and what to do, or None if no check can tell."""
    if cause := _not_comparable(pair):
        return cause
    assert pair.actual is not None
    expected, actual = widened(pair.recorded.value), widened(pair.actual)
    if pair.recorded.value.dtype.kind != "f" or not np.isfinite([expected, actual]).all():
        return None
    with np.errstate(all="ignore"):
        return (
            _rounding(expected, actual)
            or _activation(expected, actual)
            or _order(expected, actual)
            or _settings(pair)
            or _border(expected, actual)
            or _per_channel(expected, actual)
            or _kind_of_layer(pair)
            or _unrelated(expected, actual)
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


def _rounding(expected: Array, actual: Array) -> str | None:
    if np.abs(expected - actual).max() < 1e-5 * np.abs(expected).mean():
        return "The differences are as small as float32's rounding. Raise the tolerance."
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


def _settings(pair: TensorPair) -> str | None:
    """Compare the layer's settings with those that the graph gave its operation."""
    layer = pair.source.layer if pair.source else None
    eps, stride = getattr(layer, "eps", None), getattr(layer, "stride", None)
    for op in pair.recorded.ops:
        epsilon = op.get("epsilon")
        if eps and isinstance(epsilon, float) and not math.isclose(eps, epsilon, rel_tol=0.01):
            return f"TensorFlow's epsilon is {epsilon:g}, and the module's is {eps:g}."
    is_same = not pair.recorded.ops or any(op.get("padding") == "SAME" for op in pair.recorded.ops)
    is_even = getattr(layer, "padding", "same") != "same"
    if is_same and is_even and stride is not None and np.max(stride) > 1:
        return (
            "With a stride, SAME padding puts its odd row and column at the end, and torch's "
            f'padding does not. Use torchport.nn.{type(layer).__name__}(..., padding="same").'
        )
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


def _kind_of_layer(pair: TensorPair) -> str | None:
    layer = pair.source.layer if pair.source else None
    types = [op["type"] for op in pair.recorded.ops]
    ours = (pair.source.function or "").replace("_", "") if pair.source else ""
    theirs = types[0] if types else ""
    if ours != theirs.lower() and {ours, theirs.lower()} <= _ACTIVATION_NAMES:
        return f"TensorFlow applies {theirs} here, and the module {ours}."
    if any(name.startswith("Resize") for name in types) or isinstance(layer, nn.Upsample):
        return "TensorFlow 1 samples at other points than torch does. Use torchport.nn.Resize."
    if isinstance(layer, nn.GRU | nn.GRUCell):
        return "torch's GRU resets after the product, unlike TensorFlow 1's. Use torchport.nn's."
    if isinstance(layer, nn.LSTM | nn.LSTMCell):
        return "Check the forget bias (TensorFlow 1 adds 1), the gates' order and the activations."
    if isinstance(layer, nn.LayerNorm):
        return f"Check epsilon: the module has {layer.eps:g}; TensorFlow's is often 1e-12 or 1e-3."
    if "MatMul" in types and "Reshape" in types and pair.recorded.value.ndim == 2:
        return (
            "This layer follows a flatten, which TensorFlow does with channels last. Load the "
            "checkpoint with example_inputs, or use torchport.nn.Flatten."
        )
    return None


def _unrelated(expected: Array, actual: Array) -> str | None:
    if expected.size > 8 and abs(np.corrcoef(expected.ravel(), actual.ravel())[0, 1]) < 0.5:
        return "The values are unrelated. Check that the weights here were loaded, and from where."
    return None


def _close(expected: Array, actual: Array) -> bool:
    return difference(expected, actual).error <= _CLOSE
