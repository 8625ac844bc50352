"""Preprocessing of numbers and images inside a model."""

from typing import Any

import numpy as np

from torchport.translation.code import call as written
from torchport.translation.ir import Value, constant
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.layers.reshaping import sliced
from torchport.translation.keras.table import translates
from torchport.translation.keras.version import Version
from torchport.translation.lowering.table import Unsupported

_EPSILON = 1e-7
_AUGMENTATIONS = (
    "Brightness Contrast Flip Height Hue Rotation Saturation Shear Translation Width Zoom"
)


def _is_keras_3(version: Version) -> bool:
    return version.since(3)


@translates("Rescaling", keeps_mask=_is_keras_3)
def rescaling(call: Call, x: Tensor) -> Value:
    scale, offset = (np.asarray(call.settings[key], np.float32) for key in ("scale", "offset"))
    return call.op("Add", call.op("Mul", call.floats(x.value), scale), offset)


@translates(
    "Normalization",
    weights=lambda s: ["mean", "variance", "count"] if s.get("mean") is None else [],
    keeps_mask=_is_keras_3,
)
def normalization(call: Call, x: Tensor) -> Value:
    y = call.floats(x.value)
    axes = call.axes(y, call.settings.get("axis", []))
    mean, variance = (
        call.weights.get(key)
        or constant(np.asarray(call.settings[key], np.float32), name=f"{call.scope}/{key}")
        for key in ("mean", "variance")
    )
    mean, variance = (call.along(part, y, axes) if axes else part for part in (mean, variance))
    deviation = call.op("Maximum", call.op("Sqrt", variance), _EPSILON)
    if call.settings.get("invert"):
        return call.op("Add", call.op("Mul", y, deviation), mean)
    return call.op("RealDiv", call.op("Sub", y, mean), deviation)


@translates("Resizing")
def resizing(call: Call, x: Tensor) -> Value:
    call.settings.ignore("fill_mode", "fill_value")  # of pad_to_aspect_ratio
    size, mode = (call.settings["height"], call.settings["width"]), call.settings["interpolation"]
    if mode not in ("nearest", "bilinear"):
        raise Unsupported(f"its interpolation is {mode!r:.40}")
    options = {"mode": mode} if mode == "nearest" else {}

    def run(x: Value) -> Value:
        made = written("nn.resize", x, size, **options, half_pixel_centers=True)
        return call.expression(made, x, (*call.shape(x)[:2], *size))

    return call.on_channels(call.floats(x.value), 4, run)


@translates("CenterCrop")
def center_crop(call: Call, x: Tensor) -> Value:
    y, first = call.floats(x.value), 1 + call.is_channels_first
    index: list[Any] = [slice(None)] * 4
    shape = list(call.shape(y, 4))
    for axis, size in enumerate((call.settings["height"], call.settings["width"]), first):
        if (shape[axis] or 0) < size:
            raise Unsupported("its input may be smaller than the crop, which Keras then enlarges")
        start = call.op("FloorDiv", call.op("Sub", call.size(y, axis), size), 2)
        index[axis], shape[axis] = slice(start, call.op("Add", start, size)), size
    result = sliced(call, y, index)
    result.shape = tuple(shape)
    return result


@translates(*(f"Random{kind}" for kind in _AUGMENTATIONS.split()))
def augmentation(call: Call, x: Tensor) -> Value:
    if call.training:
        raise Unsupported("it is called with training=True")
    call.settings.ignore(*call.settings.values)
    call.warn(
        f"The layer {call.layer.name!r:.80} ({call.layer.kind}) changed images at random in "
        "training. The port leaves them as they are, so augment in your loader."
    )
    return call.floats(x.value)
