"""What goes into a gate, as a sum of terms.

Libraries spell a cell in many ways: one kernel or one for each gate, input and state joined or
apart, gates split before or after their activation. As sums of terms, they all look alike.
"""

from typing import NamedTuple

from torchport.translation.ir import Value, uniform
from torchport.translation.shapes import hints

Span = tuple[int, int]

_MOST_TERMS = 8


class Block(NamedTuple):
    """Some columns of a weight. A bias may be one `row` of a matrix."""

    weight: Value
    columns: Span
    row: int | None = None


class Term(NamedTuple):
    """One term of a sum.

    Attributes:
        kind: "product" (`value @ block`), "bias", "peephole" (`value * block`), "number", or
            "gated" (`value * inner`).
        mask: The dropout of ones by which Keras multiplies a product's value.
    """

    kind: str
    value: Value | None = None
    block: Block | None = None
    number: float = 0.0
    inner: tuple["Term", ...] = ()
    mask: Value | None = None


def width(value: Value) -> int | None:
    return value.shape[-1] if value.shape else None


def terms(value: Value, span: Span, depth: int = _MOST_TERMS) -> list[Term] | None:
    """The terms whose sum is these columns of a matrix, or None if it is no such sum."""
    value, span = widen(value, span)
    if value.rank == 0 and value.const is not None:
        return [Term("number", number=uniform(value))]
    if found := block(value, span, rank=1):
        return [Term("bias", block=found)]
    if not depth or len(value.op.inputs) != 2:
        return None
    left, right = value.op.inputs
    if value.kind == "Add":
        if any(part.rank != 0 and width(part) != width(value) for part in (left, right)):
            return None
        first, second = terms(left, span, depth - 1), terms(right, span, depth - 1)
        return first and second and first + second
    if is_product(value):
        found = block(right, span, rank=2)
        factor, mask = unmasked(left)
        return found and [Term("product", factor, found, mask=mask)]
    if value.kind == "Mul" and span == (0, width(value)):
        for factor, other in ((left, right), (right, left)):
            if found := block(other, span, rank=1):
                return [Term("peephole", factor, found)]
        for factor, other in ((left, right), (right, left)):
            if inner := terms(other, span, depth - 1):
                return [Term("gated", factor, inner=tuple(inner))]
    return None


def is_product(value: Value) -> bool:
    attrs = value.op.attrs
    return value.kind == "MatMul" and not (attrs.get("transpose_a") or attrs.get("transpose_b"))


def block(value: Value, span: Span, rank: int) -> Block | None:
    """These columns of a vector or a matrix, if they are part of a weight."""
    if value.rank != rank:
        return None
    value, span = widen(value, span)
    found = _row(value) if rank == 1 else None
    value, row = (value, None) if found is None else found
    is_weight = value.kind in ("Variable", "Const") and value.is_float
    fits = is_weight and None not in (value.shape or [None]) and span[1] <= (width(value) or 0)
    return Block(value, span, row) if fits else None


def widen(value: Value, span: Span) -> tuple[Value, Span]:
    """Follow some columns back, through all that only picks columns."""
    while part := column_part(value):
        value, start = part
        span = (span[0] + start, span[1] + start)
    return value, span


def column_part(value: Value) -> tuple[Value, int] | None:
    """If the value is a range of another's columns: that one, and where the range starts."""
    op = value.op
    if op.kind == "Split" and is_last_axis(op.inputs[0], value) and (size := width(value)):
        return op.inputs[1], value.index * size
    if op.kind == "SplitV" and is_last_axis(op.inputs[2], value):
        before = [width(part) or 0 for part in op.outputs[: value.index]]
        return (op.inputs[0], sum(before)) if all(before) else None
    if op.kind == "Reshape" and value.rank == op.inputs[0].rank == 1:
        return op.inputs[0], 0
    if op.kind == "Slice" and all(bound.const is not None for bound in op.inputs[1:]):
        (*starts, start), (*sizes, _) = (hints(bound) for bound in op.inputs[1:])
        return (op.inputs[0], int(start)) if not any(starts) and set(sizes) <= {-1} else None
    index = constant_index(value)
    if index and len(index) == value.rank == op.inputs[0].rank:
        *others, last = index
        is_whole = all(other == slice(None) for other in others)
        if is_whole and isinstance(last, slice) and last.step is None and (last.start or 0) >= 0:
            return op.inputs[0], last.start or 0
    return None


def constant_index(value: Value) -> list[int | slice] | None:
    """The subscript of a `StridedSlice`, if it is all constant integers and slices."""
    op = value.op
    if op.kind != "StridedSlice" or op.attrs.get("ellipsis_mask") or op.attrs.get("new_axis_mask"):
        return None
    bounds = [bound.const.tolist() for bound in op.inputs[1:] if bound.const is not None]
    if len(bounds) != 3:
        return None
    index: list[int | slice] = []
    for axis, (start, stop, step) in enumerate(zip(*bounds, strict=False)):
        begin, end, single = (
            op.attrs.get(f"{mask}_mask", 0) >> axis & 1 for mask in ("begin", "end", "shrink_axis")
        )
        first = None if begin or (start == 0 and step == 1) else start
        index.append(start if single else slice(first, None if end else stop, _unless_one(step)))
    return index


def is_last_axis(axis: Value, of: Value) -> bool:
    return axis.const is not None and uniform(axis) in (-1, (of.rank or 0) - 1)


def unmasked(value: Value) -> tuple[Value, Value | None]:
    """A value before Keras multiplied it by ones, and those ones if they have dropout."""
    if value.kind == "Mul" and value.op.inputs[0].shape == value.shape:
        left, right = value.op.inputs
        if _is_ones(right):
            return left, None
        if right.kind == "Dropout" and len(right.op.inputs) == 2 and not right.op.attrs["always"]:
            ones, rate = right.op.inputs
            if _is_ones(ones) and ones.rank == 2 and rate.const is not None:
                return (left, right) if width(ones) in (None, width(left)) else (value, None)
    return value, None


def _is_ones(value: Value) -> bool:
    while value.kind in ("Fill", "Tile", "Reshape", "ExpandDims"):
        value = value.op.inputs[value.kind == "Fill"]
    return value.kind == "OnesLike" or uniform(value) == 1


def _unless_one(step: int) -> int | None:
    return None if step == 1 else step


def _row(value: Value) -> tuple[Value, int] | None:
    """If the value is a row of a matrix: that matrix, and which row."""
    source = value.op.inputs[0] if value.op.inputs else value
    if value.kind == "Unpack" and value.op.attrs["axis"] == 0:
        return source, value.index
    if value.kind == "Squeeze" and source.kind == "Split" and uniform(source.op.inputs[0]) == 0:
        is_row = source.shape is not None and source.shape[0] == 1 and source.rank == 2
        return (source.op.inputs[1], source.index) if is_row else None
    index = constant_index(value)
    if index and isinstance(index[0], int) and index[0] >= 0 and index[1:] in ([], [slice(None)]):
        return source, index[0]
    return None
