"""Scaled dot-product attention, with an additive mask and dropout."""

from typing import Any

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, uniform
from torchport.translation.lifting.context import Context, expression
from torchport.translation.lowering.operands import number
from torchport.translation.normalize.builder import build
from torchport.translation.patterns import AnyOf, P, match

_PRODUCT = P("BatchMatMul", "query", "key", name="product")
_SCORES = AnyOf(
    P("Mul", _PRODUCT, P("Const", name="times")),
    P("RealDiv", _PRODUCT, P("Const", name="over")),
    _PRODUCT,
    name="scores",
)
_WEIGHTS = P("Softmax", AnyOf(P("Add", _SCORES, "mask", name="masked"), _SCORES), name="weights")
_ATTENTION = P("BatchMatMul", AnyOf(P("Dropout", _WEIGHTS, "rate", name="kept"), _WEIGHTS), "value")


def lift_attention(op: Op, context: Context) -> dict[Value, Value] | None:
    if not (found := match(_ATTENTION, op.outputs[0])) or op.attrs["adj_x"] or op.attrs["adj_y"]:
        return None
    inner = [found[k] for k in ("product", "scores", "masked", "weights", "kept") if k in found]
    query, key, value, attrs = (
        found["query"],
        found["key"],
        found["value"],
        found["product"].op.attrs,
    )
    factor, rank = found.get("times") or found.get("over"), query.rank
    if attrs["adj_x"] or not all(map(context.is_private, inner)) or (factor and factor.rank != 0):
        return None
    if not rank or {key.rank, value.rank, found["weights"].rank} != {rank} or not query.is_float:
        return None
    if not attrs["adj_y"]:
        key = build("Transpose", key, [*range(rank - 2), rank - 1, rank - 2], name=key.op.name)
    options: dict[str, Any] = {"attn_mask": found["mask"]} if "mask" in found else {}
    if "kept" in found:
        rate, is_always = number(found["rate"]), found["kept"].op.attrs["always"]
        options["dropout_p"] = rate if is_always else code("{} if self.training else 0.0", rate)
    scale = uniform(factor) if factor else 1.0
    if not scale:
        return None
    options["scale"] = code("1 / {}", scale) if "over" in found else scale
    run = call("F.scaled_dot_product_attention", query, key, value, **options)
    return {op.outputs[0]: expression(run, op.outputs, op.name)[0]}
