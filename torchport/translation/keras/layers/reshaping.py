"""Layers that change a tensor's shape: flattening, padding, cropping and upsampling."""

import math
from collections.abc import Sequence
from typing import Any

from torchport.translation.code import call as written
from torchport.translation.code import code
from torchport.translation.ir import Value, constant
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.layers.convolutions import axis_setting
from torchport.translation.keras.table import translates
from torchport.translation.lifting.layout import channels_last
from torchport.translation.lowering.operands import number
from torchport.translation.lowering.table import Unsupported
from torchport.translation.normalize.sizes import pack

_AXES = (1, 2, 3)


@translates("Flatten")
def flatten(call: Call, x: Tensor) -> Value:
    y = x.value
    if call.is_channels_first and call.rank(y) > 2:
        y = call.op("Transpose", y, [0, *range(2, call.rank(y)), 1])
    return y if y.rank == 2 else _reshaped(call, y, [-1])


@translates("Reshape")
def reshape(call: Call, x: Tensor) -> Value:
    *ones, width = sizes = call.settings["target_shape"]
    if ones[1:] and set(ones) == {1} and x.value.shape and x.value.shape[1:] == (width,):
        # A map of one pixel, as in a squeeze-and-excitation block, is the same in either layout.
        pixel = code("{}[{}]", x.value, (..., *[None] * len(ones)))
        return channels_last(
            call.expression(pixel, x.value, (*x.value.shape, *ones)), len(sizes) + 1
        )
    return _reshaped(call, x.value, sizes)


def _reshaped(call: Call, x: Value, sizes: Sequence[int]) -> Value:
    batch, *old = x.shape or (None, None)
    count: Any = None if None in old else math.prod(old)
    shape = [size if size != -1 else count and count // -math.prod(sizes) for size in sizes]
    wanted = pack([call.size(x, 0), *(constant(int(size)) for size in sizes)], call.scope)
    return call.op("Reshape", x, wanted, shape=(batch, *shape))


@translates("Permute")
def permute(call: Call, x: Tensor) -> Value:
    order = [0, *call.settings["dims"]]
    call.rank(x.value, len(order))
    return call.op("Transpose", x.value, order)


@translates("RepeatVector")
def repeat_vector(call: Call, x: Tensor) -> Value:
    (batch, width), count = call.shape(x.value, 2), int(call.settings["n"])
    repeated = code("{}[:, None].expand(-1, {}, -1)", x.value, count)
    return call.expression(repeated, x.value, (batch, count, width))


@translates(*(f"ZeroPadding{axes}D" for axes in _AXES))
def zero_padding(call: Call, x: Tensor) -> Value:
    return call.op("Pad", x.value, _margins(call, x.value, "padding"))


@translates(*(f"Cropping{axes}D" for axes in _AXES))
def cropping(call: Call, x: Tensor) -> Value:
    margins = _margins(call, x.value, "cropping")
    return sliced(call, x.value, [slice(start or None, -end or None) for start, end in margins])


def _margins(call: Call, x: Value, key: str) -> list[list[int]]:
    axes, given = int(call.layer.kind[-2]), call.settings[key]
    call.rank(x, axes + 2)
    pairs = [[int(side) for side in pair] for pair in ([given] if axes == 1 else given)]
    return [[0, 0], [0, 0], *pairs] if call.is_channels_first else [[0, 0], *pairs, [0, 0]]


def sliced(call: Call, x: Value, index: Sequence[Any]) -> Value:
    """`x[*index]`, of integers, slices, None and an ellipsis. A bound may be a value."""

    def mask(holds: Any) -> int:
        return sum(bool(holds(item)) << place for place, item in enumerate(index))

    def vector(part: str, default: int) -> Value:
        found = [
            getattr(x, part) if isinstance(x, slice) else x if part == "start" else None
            for x in index
        ]
        numbers = [default if item is None or item is ... else item for item in found]
        return pack([x if isinstance(x, Value) else constant(int(x)) for x in numbers], call.scope)

    return call.op(
        "StridedSlice",
        x,
        *(vector(*pair) for pair in (("start", 0), ("stop", 0), ("step", 1))),
        begin_mask=mask(lambda item: isinstance(item, slice) and item.start is None),
        end_mask=mask(lambda item: isinstance(item, slice) and item.stop is None),
        ellipsis_mask=mask(lambda item: item is ...),
        new_axis_mask=mask(lambda item: item is None),
        shrink_axis_mask=mask(lambda item: isinstance(item, int | Value)),
    )


@translates(*(f"UpSampling{axes}D" for axes in _AXES))
def upsampling(call: Call, x: Tensor) -> Value:
    axes = int(call.layer.kind[-2])
    factors, mode = axis_setting(call, "size", axes), call.settings.get("interpolation", "nearest")
    if mode not in ("nearest", "bilinear"):
        raise Unsupported(f"its interpolation is {mode!r:.40}")

    def run(x: Value) -> Value:
        batch, channels, *sizes = call.shape(x)
        shape = (batch, channels, *(a and a * b for a, b in zip(sizes, factors, strict=True)))
        scale = factors[0] if len(set(factors)) == 1 else factors
        if mode == "nearest":
            return call.expression(written("F.interpolate", x, scale_factor=scale), x, shape)
        if not call.version.is_standalone:
            made = written("F.interpolate", x, scale_factor=scale, mode="bilinear")
            return call.expression(made, x, shape)
        wanted = tuple(number(call.op("Mul", call.size(x, a), b)) for a, b in enumerate(factors, 2))
        return call.expression(written("nn.resize", x, wanted), x, shape)

    return call.on_channels(call.floats(x.value), axes + 2, run)
