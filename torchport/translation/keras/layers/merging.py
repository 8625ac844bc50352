"""Layers that merge several inputs. How they merge masks changed in Keras 3.4 and 3.6."""

from collections.abc import Sequence
from functools import partial, reduce

from torchport.translation.ir import Value
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.layers.core import einsum
from torchport.translation.keras.layers.normalizations import unit_length
from torchport.translation.keras.table import translates

_OPS = {
    "Add": "Add",
    "Average": "Add",
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Maximum": "Maximum",
    "Minimum": "Minimum",
}
_LETTERS = "abcdefghijklmnopqrstuvwxy"


@translates(*_OPS)
def merge(call: Call, inputs: Sequence[Tensor]) -> Tensor:
    kind, values = call.layer.kind, _in_one_type(call, inputs)
    rank = max(value.rank or 0 for value in values)
    for index, value in enumerate(values):
        for _ in range(value.rank or rank, rank):  # Keras lines up the batch, and then the ends
            values[index] = call.op("ExpandDims", values[index], 1)
    masks = [x.mask for x in inputs]
    if kind in ("Multiply", "Maximum", "Minimum") and any(masks) and call.version.since(3, 6):
        y = _skipping_masked(call, values, masks)
    else:
        y = reduce(partial(call.op, _OPS[kind]), values)
    y = call.op("RealDiv", y, float(len(values))) if kind == "Average" else y
    return Tensor(y, _merged_mask(call, masks))


@translates("Concatenate")
def concatenate(call: Call, inputs: Sequence[Tensor] | Tensor) -> Tensor:
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    values, axis = _in_one_type(call, inputs), call.settings["axis"]
    rank = next((value.rank for value in values if value.rank), None)
    if rank:
        for value in values:
            call.rank(value, rank)
    y, masks = call.op("ConcatV2", *values, axis), [x.mask for x in inputs]
    if not any(masks) or (3, 0) <= call.version.number < (3, 4):
        return Tensor(y)
    if axis % call.rank(y) == call.rank(y) - 1:
        return Tensor(y, _merged_mask(call, masks))
    whole = [
        mask or call.op("OnesLike", call.op("Any", call.cast(x, "bool"), -1, keep_dims=False))
        for x, mask in zip(values, masks, strict=True)
    ]
    return Tensor(y, call.op("ConcatV2", *whole, axis % call.rank(y)))


@translates("Dot")
def dot(call: Call, inputs: Sequence[Tensor]) -> Value:
    factors, axes = _in_one_type(call, inputs), call.settings["axes"]
    axes = [axes] * 2 if isinstance(axes, int) else axes
    axes = [axis % call.rank(x) for axis, x in zip(axes, factors, strict=True)]
    if call.settings["normalize"]:
        least = 1e-14 if call.version.since(3) else 1e-12
        factors = [unit_length(call, x, [a], least) for x, a in zip(factors, axes, strict=True)]
    free = iter(_LETTERS[1:])
    terms = [
        "a" + "".join("z" if place == axis else next(free) for place in range(1, call.rank(x)))
        for x, axis in zip(factors, axes, strict=True)
    ]
    kept = "a" + "".join(term[1:] for term in terms).replace("z", "")
    y = einsum(call, f"{','.join(terms)}->{kept}", factors)
    return call.op("ExpandDims", y, 1) if kept == "a" else y


def _in_one_type(call: Call, inputs: Sequence[Tensor]) -> list[Value]:
    values = [x.value for x in inputs]
    return list(map(call.floats, values)) if any(x.is_float for x in values) else values


def _merged_mask(call: Call, masks: Sequence[Value | None]) -> Value | None:
    """A step counts if it does in all inputs. Since Keras 3.4, if it does in any.

    Keras 3.0 to 3.3 lost the masks here.
    """
    present = list(dict.fromkeys(mask for mask in masks if mask))
    is_any = call.version.since(3, 4)
    if not present or (call.version.since(3) and not is_any) or (is_any and not all(masks)):
        return None
    return reduce(partial(call.op, "LogicalOr" if is_any else "LogicalAnd"), present)


def _skipping_masked(call: Call, values: Sequence[Value], masks: Sequence[Value | None]) -> Value:
    """Merge only the inputs in which a step counts."""
    if call.layer.kind == "Multiply":
        pairs = zip(values, masks, strict=True)
        y = reduce(partial(call.op, "Mul"), [call.masked(x, m, 1.0) if m else x for x, m in pairs])
        return call.masked(y, mask) if (mask := _merged_mask(call, masks)) else y
    y, counted = values[0], masks[0]
    for value, mask in zip(values[1:], masks[1:], strict=True):
        x = call.masked(value, mask, y) if mask else value
        y = call.op(_OPS[call.layer.kind], call.masked(y, counted, x) if counted else y, x)
        counted = _merged_mask(call, [counted, mask])
    return y
