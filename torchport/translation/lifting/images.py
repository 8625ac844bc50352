"""Pooling, resizing and flattening, in torch's layout."""

import math
from typing import Any

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, uniform
from torchport.translation.lifting.context import Context, expression
from torchport.translation.lifting.convolutions import per_axis
from torchport.translation.lifting.layout import moved_last, on_channels
from torchport.translation.lowering.operands import sizes
from torchport.translation.normalize.sizes import elements, is_size_of

_POOLS = {"MaxPool": "Max", "MaxPool3D": "Max", "AvgPool": "Avg", "AvgPool3D": "Avg"}
_MODES: dict[str, dict[str, Any]] = {
    "ResizeBilinear": {"memory_format": code("torch.channels_last")},
    "ResizeNearestNeighbor": {"mode": "nearest"},
}


def lift_pool(op: Op, context: Context) -> dict[Value, Value] | None:
    result, added = op.outputs[0], None
    if op.kind == "Squeeze" and (added := _added_axis(op, context)) is not None:
        op = op.inputs[0].op
    if op.kind not in _POOLS or op.inputs[0].dtype != "float32":
        return None
    is_first, padding = op.attrs["data_format"].startswith("NC"), op.attrs["padding"].lower()
    space = slice(2, None) if is_first else slice(1, -1)
    window, stride = op.attrs["ksize"][space], op.attrs["strides"][space]
    whole = math.prod((*op.attrs["ksize"], *op.attrs["strides"]))
    if padding == "explicit" or whole != math.prod((*window, *stride)):
        return None
    x = op.inputs[0]
    if added is not None:  # TensorFlow spells one axis as two
        index = added - (2 if is_first else 1)
        if index not in (0, 1) or len(window) != 2 or (window[index], stride[index]) != (1, 1):
            return None
        x, window, stride = x.op.inputs[0], (window[1 - index],), (stride[1 - index],)
    options: dict[str, Any] = {} if stride == window else {"stride": per_axis(stride)}
    options |= {"padding": "same"} if padding == "same" else {}
    title = f"nn.{_POOLS[op.kind]}Pool{len(window)}d"
    layer = context.layer(call(title, per_axis(window), **options), {}, "pool")
    rank = len(window) + 2
    return {
        result: on_channels(lambda x: code("{}({})", layer, x), x, result, rank, is_first=is_first)
    }


def _added_axis(squeeze: Op, context: Context) -> int | None:
    """The axis that is dropped, if it was added just before the op that this follows."""
    pooled, axes = squeeze.inputs[0], squeeze.attrs["squeeze_dims"]
    if pooled.kind not in _POOLS or len(axes) != 1 or not context.is_private(pooled):
        return None
    x = pooled.op.inputs[0]
    added = uniform(x.op.inputs[1]) if x.kind == "ExpandDims" else None
    return added % 4 if added is not None and (added - axes[0]) % 4 == 0 else None


def lift_resize(op: Op, context: Context) -> dict[Value, Value] | None:
    if op.kind not in _MODES or op.inputs[0].dtype != "float32":
        return None
    (x, size), (result,) = op.inputs, op.outputs
    grid = {key: True for key in ("align_corners", "half_pixel_centers") if op.attrs.get(key)}
    wanted = tuple(found) if isinstance(found := sizes(size), list) else found
    options = grid | _MODES[op.kind]
    return {result: on_channels(lambda x: call("nn.resize", x, wanted, **options), x, result, 4)}


def lift_flatten(op: Op, context: Context) -> dict[Value, Value] | None:
    """A feature map as a matrix, in TensorFlow's order. It runs once the layout is settled."""
    wanted = elements(op.inputs[1]) if op.kind == "Reshape" else None
    if not wanted or len(wanted) != 2:
        return None
    given, rest = op.inputs[0], _factors(wanted[1])
    is_product = (
        (given.rank or 0) > 2
        and len(rest) + 1 == given.rank
        and all(
            any(is_size_of(size, given, axis) for size in rest) for axis in range(1, len(rest) + 1)
        )
    )
    if (x := moved_last(given)) is None:
        is_flat = is_product and (uniform(wanted[0]) == -1 or is_size_of(wanted[0], given, 0))
        flat = code("{}.flatten(1)", given)
        return {op.outputs[0]: expression(flat, op.outputs, op.name)[0]} if is_flat else None
    declared: Any = (given.shape or ())[1:]
    fills = is_product or (None not in declared and uniform(wanted[1]) == math.prod(declared))
    keeps_batch = is_size_of(wanted[0], x, 0, trust_hints=True)
    has_rows = keeps_batch or uniform(wanted[0]) == -1
    if not (fills and has_rows) and not (keeps_batch and uniform(wanted[1]) == -1):
        return None
    layer = context.layer(code("nn.Flatten()"), {}, "flatten")
    return {op.outputs[0]: expression(code("{}({})", layer, x), op.outputs, op.name)[0]}


def _factors(size: Value) -> list[Value]:
    factors = [size]
    while factors[0].kind == "Mul" and len(factors) < 4:
        factors[:1] = factors[0].op.inputs
    return factors


def lift_padding(op: Op, context: Context) -> dict[Value, Value] | None:
    """Zeros around a convolution's input. As a layer's setting, they may differ among blocks."""
    if op.kind != "Pad" or (margins := op.inputs[1].const) is None or not 3 <= len(margins) <= 5:
        return None
    layers = (x for user in context.users(op.outputs[0]) for x in user.attrs.get("layers", ()))
    if margins[:2].any() or not any(x.constructor.template.startswith("nn.Conv") for x in layers):
        return None
    amounts = tuple(margins[:1:-1].reshape(-1).tolist())
    made = call(f"torch.nn.ZeroPad{len(margins) - 2}d", amounts)
    layer = context.layer(made, {}, "pad")
    return {op.outputs[0]: expression(code("{}({})", layer, op.inputs[0]), op.outputs, op.name)[0]}
