"""The sequence whose steps are some separate values of an unrolled graph."""

from collections.abc import Mapping, Sequence

from torchport.translation.ir import Op, Value, same, uniform
from torchport.translation.lifting.recurrent.sequences import across, first_steps, swapped
from torchport.translation.lifting.recurrent.sums import constant_index, width
from torchport.translation.normalize.builder import build

Column = tuple[Value, ...]  # one value in each step

_MOST_DEPTH = 20
_LABELS = ("T", "_class", "_output_shapes")


def restacked(steps: Column, known: Mapping[Column, Value], depth: int = 0) -> Value | None:
    """The `[batch, time, ...]` value that has these steps, if it takes no stacking to get it."""
    if found := known.get(steps) or source_of(steps):
        return found
    if found := known.get(steps[::-1]) or source_of(steps[::-1]):
        return build("ReverseV2", found, [1], name=found.op.name)
    if depth > _MOST_DEPTH or not are_alike(steps) or len(steps[0].op.outputs) != 1:
        return None
    columns = list(zip(*(step.op.inputs for step in steps), strict=True))
    varies = [not is_invariant(column) for column in columns]
    return across(steps[0].op, varies, lambda index: restacked(columns[index], known, depth + 1))


def source_of(steps: Column) -> Value | None:
    """The value that these steps were cut from, with the steps along its second axis."""
    first, count = steps[0], len(steps)
    if not first.rank:
        return None
    if first.op.outputs[:count] == steps and first.kind == "Unpack" and first.op.inputs[0].rank:
        axis, whole = first.op.attrs["axis"], first.op.inputs[0]
        x = {0: swapped(whole), 1: whole}.get(axis)
        return x and (x if first.op.outputs == steps else first_steps(x, count))
    if first.op.outputs == steps and first.kind == "Split":
        return _unsplit(first.op)
    if not are_alike(steps):
        return None
    sources = tuple(step.op.inputs[0] for step in steps if step.op.inputs)
    if first.kind == "Squeeze" and first.op.attrs["squeeze_dims"] == (1,):
        split = sources[0].op
        is_split = split.kind == "Split" and split.outputs == sources
        return split.inputs[1] if is_split and uniform(split.inputs[0]) == 1 else None
    if first.kind != "StridedSlice" or len(set(sources)) != 1 or not sources[0].rank:
        return None
    indices = [_trimmed(constant_index(step) or []) for step in steps]
    for x, before in ((sources[0], [slice(None)]), (swapped(sources[0]), [])):
        if indices == [[*before, time] for time in range(count)]:
            return first_steps(x, count)
    return None


def are_alike(steps: Column) -> bool:
    """Whether these are the same output of different operations that do the same."""
    first = steps[0]
    if first.kind in ("Const", "Variable", "Input") or len({x.op for x in steps}) < len(steps):
        return False
    return all(x.index == first.index and does_the_same(x.op, first.op) for x in steps[1:])


def does_the_same(one: Op, other: Op) -> bool:
    if (one.kind, len(one.inputs)) != (other.kind, len(other.inputs)):
        return False
    names = {*one.attrs, *other.attrs}.difference(_LABELS)
    return len(one.outputs) == len(other.outputs) and all(
        name.startswith("seed") or one.attrs.get(name) == other.attrs.get(name) for name in names
    )


def is_invariant(steps: Sequence[Value]) -> bool:
    return all(same(step, steps[0]) for step in steps[1:])


def _unsplit(op: Op) -> Value | None:
    """The sequence behind a matrix that is split into steps."""
    (axis, matrix), count, size = op.inputs, len(op.outputs), width(op.outputs[0])
    if matrix.rank != 2 or not size or uniform(axis) not in (0, 1):
        return None
    if uniform(axis) == 1:
        return build("Reshape", matrix, [-1, count, size], name=op.name)
    whole = matrix.op.inputs[0] if matrix.kind == "Reshape" else matrix
    if not whole.shape or (whole.rank, whole.shape[0], whole.shape[-1]) != (3, count, size):
        whole = build("Reshape", matrix, [count, -1, size], name=op.name)
    return swapped(whole)


def _trimmed(index: list[int | slice]) -> list[int | slice]:
    while index and index[-1] == slice(None):
        index.pop()
    return index
