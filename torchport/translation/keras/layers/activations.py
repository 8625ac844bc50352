"""Activations, by name and as layers."""

from collections.abc import Callable
from typing import Any

from torchport.translation.code import call as written
from torchport.translation.code import code
from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.table import translates
from torchport.translation.lowering.table import Unsupported

FAR_BELOW = -1e9  # what Keras gives a score that is masked

_OPS = {
    "elu": "Elu",
    "exponential": "Exp",
    "gelu": "Gelu",
    "log_softmax": "LogSoftmax",
    "relu": "Relu",
    "relu6": "Relu6",
    "selu": "Selu",
    "sigmoid": "Sigmoid",
    "silu": "Silu",
    "softmax": "Softmax",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "swish": "Silu",
    "tanh": "Tanh",
}
_EXPRESSIONS = {
    "celu": "F.celu({})",
    "hard_shrink": "F.hardshrink({})",
    "log_sigmoid": "F.logsigmoid({})",
    "soft_shrink": "F.softshrink({})",
    "tanh_shrink": "F.tanhshrink({})",
}
# Before Keras had these, authors wrote their own in several ways. A file has only the name.
_LATE = {
    "gelu": ((2, 4), "the exact form, not the one with tanh"),
    "leaky_relu": ((2, 6), "a slope of 0.2"),
    "hard_silu": ((3, 0), "x * relu6(x + 3) / 6"),
    "hard_swish": ((3, 0), "x * relu6(x + 3) / 6"),
}


def _hard_sigmoid(call: Call, x: Value) -> Value:
    if call.version.since(3):
        return _sixths(call, x)
    return call.op("ClipByValue", call.op("Add", call.op("Mul", x, 0.2), 0.5), 0.0, 1.0)


def _sixths(call: Call, x: Value) -> Value:
    return call.op("RealDiv", call.op("Relu6", call.op("Add", x, 3.0)), 6.0)


_FORMULAS: dict[str, Callable[[Call, Value], Value]] = {
    "linear": lambda call, x: x,
    "leaky_relu": lambda call, x: call.op("LeakyRelu", x, alpha=0.2),
    "hard_sigmoid": _hard_sigmoid,
    "hard_silu": lambda call, x: call.op("Mul", x, _sixths(call, x)),
    "hard_swish": lambda call, x: call.op("Mul", x, _sixths(call, x)),
    "hard_tanh": lambda call, x: call.op("ClipByValue", x, -1.0, 1.0),
    "mish": lambda call, x: call.op("Mul", x, call.op("Tanh", call.op("Softplus", x))),
}
ACTIVATIONS = sorted({*_OPS, *_EXPRESSIONS, *_FORMULAS})


def activation_name(call: Call, key: str = "activation") -> Any:
    """A setting's activation: a name, or the configuration of a layer."""
    found = call.settings.get(key, "linear")
    if isinstance(found, dict) and found.get("class_name") == "function":
        is_stock = str(found.get("module")).partition(".")[0] in ("keras", "tensorflow", "tf_keras")
        found = found["config"] if is_stock else f"{found['config']} (the model's own)"
    if isinstance(found, str) and found in _LATE and not call.version.since(*_LATE[found][0]):
        call.warn(
            f"The activation {found!r} was the model's own function, whose code no file holds. "
            f"The port uses {_LATE[found][1]}. If yours was different, edit model.py."
        )
    return found.removesuffix("_v2") if isinstance(found, str) else found


def activate(call: Call, x: Value, name: Any = None) -> Tensor:
    """Apply an activation. By default it is the one in the layer's settings."""
    name = name or activation_name(call)
    if isinstance(name, dict) and name.get("class_name") in _SIMPLE_LAYERS:
        return Tensor(_SIMPLE_LAYERS[name["class_name"]](call, x, name["config"]))
    if not isinstance(name, str) or name not in ACTIVATIONS:
        title = name.get("class_name") if isinstance(name, dict) else name
        raise Unsupported(f"its activation {title!r:.60} is not one of Keras's")
    if name in _FORMULAS:
        return Tensor(_FORMULAS[name](call, x))
    if name in _EXPRESSIONS:
        return Tensor(call.expression(code(_EXPRESSIONS[name], x), x))
    return Tensor(
        call.op(_OPS[name], x), logits=(name, x) if name in ("softmax", "sigmoid") else None
    )


@translates("Activation", keeps_mask=True)
def activation(call: Call, x: Tensor) -> Tensor:
    return activate(call, x.value)


def relu(call: Call, x: Value, settings: Any) -> Value:
    keys = ("max_value", "negative_slope", "threshold")
    limit, slope, threshold = (settings.get(key) for key in keys)
    slope, threshold = float(slope or 0), float(threshold or 0)
    if limit is None and slope and not threshold:
        return call.op("LeakyRelu", x, alpha=slope)
    y = _above(call, x, threshold) if threshold else call.op("Relu6" if limit == 6 else "Relu", x)
    if limit is not None and y.kind != "Relu6":
        y = call.op("ClipByValue", y, 0.0, float(limit))
    below = call.op("Mul", call.op("Relu", call.op("Sub", threshold, x)), slope)
    return call.op("Sub", y, below) if slope else y


def _above(call: Call, x: Value, threshold: float) -> Value:
    is_above = call.op("Greater", x, threshold, dtype="bool")
    return call.op("Mul", x, call.cast(is_above, x.dtype))


def _leaky_relu(call: Call, x: Value, settings: Any) -> Value:
    key = "alpha" if settings.get("negative_slope") is None else "negative_slope"
    return call.op("LeakyRelu", x, alpha=float(f"{settings[key]:.7g}"))


def _elu(call: Call, x: Value, settings: Any) -> Value:
    y, alpha = call.op("Elu", x), float(settings["alpha"])
    is_positive = call.op("Greater", x, 0.0, dtype="bool")
    scaled = call.op("SelectV2", is_positive, y, call.op("Mul", y, alpha), dtype=x.dtype)
    return y if alpha == 1 else scaled


_SIMPLE_LAYERS: dict[str, Callable[[Call, Value, Any], Value]] = {
    "ReLU": relu,
    "LeakyReLU": _leaky_relu,
    "ELU": _elu,
    "ThresholdedReLU": lambda call, x, settings: _above(call, x, float(settings["theta"])),
}


@translates(*_SIMPLE_LAYERS, keeps_mask=True)
def simple_layer(call: Call, x: Tensor) -> Value:
    return _SIMPLE_LAYERS[call.layer.kind](call, x.value, call.settings)


@translates("PReLU", weights=lambda _: ["alpha"], keeps_mask=True)
def prelu(call: Call, x: Tensor) -> Value:
    call.settings.ignore("shared_axes")  # the weight's shape shows them
    below = call.op("Mul", call.weights["alpha"], call.op("Relu", call.op("Neg", x.value)))
    return call.op("Sub", call.op("Relu", x.value), below)


@translates("Softmax", keeps_mask=True)
def softmax(call: Call, x: Tensor) -> Tensor:
    axes, y = call.axes(x.value, call.settings["axis"]), x.value
    call.settings.ignore("robust_masking")
    if x.mask and call.version.since(2, 4):
        mask = call.cast(x.mask, "bool")
        y = call.expression(code("{}.masked_fill(~{}, {})", y, mask, FAR_BELOW), y)
    if axes == [call.rank(y) - 1]:
        result = activate(call, y, "softmax")
    elif len(axes) == 1:
        result = Tensor(call.expression(written("F.softmax", y, dim=axes[0]), y))
    else:
        text = "torch.exp({0} - {0}.logsumexp({1}, keepdim=True))"
        result = Tensor(call.expression(code(text, y, tuple(axes)), y))
    if x.mask and call.version.since(3, 10):
        return Tensor(call.op("Mul", result.value, call.cast(x.mask, y.dtype)))
    return result
