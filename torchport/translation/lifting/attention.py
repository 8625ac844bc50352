"""Scaled dot-product attention, with an additive mask and dropout."""

import re
from typing import Any, NamedTuple

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, uniform
from torchport.translation.lifting.context import Context, expression
from torchport.translation.lowering.operands import number
from torchport.translation.normalize.builder import build
from torchport.translation.patterns import AnyOf, Found, P, match

_PRODUCT = P("BatchMatMul|Einsum", "left", "right", name="product")
_SCORES = AnyOf(
    P("Mul", _PRODUCT, P("Const", name="times")),
    P("RealDiv", _PRODUCT, P("Const", name="over")),
    _PRODUCT,
    name="scores",
)
_WEIGHTS = P("Softmax", AnyOf(P("Add", _SCORES, "mask", name="masked"), _SCORES), name="weights")
_SCALED = P("Mul", "query", P("Const", name="times"))
_KEPT = AnyOf(P("Dropout", _WEIGHTS, "rate", name="kept"), _WEIGHTS)
_ATTENTION = P("BatchMatMul|Einsum", _KEPT, "value")


class _Operands(NamedTuple):
    """The three inputs as `[..., steps, features]`, and the order of the result's axes."""

    query: Value
    key: Value
    value: Value
    order: list[int]


def lift_attention(op: Op, context: Context) -> dict[Value, Value] | None:
    if not (found := match(_ATTENTION, op.outputs[0])) or found["product"].kind != op.kind:
        return None
    inner = [found[k] for k in ("product", "scores", "masked", "weights", "kept") if k in found]
    operands = (_of_einsums if op.kind == "Einsum" else _of_products)(op, found)
    factor = found.get("times") or found.get("over")
    if not all(map(context.is_private, inner)) or (factor and factor.rank != 0):
        return None
    if operands is None or not operands.query.is_float:
        return None
    query, key, value, order = operands
    options: dict[str, Any] = {"attn_mask": found["mask"]} if "mask" in found else {}
    if "kept" in found:
        rate, is_always = number(found["rate"]), found["kept"].op.attrs["always"]
        options["dropout_p"] = rate if is_always else code("{} if self.training else 0.0", rate)
    scale = uniform(factor) if factor else 1.0
    if not scale:
        return None
    options["scale"] = code("1 / {}", scale) if "over" in found else scale
    run = call("F.scaled_dot_product_attention", query, key, value, **options)
    declared = op.outputs[0].shape or (None,) * len(order)
    shape = tuple(declared[order.index(axis)] for axis in range(len(order)))
    (result,) = expression(run, [(query.dtype, shape)], op.name)
    return {op.outputs[0]: build("Transpose", result, order, name=op.name)}


def _of_products(op: Op, found: Found) -> _Operands | None:
    query, key, value = found["left"], found["right"], found["value"]
    attrs, rank = found["product"].op.attrs, query.rank
    if op.attrs["adj_x"] or op.attrs["adj_y"] or attrs["adj_x"]:
        return None
    if not rank or {key.rank, value.rank, found["weights"].rank} != {rank}:
        return None
    if not attrs["adj_y"]:
        key = build("Transpose", key, [*range(rank - 2), rank - 1, rank - 2], name=key.op.name)
    return _Operands(query, key, value, list(range(rank)))


def _of_einsums(op: Op, found: Found) -> _Operands | None:
    """Keras's layer keeps the heads after the steps, and may put the key first.

    It scales the query, and that factor is added to `found`.
    """
    equations = (re.split(",|->", x.attrs["equation"]) for x in (found["product"].op, op))
    (left, right, scores), (weights, values, made) = equations
    pairs = [(found["left"], left), (found["right"], right)]
    if len(scores) < 2 or len(weights) != len(scores) or not (scores + weights).isalpha():
        return None
    (query, queries), (key, keys) = pairs if scores[-2] in left else pairs[::-1]
    if "times" not in found and "over" not in found and (scaled := match(_SCALED, query)):
        query, found["times"] = scaled["query"], scaled["times"]
    depth, width = ("".join({*a} - {*b}) for a, b in ((queries, scores), (values, weights)))
    moves = [
        (queries, scores[:-1] + depth),
        (keys, scores[:-2] + scores[-1] + depth),
        (values, weights[:-2] + weights[-1] + width),
        (weights[:-1] + width, made),
    ]
    if any(sorted(a) != sorted(b) or len({*a}) != len(scores) for a, b in moves):
        return None
    *orders, last = ([old.index(letter) for letter in new] for old, new in moves)
    given = zip((query, key, found["value"]), orders, strict=True)
    query, key, value = (build("Transpose", x, order, name=x.op.name) for x, order in given)
    return _Operands(query, key, value, last)
