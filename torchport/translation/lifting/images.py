"""Pooling, resizing and flattening, in torch's layout."""

import math
from typing import Any

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, uniform
from torchport.translation.lifting.context import Context, expression, scope_beside
from torchport.translation.lifting.convolutions import per_axis
from torchport.translation.lifting.layout import moved_last, on_channels
from torchport.translation.lowering.operands import sizes
from torchport.translation.normalize.sizes import elements, is_size_of

_POOLS = {"MaxPool": "Max", "MaxPool3D": "Max", "AvgPool": "Avg", "AvgPool3D": "Avg"}
_MODES = {"ResizeBilinear": {}, "ResizeNearestNeighbor": {"mode": "nearest"}}


def lift_pool(op: Op, context: Context) -> dict[Value, Value] | None:
    if op.kind not in _POOLS or op.inputs[0].dtype != "float32":
        return None
    is_first, padding = op.attrs["data_format"].startswith("NC"), op.attrs["padding"].lower()
    space = slice(2, None) if is_first else slice(1, -1)
    window, stride = op.attrs["ksize"][space], op.attrs["strides"][space]
    whole = math.prod((*op.attrs["ksize"], *op.attrs["strides"]))
    if padding == "explicit" or whole != math.prod((*window, *stride)):
        return None
    options: dict[str, Any] = {} if stride == window else {"stride": per_axis(stride)}
    options |= {"padding": "same"} if padding == "same" else {}
    title = f"nn.{_POOLS[op.kind]}Pool{len(window)}d"
    layer = context.layer(call(title, per_axis(window), **options), {}, scope_beside(op, "pool"))
    (result,), rank = op.outputs, len(window) + 2
    new = on_channels(
        lambda x: code("{}({})", layer, x), *op.inputs, result, rank, is_first=is_first
    )
    return {result: new}


def lift_resize(op: Op, context: Context) -> dict[Value, Value] | None:
    if op.kind not in _MODES or op.inputs[0].dtype != "float32":
        return None
    (x, size), (result,) = op.inputs, op.outputs
    grid = {key: True for key in ("align_corners", "half_pixel_centers") if op.attrs.get(key)}
    wanted = tuple(found) if isinstance(found := sizes(size), list) else found
    options = _MODES[op.kind] | grid
    return {result: on_channels(lambda x: call("nn.resize", x, wanted, **options), x, result, 4)}


def lift_flatten(op: Op, context: Context) -> dict[Value, Value] | None:
    """A feature map as a matrix, in TensorFlow's order. It runs once the layout is settled."""
    if op.kind != "Reshape" or (x := moved_last(op.inputs[0])) is None:
        return None
    wanted, shape = elements(op.inputs[1]), op.inputs[0].shape or ()
    if not wanted or len(wanted) != 2:
        return None
    rest: Any = shape[1:]
    fills = None not in rest and uniform(wanted[1]) == math.prod(rest)
    keeps_batch = is_size_of(wanted[0], x, 0, trust_hints=True)
    has_rows = keeps_batch or uniform(wanted[0]) == -1
    if not (fills and has_rows) and not (keeps_batch and uniform(wanted[1]) == -1):
        return None
    layer = context.layer(code("nn.Flatten()"), {}, scope_beside(op, "flatten"))
    return {op.outputs[0]: expression(code("{}({})", layer, x), op.outputs, op.name)[0]}
