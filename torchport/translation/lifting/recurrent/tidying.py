"""Clearing what is left around a recurrence: lists, and time as the first axis."""

from collections.abc import Sequence

from torchport.translation.ir import Op, Value, uniform
from torchport.translation.lifting.recurrent.sequences import (
    RECURRENCE,
    is_mask,
    is_swapped,
    swapped,
)
from torchport.translation.lifting.recurrent.sums import constant_index, is_last_axis
from torchport.translation.normalize.builder import build, like, simplified, simplifies
from torchport.translation.normalize.sizes import dim, is_size_of
from torchport.translation.patterns import P, match

_BOTH_ZEROED = P(
    "ConcatV2",
    P("SelectV2", P("ExpandDims", "mask", -1, name="kept"), "forward", "zero"),
    P(
        "ReverseV2",
        P("SelectV2", P("ExpandDims", P("ReverseV2", "mask", 1), -1), "backward", 0),
        1,
        name="reversed",
    ),
    "axis",
)


def tidied(op: Op) -> Sequence[Value]:
    """A rule for `rewrite`. Transpositions move later, until they meet and cancel."""
    found = _without_list(op) or _last_output(op) or _swapped_later(op) or _zeroed_later(op)
    return [found] if found else simplified(op)


def _without_list(op: Op) -> Value | None:
    if op.kind in ("ListStack", "ListLength") and op.inputs[0].kind == "ListUnstack":
        whole = op.inputs[0].op.inputs[0]
        return whole if op.kind == "ListStack" else dim(whole, 0, op.name)
    if op.kind == "StridedSlice" and (packed := op.inputs[0].op).kind == "Pack":
        is_only = len(packed.inputs) == 1 and packed.attrs["axis"] == 0
        return packed.inputs[0] if is_only and constant_index(op.outputs[0]) == [-1] else None
    return None


@simplifies("Dim")
def _size_of_result(op: Op, x: Value) -> Value | None:
    """A recurrence keeps the size of the batch, and its outputs the number of steps too."""
    is_kept = x.kind == RECURRENCE and 0 <= op.attrs["axis"] < (2 if x.index == 0 else 1)
    return dim(x.op.inputs[0], op.attrs["axis"], op.name) if is_kept else None


def _last_output(op: Op) -> Value | None:
    """Without lengths, the last output is the first of the final states."""
    if op.kind == "ListGet" and op.inputs[0].kind == "ListUnstack":
        whole, index = op.inputs[0].op.inputs[0], op.inputs[1]
        is_last = index.kind == "Sub" and uniform(index.op.inputs[1]) == 1 and is_swapped(whole)
        if not (is_last and is_size_of(index.op.inputs[0], whole, 0)):
            return None
    elif op.kind == "StridedSlice":
        whole, subscript = op.inputs[0], constant_index(op.outputs[0]) or []
        last = [-1, *[slice(None)] * 2] if is_swapped(whole) else [slice(None), -1, slice(None)]
        if -1 not in subscript or subscript != last[: len(subscript)]:
            return None
    else:
        return None
    run = (whole.op.inputs[0] if is_swapped(whole) else whole).op
    if run.kind != RECURRENCE or whole.rank != 3:
        return None
    is_masked_from_zero = len(run.inputs) == 2 and is_mask(run.inputs[1])
    return run.outputs[1] if is_masked_from_zero or not run.attrs["has_lengths"] else None


def _swapped_later(op: Op) -> Value | None:
    if op.kind == "ConcatV2" and all(map(is_swapped, op.inputs[:-1])):
        if is_last_axis(op.inputs[-1], op.outputs[0]):
            return swapped(like(op, *map(swapped, op.inputs[:-1]), op.inputs[-1]))
    elif op.kind == "ReverseV2" and is_swapped(op.inputs[0]):
        if (axis := uniform(op.inputs[1])) in (0, 1):
            return swapped(like(op, swapped(op.inputs[0]), [1 - axis]))
    elif op.kind == "ReverseSequence":
        axes = op.attrs["seq_dim"], op.attrs["batch_dim"]
        if axes == (0, 1) and op.inputs[0].rank == 3:
            return swapped(like(op, swapped(op.inputs[0]), op.inputs[1], seq_dim=1, batch_dim=0))
    return None


def _zeroed_later(op: Op) -> Value | None:
    """Keras zeroes the masked steps of each direction, which may as well follow their merging."""
    found = match(_BOTH_ZEROED, op.outputs[0]) if op.kind == "ConcatV2" else None
    if not found or uniform(found["zero"]) != 0 or not is_last_axis(found["axis"], op.outputs[0]):
        return None
    backward = like(found["reversed"].op, found["backward"], [1])
    both = like(op, found["forward"], backward, found["axis"])
    return build("SelectV2", found["kept"], both, found["zero"], name=op.name, dtype=both.dtype)
