"""Ops that pick or place elements by their index."""

from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import (
    as_tuple,
    cast,
    from_long,
    integers,
    is_constant,
    method,
    only_set,
    placed,
    zeros,
)
from torchport.translation.lowering.operands import number, operands, sizes, static, torch_dtype
from torchport.translation.lowering.table import lowers, template

_ALL = slice(None)

template("Where", "{0}.nonzero()")
template("GatherNd", "ops.gather_nd({0}, {1})")
template("TensorScatterUpdate", "ops.scatter_nd({0}, {1}, {2})")
template("TensorScatterAdd", "ops.scatter_nd({0}, {1}, {2}, accumulate=True)")
template("TensorScatterSub", "ops.scatter_nd({0}, {1}, -{2}, accumulate=True)")


def strided_index(op: Op, begin: Value, end: Value, strides: Value) -> list[Any]:
    """The subscript that the bounds and the masks of a `StridedSlice` spell."""
    steps = static(strides)
    starts, stops = _elements(begin, len(steps)), _elements(end, len(steps))
    index: list[Any] = []
    for place, (start, stop, step) in enumerate(zip(starts, stops, steps, strict=True)):
        masks = ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        is_set = {mask: op.attrs.get(f"{mask}_mask", 0) >> place & 1 for mask in masks}
        if is_set["ellipsis"] or is_set["new_axis"]:
            index.append(... if is_set["ellipsis"] else None)
        elif is_set["shrink_axis"]:
            index.append(start)
        else:
            index.append(
                slice(None if is_set["begin"] else start, None if is_set["end"] else stop, step)
            )
    return index


@lowers("StridedSlice")
def strided_slice(op: Op, x: Value, begin: Value, end: Value, strides: Value) -> Code:
    index = strided_index(op, begin, end, strides)
    # torch has no negative steps. Position i of an axis is position -1 - i of its reverse.
    flipped = []
    for place, item in enumerate(index):
        if isinstance(item, slice) and item.step < 0:
            flipped.append(_axis_at(index, place))
            index[place] = slice(_from_end(item.start), _from_end(item.stop), -item.step)
    return _subscript(method(x, "flip", *flipped) if flipped else x, index)


@lowers("Slice")
def slice_by_size(op: Op, x: Value, begin: Value, size: Value) -> Code:
    starts, lengths = sizes(begin), sizes(size)
    if not isinstance(starts, list) or not isinstance(lengths, list) or not _is_signed(size):
        return call("ops.slice_by_size", x, starts, lengths)
    index = []
    for start, length in zip(starts, lengths, strict=True):
        if isinstance(start, int) and isinstance(length, int):
            stop: Any = start + length
        else:
            stop = length if start == 0 else code("{} + {}", start, length)
        index.append(slice(start, None if length == -1 else stop))
    return _subscript(x, index)


@lowers("GatherV2")
def gather(op: Op, x: Value, indices: Value, axis: Value) -> Code:
    """torch's `x[indices]` would wrap a negative index around, where TensorFlow refuses it."""
    dim, batch_dims = number(axis), op.attrs.get("batch_dims", 0)
    if (mask := _mask_of(op, indices)) and dim == 0:
        return code("{}[{}]", x, mask)
    if not batch_dims:
        if indices.const is not None and indices.rank == 0 and axis.const is not None:
            item = number(indices)
            if item >= 0:
                index = [*[_ALL] * dim, item] if dim >= 0 else [..., item, *[_ALL] * (-1 - dim)]
                return _subscript(x, index)
        if indices.rank == 1:
            return method(x, "index_select", dim, indices)
        if x.rank == 2 and dim == 0 and x.dtype.startswith("float"):
            return call("F.embedding", indices, x)
    return call("ops.gather", x, indices, **only_set(axis=dim, batch_dims=batch_dims))


@lowers("ScatterNd")
def scatter(op: Op, indices: Value, updates: Value, shape: Value) -> Code:
    start = zeros(sizes(shape), updates.dtype)
    return call("ops.scatter_nd", start, indices, updates, accumulate=True)


@lowers("SparseToDense")
def sparse_to_dense(op: Op, indices: Value, shape: Value, values: Value, default: Value) -> Code:
    return call("ops.sparse_to_dense", indices, as_tuple(sizes(shape)), values, default)


@lowers("OneHot")
def one_hot(op: Op, indices: Value, depth: Value, on: Value, off: Value) -> Code:
    options: dict[str, Any] = {} if op.attrs["axis"] == -1 else {"axis": op.attrs["axis"]}
    if is_constant(on, 1) and is_constant(off, 0):
        options |= {} if on.dtype == "float32" else {"dtype": torch_dtype(on.dtype)}
        return call("ops.one_hot", indices, number(depth), **options)
    matches = call("ops.one_hot", indices, number(depth), **options, dtype=torch_dtype("bool"))
    chosen = call("torch.where", matches, *operands(on, off))
    return chosen if on.host and off.host else method(chosen, "detach")


@lowers("Unique", "UniqueWithCounts")
def unique(op: Op, x: Value) -> Code:
    found = call("ops.unique", x, **_index_type(op))
    return code("{}[:2]", found) if op.kind == "Unique" else found


@lowers("ListDiff")
def set_difference(op: Op, x: Value, y: Value) -> Code:
    return call("ops.set_difference", x, y, **_index_type(op))


@lowers("DynamicPartition")
def partition(op: Op, x: Value, parts: Value) -> tuple[Code, ...]:
    return tuple(code("{}[{} == {}]", x, parts, part) for part in range(len(op.outputs)))


@lowers("DynamicStitch", "ParallelDynamicStitch")
def stitch(op: Op, *inputs: Value) -> Code:
    half = len(inputs) // 2
    return call("ops.stitch", list(inputs[:half]), list(inputs[half:]))


@lowers("Bucketize")
def bucketize(op: Op, x: Value) -> Code:
    bounds = call("torch.tensor", list(op.attrs["boundaries"]), **placed("float32"))
    return code("({}[..., None] >= {}).sum(dim=-1, dtype=torch.int32)", x, bounds)


@lowers("LowerBound", "UpperBound")
def search_sorted(op: Op, rows: Value, values: Value) -> Code:
    found = call("torch.searchsorted", rows, values, **only_set(right=op.kind == "UpperBound"))
    return from_long(found, op.outputs[0].dtype)


@lowers("UnravelIndex")
def unravel_index(op: Op, indices: Value, shape: Value) -> Code:
    coordinates = code("torch.stack(torch.unravel_index({}, {}))", indices, integers(shape))
    return cast(coordinates, indices.dtype)


def _mask_of(op: Op, indices: Value) -> Value | None:
    """The mask of `tf.boolean_mask`, if a vector. A flattened one may be shorter than the axis."""
    if "boolean_mask" not in op.name or indices.kind != "Squeeze":
        return None
    found = indices.op.inputs[0]
    mask = found.op.inputs[0] if found.kind == "Where" else found
    if mask.kind == "Reshape":
        mask = mask.op.inputs[0]
    return mask if (mask.dtype, mask.rank) == ("bool", 1) else None


def _index_type(op: Op) -> dict[str, Code]:
    dtype = op.outputs[1].dtype
    return {} if dtype == "int32" else {"dtype": torch_dtype(dtype)}


def _elements(vector: Value, count: int) -> list[Any]:
    values = sizes(vector)
    return values if isinstance(values, list) else [code("{}[{}]", values, i) for i in range(count)]


def _is_signed(size: Value) -> bool:
    """Whether it is known which of these sizes are -1: each is a constant or a tensor's size."""
    parts = size.op.inputs if size.kind == "Pack" else [size]
    return all(part.const is not None or part.kind == "Dim" for part in parts)


def _axis_at(index: list[Any], place: int) -> int:
    """The axis that an item of an index reads."""
    if any(item is ... for item in index[:place]):
        return -sum(item is not None for item in index[place:])
    return sum(item is not None for item in index[:place])


def _from_end(position: Any) -> Any:
    if isinstance(position, int):
        return -1 - position
    return None if position is None else code("-1 - {}", position)


def _subscript(x: Value | Code, index: list[Any]) -> Code:
    """`x[index]`, without the parts that say nothing."""
    index = [
        slice(None if i.start == 0 else i.start, i.stop, None if i.step == 1 else i.step)
        if isinstance(i, slice)
        else i
        for i in index
    ]
    while index and (index[-1] is ... or (index[-1] == _ALL and ... not in index)):
        index.pop()
    if not index:
        return code("{}", x)
    return code("{}[{}]", x, index[0] if len(index) == 1 else tuple(index))
