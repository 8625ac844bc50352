"""Dense layers: a product with a matrix, maybe with a bias, on any number of leading axes."""

from typing import cast

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, constant, uniform
from torchport.translation.layers import Source
from torchport.translation.lifting.context import Context, expression, vector_source
from torchport.translation.normalize.builder import like
from torchport.translation.normalize.sizes import elements, is_size_of, pack
from torchport.translation.patterns import AnyOf, Found, P, Weight, match
from torchport_compat.mapping.transforms import TRANSPOSE

_PRODUCT = P("MatMul|BatchMatMul", "x", Weight("kernel"), name="product")
_UNFLATTENED = P("Reshape", _PRODUCT, "shape", name="unflattened")
_DENSE = AnyOf(
    P("Reshape", P("Add", _PRODUCT, Weight("bias"), name="sum"), "shape", name="unflattened"),
    P("Add", AnyOf(_PRODUCT, _UNFLATTENED), Weight("bias"), name="sum"),
    _UNFLATTENED,
    _PRODUCT,
)


def lift_dense(op: Op, context: Context) -> dict[Value, Value] | None:
    result = op.outputs[0]
    if not (found := match(_DENSE, result)) or found["kernel"].rank != 2:
        return None
    attrs, kernel = found["product"].op.attrs, found["kernel"]
    inner = [found[key] for key in ("product", "sum", "unflattened") if key in found]
    if attrs.get("transpose_a") or attrs.get("adj_x"):
        return None
    if not all(value is result or context.is_private(value) for value in inner):
        return None
    is_transposed = attrs.get("transpose_b") or attrs.get("adj_y")
    given, made = cast(tuple[int, int], kernel.shape)[:: -1 if is_transposed else 1]
    x = _unflattened(found, given, made, context) if "shape" in found else found["x"]
    weights = {"weight": Source(kernel, () if is_transposed else (TRANSPOSE,))}
    if "bias" in found:
        bias = vector_source(found["bias"], 2, 1)
        if bias is None or (found["bias"].shape or (1,))[-1] != made:
            return None
        weights["bias"] = bias
    options = {} if "bias" in found else {"bias": False}
    if x is None or not (layer := context.layer(call("nn.Dense", given, made, **options), weights)):
        return None
    return {result: expression(code("{}({})", layer, x), [result], op.name)[0]}


def _unflattened(found: Found, given: int, made: int, context: Context) -> Value | None:
    """The input before it was made a matrix, if the result gets its leading axes back."""
    flat, sizes = found["x"], elements(found["shape"])
    if flat.kind != "Reshape" or not sizes:
        return None
    x = flat.op.inputs[0]
    if x.rank != len(sizes) or not x.shape or x.shape[-1] != given:
        if uniform(sizes[-1]) != made or len(sizes) < 3 or not context.is_private(flat):
            return None
        return like(flat.op, x, pack([*sizes[:-1], constant(given, sizes[-1].dtype)]))
    is_free = [size.const is not None and size.const == -1 for size in sizes]
    fits = [is_size_of(size, x, axis, trust_hints=True) for axis, size in enumerate(sizes[:-1])]
    fits.append(sizes[-1].const is not None and sizes[-1].const == made)
    return x if all(a or b for a, b in zip(fits, is_free, strict=True)) else None
