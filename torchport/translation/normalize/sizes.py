"""Rules that take vectors of sizes apart, so that they read as arithmetic on `x.shape[0]`."""

from collections.abc import Sequence
from functools import reduce

from torchport.translation.inference import HOST_SCALAR_OPS
from torchport.translation.ir import LONGEST_LITERAL, Op, Value, constant, same, uniform
from torchport.translation.normalize.builder import build, like, simplifies
from torchport.translation.shapes import hints

_REDUCERS = {"Prod": "Mul", "Sum": "Add", "Max": "Maximum", "Min": "Minimum", "All": "LogicalAnd"}


def elements(vector: Value) -> list[Value] | None:
    """The numbers in a short vector, if each can be named."""
    if vector.rank != 1:
        return None
    if vector.const is not None and len(vector.const) <= LONGEST_LITERAL:
        return [constant(number) for number in vector.const] if vector.dtype != "string" else None
    is_sizes = vector.kind == "Pack" and (
        vector.dtype.startswith("int") or all(x.host for x in vector.op.inputs)
    )
    return list(vector.op.inputs) if is_sizes else None


def dim(x: Value, axis: int, name: str = "") -> Value:
    """The size of an axis."""
    return build("Dim", x, name=name, dtype="int32", axis=axis)


def pack(items: Sequence[Value], name: str = "", dtype: str = "int32") -> Value:
    """A vector of numbers."""
    return build("Pack", *items, name=name, axis=0) if items else constant([], dtype)


def is_size_of(size: Value, x: Value, axis: int, *, trust_hints: bool = False) -> bool:
    """Whether a number is the size of an axis; if hints are trusted, for the declared inputs."""
    if trust_hints and size.const is not None and x.shape and x.shape[axis] == size.const:
        return True
    return same(size, dim(x, axis))


def is_shape_of(shape: Value, x: Value, *, trust_hints: bool = False) -> bool:
    """`is_size_of` for all axes."""
    if shape.kind == "Shape":
        return shape.op.inputs[0] is x
    sizes = elements(shape)
    if sizes is None or len(sizes) != x.rank:
        return False
    return all(is_size_of(n, x, axis, trust_hints=trust_hints) for axis, n in enumerate(sizes))


def _shape(x: Value, name: str, dtype: str) -> Value | None:
    if x.rank is None:
        return None
    sizes = [build("Cast", dim(x, axis, name), name=name, dtype=dtype) for axis in range(x.rank)]
    return pack(sizes, name, dtype)


@simplifies("Shape", "VariableShape")
def _one_shape(op: Op, x: Value) -> Value | None:
    return _shape(x, op.name, op.outputs[0].dtype)


@simplifies("ShapeN")
def _several_shapes(op: Op, *inputs: Value) -> list[Value]:
    return [like(op, x, kind="Shape") for x in inputs]


@simplifies("ConcatOffset")
def _offsets(op: Op, axis: Value, *shapes: Value) -> list[Value]:
    offsets, start = [], constant(0)
    for sizes in (elements(shape) or [] for shape in shapes):
        along = uniform(axis) % len(sizes)
        offsets.append(pack([start if n == along else constant(0) for n in range(len(sizes))]))
        start = build("Add", start, sizes[along], name=op.name)
    return offsets


@simplifies("Rank")
def _rank(op: Op, x: Value) -> Value | None:
    return None if x.rank is None else constant(x.rank)


@simplifies("Size")
def _size(op: Op, x: Value) -> Value | None:
    items = elements(x)
    return None if items is None else constant(len(items), op.outputs[0].dtype)


@simplifies("Dim")
def _dim(op: Op, x: Value) -> Value | None:
    axis = op.attrs["axis"]
    if x.kind in ("Const", "Variable") and x.shape and x.shape[axis] is not None:
        return constant(x.shape[axis])
    if x.kind == "Transpose" and (axes := x.op.inputs[1].const) is not None:
        return dim(x.op.inputs[0], int(axes[axis]), op.name)
    if x.kind == "Unpack" and min(axis, x.op.attrs["axis"]) >= 0:
        return dim(x.op.inputs[0], axis + (axis >= x.op.attrs["axis"]), op.name)
    if x.kind in ("ReverseV2", "ReverseSequence"):
        return dim(x.op.inputs[0], axis, op.name)
    if x.kind == "Fill" and (sizes := elements(x.op.inputs[0])):
        return build("Cast", sizes[axis], dtype="int32")
    if x.kind == "Reshape" and (sizes := elements(x.op.inputs[1])) and _is_size(sizes[axis]):
        return build("Cast", sizes[axis], dtype="int32")
    if x.kind == "Pack" and x.rank == 1:
        return constant(len(x.op.inputs))
    return None


def _is_size(number: Value) -> bool:
    """Whether a number in a new shape is surely not the -1 that stands for the rest."""
    return number.kind == "Dim" or (number.const is not None and uniform(number) >= 0)


@simplifies("StridedSlice")
def _rows(op: Op, x: Value, *bounds: Value) -> Value | None:
    """Rows of a table of sizes, such as the margins around a dilated convolution."""
    is_table = x.kind == "Pack" and x.rank == 2 and x.op.attrs["axis"] == 0 and not x.is_float
    if not is_table or any(bound.const is None or bound.const.size > 2 for bound in bounds):
        return None
    if any(op.attrs[f"{key}_mask"] for key in ("ellipsis", "new_axis", "shrink_axis")):
        return None
    parts = [
        slice(
            None if op.attrs["begin_mask"] >> axis & 1 else start,
            None if op.attrs["end_mask"] >> axis & 1 else stop,
            step,
        )
        for axis, (start, stop, step) in enumerate(zip(*map(hints, bounds), strict=True))
    ]
    rows, columns, *_ = *parts, slice(None)
    kept = [pack((elements(row) or ())[columns], op.name) for row in x.op.inputs[rows]]
    is_known = kept and all(map(elements, x.op.inputs))
    return build("Pack", *kept, name=op.name, axis=0) if is_known else None


@simplifies("StridedSlice")
def _strided_slice(op: Op, x: Value, *bounds: Value) -> Value | None:
    if op.attrs["ellipsis_mask"] or op.attrs["new_axis_mask"]:
        return None
    if x.rank != 1 or any(bound.shape != (1,) or bound.const is None for bound in bounds):
        return None
    start, stop, step = map(uniform, bounds)
    if x.kind == "Shape" and op.attrs["shrink_axis_mask"]:
        return build("Cast", dim(x.op.inputs[0], start, op.name), dtype=x.dtype)
    if (items := elements(x)) is None:
        return None
    if op.attrs["shrink_axis_mask"]:
        return items[int(start)]
    start, stop = None if op.attrs["begin_mask"] else start, None if op.attrs["end_mask"] else stop
    return pack(items[start:stop:step], op.name, x.dtype)


@simplifies("Slice")
def _slice(op: Op, x: Value, begin: Value, size: Value) -> Value | None:
    items, start, count = elements(x), uniform(begin), uniform(size)
    if items is None or start is None or count is None:
        return None
    return pack(items[start : None if count == -1 else start + count], op.name, x.dtype)


@simplifies("GatherV2")
def _gather(op: Op, x: Value, indices: Value, _: Value) -> Value | None:
    items = elements(x)
    if items is None or indices.const is None or not indices.host or (indices.const < 0).any():
        return None
    picked = [items[index] for index in indices.const.reshape(-1)]
    return picked[0] if indices.rank == 0 else pack(picked, op.name, x.dtype)


@simplifies("Unpack")
def _unpack(op: Op, x: Value) -> Sequence[Value] | None:
    if x.kind == "Pack" and x.op.attrs["axis"] == op.attrs["axis"]:
        return x.op.inputs
    if x.kind == "Shape":
        sizes = (dim(x.op.inputs[0], value.index, op.name) for value in op.outputs)
        return [build("Cast", size, dtype=x.dtype) for size in sizes]
    return elements(x)


@simplifies("ConcatV2")
def _concat(op: Op, *inputs: Value) -> Value | None:
    items: list[Value] = []
    for part in inputs[:-1]:
        if (found := elements(part)) is None:
            return None
        items += found
    return pack(items, op.name, inputs[0].dtype) if len(items) <= LONGEST_LITERAL else None


@simplifies("ExpandDims", "Reshape", "Squeeze")
def _regroup(op: Op, x: Value, *_: Value) -> Value | None:
    items = [x] if x.rank == 0 and (x.host or x.dtype.startswith("int")) else elements(x)
    if items is None:
        return None
    rank = op.outputs[0].rank
    if len(items) == 1 and (rank == 0 or op.kind == "Squeeze"):
        return items[0]
    return pack(items, op.name, x.dtype) if rank == 1 else None


@simplifies(*_REDUCERS)
def _reduce(op: Op, x: Value, axes: Value) -> Value | None:
    items = elements(x)
    if not items or x.kind != "Pack" or uniform(axes) not in (0, -1):
        return None
    total = reduce(lambda a, b: build(_REDUCERS[op.kind], a, b, name=op.name), items)
    return pack([total], op.name) if op.attrs["keep_dims"] else total


@simplifies(*HOST_SCALAR_OPS, "Cast")
def _one_by_one(op: Op, *inputs: Value) -> Value | None:
    vectors = [elements(x) for x in inputs if x.rank != 0]
    if not any(x.kind == "Pack" for x in inputs) or not all(vectors):
        return None
    count = max(len(vector or ()) for vector in vectors)
    columns = [elements(x) or [x] for x in inputs]
    rows = zip(*(column * (count // len(column)) for column in columns), strict=True)
    return pack([like(op, *row) for row in rows], op.name)
