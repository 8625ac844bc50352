"""Dense layers whose kernel has more than two axes, as those of Keras's attention do."""

import math
from typing import Any

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value
from torchport.translation.layers import Source
from torchport.translation.lifting.context import Context, expression
from torchport.translation.normalize.builder import like
from torchport.translation.patterns import AnyOf, Found, P, Weight, match
from torchport_compat.mapping.transforms import TRANSPOSE, reshape

_MATRIX = P("Reshape", Weight("kernel"), P("Const"), name="matrix")
_PRODUCT = P("MatMul|BatchMatMul", "x", _MATRIX, name="product")
_PROJECTED = AnyOf(
    P("Einsum", "x", Weight("kernel"), name="product"),
    P("Reshape", _PRODUCT, "shape"),
    _PRODUCT,
    name="projected",
)
_DENSE = AnyOf(P("Add", _PROJECTED, Weight("bias")), _PROJECTED)


def lift_einsum_dense(op: Op, context: Context) -> dict[Value, Value] | None:
    result = op.outputs[0]
    if not (found := match(_DENSE, result)) or not (axes := _axes(found)):
        return None
    inner = (found["product"], found["projected"])
    if not all(value is result or context.is_private(value) for value in inner):
        return None
    (given, made), kernel = map(math.prod, axes), found["kernel"]
    weights = {"weight": Source(kernel, (*reshape(_shape(kernel), (given, made)), TRANSPOSE))}
    if bias := found.get("bias"):
        sizes = _shape(bias)
        if math.prod(sizes) != made or _shape(found["projected"])[-len(sizes) :] != sizes:
            return None
        weights["bias"] = Source(bias, reshape(sizes, (made,)))
    options = {} if bias else {"bias": False}
    if (layer := context.layer(call("nn.Dense", given, made, **options), weights)) is None:
        return None
    x = code("{}.flatten({})", found["x"], -len(axes[0])) if len(axes[0]) > 1 else found["x"]
    run = code("{}({})", layer, x)
    run = code("{}.unflatten(-1, {})", run, axes[1]) if len(axes[1]) > 1 else run
    (y,) = expression(run, [found["product"]], op.name)
    return {result: like(found["projected"].op, y, found["shape"]) if "shape" in found else y}


def _shape(value: Value) -> tuple[Any, ...]:
    return value.shape or ()


def _axes(found: Found) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The sizes of the axes that the product sums over, and of those that take their place."""
    attrs = found["product"].op.attrs
    if "matrix" in found:
        shape = _shape(found["matrix"])
        is_plain = not any(map(attrs.get, ("transpose_a", "transpose_b", "adj_x", "adj_y")))
        return (shape[:1], shape[1:]) if is_plain and len(shape) == 2 else None
    operands, _, made = attrs["equation"].partition("->")
    x, _, kernel = operands.partition(",")
    count, shape = len({*x} & {*kernel}), _shape(found["kernel"])
    letters = (x + kernel[count:]).replace("...", "")
    is_dense = 0 < count < len(kernel) == len(shape) and len({*letters}) == len(letters)
    if not is_dense or (x[-count:], made) != (kernel[:count], x[:-count] + kernel[count:]):
        return None
    return shape[:count], shape[count:]
