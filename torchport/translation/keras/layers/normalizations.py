"""Batch, layer, group, RMS and unit normalization."""

from collections.abc import Sequence
from typing import Any

from torchport.translation.code import call as written
from torchport.translation.code import code
from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor, sizes_of
from torchport.translation.keras.config import Settings
from torchport.translation.keras.table import translates
from torchport.translation.lifting.layout import channels_first, channels_last
from torchport.translation.lowering.arguments import without_defaults
from torchport.translation.lowering.table import Unsupported


def _affine(settings: Settings) -> list[str]:
    if settings.get("rms_scaling"):
        return ["gamma"]
    return ["gamma" * bool(settings["scale"]), "beta" * bool(settings["center"])]


@translates(
    "BatchNormalization",
    "BatchNormalizationV1",
    "SyncBatchNormalization",
    weights=lambda settings: [*_affine(settings), "moving_mean", "moving_variance"],
    keeps_mask=True,
)
def batch_norm(call: Call, x: Tensor) -> Value:
    settings, version, y = call.settings, call.version, call.floats(x.value)
    settings.ignore("synchronized", "renorm_momentum", "renorm_clipping")
    (axis, *others), rank = call.axes(y, settings["axis"]), call.rank(y)
    if others or not 2 <= rank <= 5:
        raise Unsupported("it keeps statistics along several axes, or its input has over five")
    training, momentum = call.training, settings["momentum"]
    if not call.layer.trainable and (version.is_standalone or version.is_tensorflow_1):
        # Frozen, it still used the batch's statistics. From 2.1 it stopped updating its own.
        momentum = 1.0 if version.since(2, 1) else momentum
    elif not call.layer.trainable:
        training = False
    is_bundled = not (version.is_standalone or version.since(3))
    is_fused = is_bundled and rank == 4 and axis in (1, 3) and settings.get("fused", True)
    epsilon = 1e-5 if is_fused and settings["epsilon"] == 1.001e-5 else settings["epsilon"]
    found = {
        "momentum": (momentum, 0.99),
        "epsilon": (epsilon, 1e-3),
        "center": ("beta" in call.weights, True),
        "scale": ("gamma" in call.weights, True),
        "fused": (is_fused, rank == 4),
    }
    options = without_defaults(found)
    names = {"gamma": "weight", "beta": "bias", "moving_mean": "running_mean"}
    module = call.module(
        written(
            f"nn.BatchNorm{max(rank - 2, 1)}d", *sizes_of(call.weights["moving_mean"]), **options
        ),
        {names.get(key, "running_var"): weight for key, weight in call.weights.items()},
    )
    extra: dict[str, Any] = {} if training is None else {"training": training}
    if x.mask and version.since(2, 12) and not is_fused and training is not False:
        extra["mask"] = x.mask
    text = "{}({}" + "".join(f", {key}={{}}" for key in extra) + ")"

    def run(x: Value) -> Value:
        return call.expression(code(text, module, x, *extra.values()), x)

    if axis == 1:
        return run(y)
    if axis == rank - 1:
        return channels_last(run(channels_first(y, rank)), rank)
    order = [{1: axis, axis: 1}.get(place, place) for place in range(rank)]
    return call.op("Transpose", run(call.op("Transpose", y, order)), order)


@translates("LayerNormalization", weights=_affine, keeps_mask=True)
def layer_norm(call: Call, x: Tensor) -> Value:
    y, epsilon = call.floats(x.value), float(call.settings["epsilon"])
    axes = call.axes(y, call.settings["axis"])
    call.settings.ignore("scale", "center")
    gamma, beta = call.weights.get("gamma"), call.weights.get("beta")
    if call.settings.get("rms_scaling"):  # it divides by the deviation, and leaves the mean in
        text = "{0} * torch.rsqrt({0}.var({1}, correction=0, keepdim=True) + {2})"
        return _scaled(call, call.expression(code(text, y, tuple(axes), epsilon), y), axes)
    if gamma and axes[0] == call.rank(y) - len(axes):
        sizes, options = sizes_of(gamma), {} if beta else {"bias": False}
        module = call.module(
            written("torch.nn.LayerNorm", sizes if axes[1:] else sizes[0], eps=epsilon, **options),
            {"weight": gamma, **({"bias": beta} if beta else {})},
        )
        return call.apply(module, y)
    centred = call.op("Sub", y, call.op("Mean", y, axes, keep_dims=True))
    return _scaled(call, _by_root_mean_square(call, centred, axes, epsilon), axes)


@translates("RMSNormalization", weights=lambda _: ["scale"])
def rms_norm(call: Call, x: Tensor) -> Value:
    y = call.floats(x.value)
    axes, epsilon = call.axes(y, call.settings["axis"]), float(call.settings["epsilon"])
    return call.op("Mul", _by_root_mean_square(call, y, axes, epsilon), call.weights["scale"])


@translates("GroupNormalization", weights=_affine, keeps_mask=True)
def group_norm(call: Call, x: Tensor) -> Value:
    y, epsilon = call.floats(x.value), float(call.settings["epsilon"])
    (axis,), rank = call.axes(y, call.settings["axis"]), call.rank(y)
    if axis not in (1, rank - 1) or (x.mask and not call.version.since(3)):
        raise Unsupported("it has a mask, or its channels are neither first nor last")
    weights = {
        k: call.weights[x] for k, x in (("weight", "gamma"), ("bias", "beta")) if x in call.weights
    }
    size = sizes_of(*list(weights.values())[:1])[0] if weights else call.shape(y)[axis]
    groups = size if call.settings["groups"] == -1 else call.settings["groups"]
    is_whole = len(weights) == 2
    options = {} if is_whole else {"affine": False}
    constructor = written("torch.nn.GroupNorm", groups, size, eps=epsilon, **options)
    module = call.module(constructor, weights if is_whole else {})

    def run(x: Value) -> Value:
        # With its channels last in memory, the CPU's kernel loses three digits of a large image.
        return call.expression(code("{}({}.contiguous())", module, x), x)

    y = run(y) if axis == 1 else channels_last(run(channels_first(y, rank)), rank)
    return y if is_whole else _scaled(call, y, [axis])


@translates("UnitNormalization", keeps_mask=True)
def unit_norm(call: Call, x: Tensor) -> Value:
    y = call.floats(x.value)
    least = 1e-24 if call.version.since(3) else 1e-12
    return unit_length(call, y, call.axes(y, call.settings["axis"]), least)


def unit_length(call: Call, x: Value, axes: Sequence[int], least: float = 1e-12) -> Value:
    """`x` over its norm. `least` is the smallest sum of squares that it divides by."""
    squares = call.op("Sum", call.op("Square", x), axes, keep_dims=True)
    return call.op("Mul", x, call.op("Rsqrt", call.op("Maximum", squares, least)))


def _by_root_mean_square(call: Call, x: Value, axes: Sequence[int], epsilon: float) -> Value:
    squares = call.op("Mean", call.op("Square", x), axes, keep_dims=True)
    return call.op("Mul", x, call.op("Rsqrt", call.op("Add", squares, epsilon)))


def _scaled(call: Call, x: Value, axes: Sequence[int]) -> Value:
    for kind, name in (("Mul", "gamma"), ("Add", "beta")):
        if weight := call.weights.get(name):
            x = call.op(kind, x, call.along(weight, x, axes))
    return x
