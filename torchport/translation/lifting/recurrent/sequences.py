"""Whole sequences, `[batch, time, ...]`, in place of their steps."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torchport.translation.inference import make
from torchport.translation.ir import Op, Value, constant, same, uniform
from torchport.translation.lifting.recurrent.cells import Cell
from torchport.translation.lifting.recurrent.sums import (
    column_part,
    is_last_axis,
    is_product,
    width,
)
from torchport.translation.normalize.builder import build, like
from torchport.translation.normalize.sizes import pack
from torchport.translation.shapes import BROADCASTING, UNARY, hints

RECURRENCE = "Recurrence"  # a cell over a sequence, until it becomes a layer
_KEEP_ZEROS = frozenset({"ExpandDims", "Reshape", "Sum", "Tile", "Unpack", "Cast"})


class Held(NamedTuple):
    """A value that is `new` for the sequences that reach past `time`, and `old` for the others."""

    new: Value
    old: Value
    lengths: Value
    time: Value


def recurrence(
    cell: Cell, x: Value, lengths: Value | None, initial: Sequence[Value], name: str
) -> tuple[Value, ...]:
    """A cell's outputs, which are zero past `lengths`, and then its final states.

    `lengths` may be a mask instead, under which the outputs repeat.
    """
    batch, time, _ = x.shape or (None,) * 3
    types = [(x.dtype, (batch, size)) for size in cell.sizes]
    given = () if all(map(is_zero, initial)) else initial
    inputs = [x, *([] if lengths is None else [lengths]), *given]
    attrs = {"cell": cell, "has_lengths": lengths is not None}
    sequence = (x.dtype, (batch, time, cell.sizes[0]))
    return make(RECURRENCE, inputs, attrs, name, [sequence, *types]).outputs


def held(value: Value) -> Held | None:
    """Read the choice by which a sequence that has ended keeps its state, or gives zeros."""
    if value.kind == "If":  # an unrolled graph skips the choice where all or none have ended
        all_ended, old, rest = value.op.inputs
        if rest.kind != "If" or not (found := held(rest.op.inputs[2])):
            return None
        none_ended, new, _ = rest.op.inputs
        fits = _compares(all_ended, "LessEqual", "Max", found)
        fits = fits and _compares(none_ended, "Greater", "Min", found)
        return found if fits and (old, new) == (found.old, found.new) else None
    if value.kind != "Select" or value.op.inputs[0].rank != 1:
        return None
    ended, old, new = value.op.inputs
    sides = _sides(ended, "LessEqual")
    return Held(new, old, uncast(sides[0]), sides[1]) if sides and sides[1].rank == 0 else None


def skipped(value: Value) -> Held | None:
    """Read the choice by which Keras skips a masked step. `lengths` is `[time, batch, 1]`."""
    if value.kind not in ("Select", "SelectV2") or value.op.inputs[0].kind != "Tile":
        return None
    tiled, new, old = value.op.inputs
    step, counts = tiled.op.inputs
    if step.kind != "ListGet" or step.op.inputs[0].kind != "ListUnstack":
        return None
    items, time = step.op.inputs
    mask = items.op.inputs[0]
    is_column = mask.rank == 3 and width(mask) == 1 and (hints(counts) or [0])[0] == 1
    return Held(new, old, mask, time) if is_column else None


def is_mask(lengths: Value) -> bool:
    return lengths.dtype == "bool"


def batch_major_mask(mask: Value) -> Value:
    """`[batch, time]`, from the `[time, batch, 1]` that `skipped` finds."""
    if mask.kind == "ReverseV2" and uniform(mask.op.inputs[1]) == 0:
        return build("ReverseV2", batch_major_mask(mask.op.inputs[0]), [1], name=mask.op.name)
    whole = swapped(mask)
    if whole.kind == "ExpandDims" and uniform(whole.op.inputs[1]) in (-1, 2):
        return whole.op.inputs[0]
    return build("Squeeze", whole, name=mask.op.name, squeeze_dims=(2,))


def is_reduction(value: Value, kind: str, lengths: Value) -> bool:
    value = uncast(value)
    return value.kind == kind and uncast(value.op.inputs[0]) is lengths


def uncast(value: Value) -> Value:
    """An integer before it was given another width."""
    while value.kind == "Cast" and {value.dtype, value.op.inputs[0].dtype} <= {"int32", "int64"}:
        value = value.op.inputs[0]
    return value


def is_zero(value: Value) -> bool:
    while True:
        if part := column_part(value):
            value = part[0]
        elif value.kind == "Fill":
            value = value.op.inputs[1]
        elif value.kind in _KEEP_ZEROS or is_product(value):
            value = value.op.inputs[0]
        else:
            return value.kind == "ZerosLike" or uniform(value) == 0


def swapped(x: Value) -> Value:
    """Exchange batch and time."""
    return build("Transpose", x, [1, 0, *range(2, x.rank or 0)], name=x.op.name)


def is_swapped(value: Value) -> bool:
    order = value.op.inputs[1].const if value.kind == "Transpose" else None
    return order is not None and order.tolist() == [1, 0, 2]


def first_steps(x: Value, count: Value | int) -> Value:
    """`x[:, :count]`."""
    masks: Any = {"begin_mask": 3, "end_mask": 1, "ellipsis_mask": 0, "new_axis_mask": 0}
    end = [0, count] if isinstance(count, int) else pack([constant(0), count])
    return build(
        "StridedSlice", x, [0, 0], end, [1, 1], name=x.op.name, shrink_axis_mask=0, **masks
    )


def last_step(x: Value) -> Value:
    """`x[:, -1]`."""
    masks: Any = {"begin_mask": 1, "end_mask": 1, "ellipsis_mask": 0, "new_axis_mask": 0}
    return build(
        "StridedSlice", x, [0, -1], [0, 0], [1, 1], name=x.op.name, shrink_axis_mask=2, **masks
    )


def joined(parts: Sequence[Value]) -> Value:
    """The parts of a cell's input, side by side."""
    return build("ConcatV2", *parts, -1, name=parts[0].op.name)


def across(
    op: Op, varies: Sequence[bool], sequence_of: Callable[[int], Value | None]
) -> Value | None:
    """Do to all steps at once what `op` does to one, if that is the same.

    Args:
        op: What is done to one step, whose first axis is the batch.
        varies: Which of its inputs change from step to step.
        sequence_of: Gives all steps of the input with this index, or None.
    """
    rank, inputs = op.outputs[0].rank, list(op.inputs)
    if not rank or not any(varies) or not _is_stepwise(op, varies):
        return None
    for index, value in enumerate(op.inputs):
        if varies[index]:
            if (found := sequence_of(index)) is None:
                return None
            inputs[index] = found
        elif op.kind in BROADCASTING and value.rank == rank:
            inputs[index] = build("ExpandDims", value, 1, name=value.op.name)
    return joined(inputs[:-1]) if op.kind == "ConcatV2" else like(op, *inputs)


def _is_stepwise(op: Op, varies: Sequence[bool]) -> bool:
    result = op.outputs[0]
    if op.kind == "GatherV2":
        is_lookup = uniform(op.inputs[2]) == 0 and not op.attrs.get("batch_dims")
        return is_lookup and list(varies) == [False, True, False] and op.inputs[1].rank == 1
    if any(
        value.rank is None or (changes and value.rank != result.rank)
        for value, changes in zip(op.inputs, varies, strict=True)
    ):
        return False
    if op.kind == "ConcatV2":
        return result.rank != 1 and all(varies[:-1]) and is_last_axis(op.inputs[-1], result)
    if op.kind == "Dropout" or is_product(result):
        return list(varies) == [True, False]
    return op.kind in UNARY | BROADCASTING or (op.kind == "Softmax" and result.rank == 2)


def _sides(value: Value, kind: str) -> tuple[Value, ...] | None:
    mirror = {"LessEqual": "GreaterEqual", "Greater": "Less"}[kind]
    return {kind: value.op.inputs, mirror: value.op.inputs[::-1]}.get(value.kind)


def _compares(value: Value, kind: str, reduction: str, choice: Held) -> bool:
    sides = _sides(value, kind)
    return bool(
        sides and is_reduction(sides[0], reduction, choice.lengths) and same(sides[1], choice.time)
    )
