"""Convolutions: plain, depthwise and transposed, on one to three axes, with any dilation.

TensorFlow spells one axis as two, between `ExpandDims` and `Squeeze`, and a dilation as a plain
convolution between `SpaceToBatchND` and `BatchToSpaceND`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, constant, same, uniform
from torchport.translation.layers import Source
from torchport.translation.lifting.context import Context, source_of, vector_source
from torchport.translation.lifting.layout import on_channels
from torchport.translation.lowering.arguments import without_defaults
from torchport.translation.lowering.operands import number
from torchport.translation.normalize.sizes import elements, is_size_of
from torchport.translation.patterns import P, match
from torchport_compat.mapping.transforms import permute, reshape, shape_after

_FORWARD = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")
_TRANSPOSED = ("Conv2DBackpropInput", "Conv3DBackpropInputV2")


@dataclass(frozen=True)
class _Convolution:
    """A convolution of `x`. Its settings have one entry for each axis of space."""

    op: Op
    x: Value
    kernel: Source
    is_first: bool
    window: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | tuple[int, ...]
    sizes: tuple[Value, ...] = ()  # of a transposed one's result

    @property
    def rank(self) -> int:
        return len(self.window) + 2


def lift_convolution(op: Op, context: Context) -> dict[Value, Value] | None:
    result, bias = op.outputs[0], None
    if op.kind in ("Add", "BiasAdd"):
        for product, term in (op.inputs, op.inputs[::-1]):
            if source_of(term) and (found := _parse(product, context, result)):
                axis = 1 if found.is_first else found.rank - 1
                if op.kind == "BiasAdd":  # only the one with its channels first is left
                    bias = vector_source(term, 1, 0) if found.is_first else None
                else:
                    bias = vector_source(term, found.rank, axis)
                break
        if bias is None:
            return None
    else:
        found = _parse(result, context, result)
    return _replace(found, bias, result, context) if found else None


def _parse(value: Value, context: Context, result: Value) -> _Convolution | None:
    if value is not result and not context.is_private(value):
        return None
    if value.kind in (*_FORWARD, *_TRANSPOSED):
        return _plain(value.op)
    if value.kind not in ("Squeeze", "BatchToSpaceND"):
        return None
    inner = value.op.inputs[0]
    is_nested = inner.kind == value.kind or inner.kind == "BatchToSpaceND"
    if is_nested or not (found := _parse(inner, context, result)):
        return None
    return _squeezed(found, value.op) if value.kind == "Squeeze" else _dilated(found, value.op)


def _plain(op: Op) -> _Convolution | None:
    is_transposed, attrs = op.kind in _TRANSPOSED, op.attrs
    x, kernel = op.inputs[2 if is_transposed else 0], source_of(op.inputs[1])
    rank = len(attrs["strides"])
    if kernel is None or op.inputs[1].rank != rank or attrs["padding"] == "EXPLICIT":
        return None
    is_first = attrs["data_format"].startswith("NC")
    space = slice(2, None) if is_first else slice(1, -1)
    sizes = elements(op.inputs[0]) if is_transposed else []
    if sizes is None:
        return None
    window: Any = (op.inputs[1].shape or ())[:-2]
    dilation = (attrs.get("dilations") or (1,) * rank)[space]
    padding = attrs["padding"].lower()
    stride = attrs["strides"][space]
    return _Convolution(
        op, x, kernel, is_first, window, stride, dilation, padding, (*sizes[space],)
    )


def _squeezed(found: _Convolution, squeeze: Op) -> _Convolution | None:
    """The convolution without the axis that was added for it."""
    axes, x = squeeze.attrs["squeeze_dims"], found.x
    if len(axes) != 1 or x.kind != "ExpandDims" or (added := uniform(x.op.inputs[1])) is None:
        return None
    index = added % found.rank - (2 if found.is_first else 1)
    if (added - axes[0]) % found.rank or not 0 <= index < len(found.window) > 1:
        return None
    if (found.window[index], found.stride[index]) != (1, 1):
        return None
    keys = ("window", "stride", "dilation", "sizes")
    rest = {k: (v := getattr(found, k))[:index] + v[index + 1 :] for k in keys}
    return replace(found, x=x.op.inputs[0], **rest)


def _dilated(found: _Convolution, back: Op) -> _Convolution | None:
    if found.x.kind != "SpaceToBatchND" or found.padding != "valid" or found.is_first:
        return None
    x, block, margins = found.x.op.inputs
    if {*found.stride, *found.dilation} != {1} or found.sizes or not same(block, back.inputs[1]):
        return None
    padded, cropped = _pairs(margins), _pairs(back.inputs[2])
    if block.const is None or not len(padded) == len(cropped) == len(found.window):
        return None
    rates = tuple(block.const.tolist())
    kept = [_difference(a, b) for a, b in zip(chain(*padded), chain(*cropped), strict=True)]
    totals = [(size - 1) * rate for size, rate in zip(found.window, rates, strict=True)]
    is_same = kept == [side for total in totals for side in (total // 2, total - total // 2)]
    if any(uniform(start) != 0 for start, _ in cropped) or not (is_same or set(kept) == {0}):
        return None
    return replace(found, x=x, dilation=rates, padding="same" if is_same else "valid")


def _pairs(margins: Value) -> list[list[Value]]:
    rows: Sequence[Any] = margins.op.inputs if margins.kind == "Pack" else ()
    if margins.const is not None and margins.rank == 2:
        rows = [constant(row) for row in margins.const[:4]]
    pairs: Any = [elements(row) for row in rows]
    return pairs if all(pair and len(pair) == 2 for pair in pairs) else []


def _difference(padded: Value, cropped: Value) -> int | None:
    """`padded - cropped`, if that is the same at any size."""
    if padded.const is not None and cropped.const is not None:
        return int(padded.const - cropped.const)
    if same(padded, cropped):
        return 0
    found = match(P("Add", P("Const", name="base"), "extra"), padded, {"extra": cropped})
    return uniform(found["base"]) if found else None


def _with_own_padding(found: _Convolution, context: Context) -> _Convolution:
    """Take in a `Pad` that adds as many zeros on both sides."""
    x = found.x
    if found.padding != "valid" or found.sizes or x.kind != "Pad" or not context.is_private(x):
        return found
    if (margins := x.op.inputs[1].const) is None or len(margins) != found.rank:
        return found
    space = margins[2:] if found.is_first else margins[1:-1]
    if margins.sum() != space.sum() or (space[:, 0] != space[:, 1]).any():
        return found
    return replace(
        found, x=x.op.inputs[0], padding=tuple(space[:, 0].tolist()) if space.any() else "valid"
    )


def _replace(found: _Convolution, bias: Source | None, result: Value, context: Context) -> Any:
    found, kind = _with_own_padding(found, context), found.op.kind
    *_, given, made = shape = shape_after(found.kernel.value.shape, found.kernel.steps)  # type: ignore[arg-type]
    channels = found.x.shape[1 if found.is_first else -1] if found.x.shape else None
    groups = channels // given if channels and kind in _FORWARD else 1
    if (
        channels
        and kind in _FORWARD
        and (channels % given or (made % groups and "Depth" not in kind))
    ):
        return None
    if kind == "DepthwiseConv2dNative":
        groups, given, made = given, 1, given * made
    steps = found.kernel.steps + reshape(shape, (*found.window, given, made))
    if all("reshape" in step for step in steps):
        steps = reshape(found.kernel.value.shape, (*found.window, given, made))  # type: ignore[arg-type]
    axes = len(found.window)
    weights = {
        "weight": Source(found.kernel.value, steps + permute([axes + 1, axes, *range(axes)]))
    }
    counts = (made, given) if kind in _TRANSPOSED else (given * groups, made)
    if bias is not None:
        if shape_after(bias.value.shape, bias.steps) != (counts[1],):  # type: ignore[arg-type]
            return None
        weights["bias"] = bias
    is_pointwise = set(found.window) == {1} and found.padding == "same" and kind in _FORWARD
    settings = {
        "stride": (per_axis(found.stride), 1),
        "padding": ("valid" if is_pointwise else _padding(found), "valid" * (kind in _FORWARD)),
        "dilation": (per_axis(found.dilation), 1),
        "groups": (groups, 1),
        "bias": (bias is not None, True),
    }
    options = without_defaults(settings)
    title = f"nn.Conv{'Transpose' * (kind in _TRANSPOSED)}{axes}d"
    layer = context.layer(call(title, *counts, per_axis(found.window), **options), weights)
    if layer is None:
        return None

    def run(x: Value) -> Any:
        if all(_is_default_size(found, axis) for axis in range(len(found.sizes))):
            return code("{}({})", layer, x)
        return code("{}({}, output_size={})", layer, x, tuple(map(number, found.sizes)))

    return {result: on_channels(run, found.x, result, found.rank, is_first=found.is_first)}


def per_axis(numbers: Sequence[int]) -> int | tuple[int, ...]:
    """One number, if all axes have the same."""
    return numbers[0] if len(set(numbers)) == 1 else tuple(numbers)


def _padding(found: _Convolution) -> Any:
    return found.padding if isinstance(found.padding, str) else per_axis(found.padding)


def _is_default_size(found: _Convolution, index: int) -> bool:
    """Whether a transposed convolution is asked for the size that its layer gives unasked."""
    size, stride, x = found.sizes[index], found.stride[index], found.x
    axis = index + (2 if found.is_first else 1)
    span = (found.window[index] - 1) * found.dilation[index] + 1
    extra = max(span - stride, 0) if found.padding == "valid" else 0
    if size.const is not None:
        declared = x.shape[axis] if x.shape else None
        return declared is not None and uniform(size) == declared * stride + extra
    pattern = P("Mul", "size", stride) if stride > 1 else "size"
    parts = match(P("Add", pattern, extra) if extra else pattern, size)
    return parts is not None and is_size_of(parts["size"], x, axis)
