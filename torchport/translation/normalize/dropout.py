"""Rules that find dropout in each of TensorFlow's spellings, and tie it to the module's mode."""

import math

from torchport.translation.ir import Op, Value, constant, same, uniform
from torchport.translation.normalize.builder import build, like, simplifies
from torchport.translation.normalize.sizes import is_shape_of
from torchport.translation.patterns import AnyOf, P, match

_NOISE = P("RandomUniform", "shape")
_KEPT = P("GreaterEqual", _NOISE, "rate")
_MASK = AnyOf(P("Floor", P("Add", "keep", _NOISE)), P("Cast", _KEPT))
_DIVIDED = AnyOf(
    P("RealDiv", "x", "by"),
    P("Mul", "x", AnyOf(P("RealDiv", 1, "by"), P("Inv|Reciprocal", "by"))),
)


@simplifies("Mul")
def _masked(op: Op, a: Value, b: Value) -> Value | None:
    for scaled, mask in ((a, b), (b, a)):
        if found := match(_MASK, mask):
            return _dropout(op, scaled, found)
    return None


@simplifies("SelectV2")
def _selected(op: Op, kept: Value, scaled: Value, zero: Value) -> Value | None:
    found = match(_KEPT, kept)
    return _dropout(op, scaled, found) if found and uniform(zero) == 0 else None


@simplifies("If")
def _in_training(op: Op, condition: Value, then: Value, otherwise: Value) -> Value | None:
    if condition.kind == "Training" and then.kind == "Dropout" and then.op.inputs[0] is otherwise:
        return like(then.op, *then.op.inputs, always=False)
    return None


def _dropout(op: Op, scaled: Value, found: dict[str, Value]) -> Value | None:
    keep = found.get("keep") or _complement(found["rate"])
    if keep.rank not in (0, None):
        return None
    if uniform(keep) == 1:
        return scaled
    if (x := _unscaled(scaled, keep)) is None:
        return None
    shape = found["shape"]
    # Where a shape is known, `tf.shape` writes a constant under its own name.
    is_static = shape.const is not None and shape.op.name.endswith("/Shape")
    is_whole = is_static or is_shape_of(shape, x, trust_hints=True)
    rate = found.get("rate") or _complement(keep)
    trained = _while_training(rate)
    mask_shape = () if is_whole else (shape,)
    name = op.name.rpartition("/")[0] or op.name
    return build("Dropout", x, trained or rate, *mask_shape, name=name, always=trained is None)


def _complement(share: Value) -> Value:
    if share.const is not None and share.rank == 0:
        return constant(round(1 - uniform(share), 7), share.dtype)
    return build("Sub", constant(1, share.dtype), share, name=share.op.name)


def _unscaled(scaled: Value, keep: Value) -> Value | None:
    """x, if `scaled` is `x / keep`."""
    share = uniform(keep)
    if (found := match(_DIVIDED, scaled)) is not None:
        by = found["by"]
        if same(by, keep) or same(_complement(by), _complement(keep)):
            return found["x"]
    if share is not None and scaled.kind == "Mul":
        for x, factor in (scaled.op.inputs, reversed(scaled.op.inputs)):
            if factor.rank == 0 and math.isclose((uniform(factor) or 0) * share, 1, rel_tol=1e-5):
                return x
    return None


def _while_training(rate: Value) -> Value | None:
    """The rate in training, if it is constant or is zero otherwise."""
    if rate.const is not None:
        return rate  # the graph was built for training, and another one for evaluation
    is_complement = rate.kind == "Sub" and uniform(rate.op.inputs[0]) == 1
    choice = rate.op.inputs[1] if is_complement else rate
    if choice.kind != "If" or choice.op.inputs[0].kind != "Training":
        return None
    _, then, otherwise = choice.op.inputs
    if uniform(otherwise) != int(is_complement):
        return None
    return _complement(then) if is_complement else then
