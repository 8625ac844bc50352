"""Rules that turn TensorArrays and TensorLists into lists.

A TensorArray is a handle and a flow, which orders its uses. Here both are the list, and the flow
is the one that is read, since it follows the writes.
"""

import numpy as np

from torchport.translation.inference import make
from torchport.translation.ir import Op, Value, constant, same, uniform
from torchport.translation.normalize.builder import build, simplifies


def _versions(name: str) -> list[str]:
    return [f"TensorArray{name}{version}" for version in ("", "V2", "V3")]


@simplifies(*_versions(""))
def _new(op: Op, size: Value) -> list[Value]:
    element = op.attrs.get("element_shape")
    shape = None if element is None else (None, *element)
    grows = op.attrs["dynamic_size"]
    items = build("ListNew", size, name=op.name, dtype="list", shape=shape, grows=grows)
    return [items] * len(op.outputs)


@simplifies(*_versions("Read"))
def _read(op: Op, _: Value, index: Value, items: Value) -> Value:
    return _get(op, items, index)


@simplifies(*_versions("Write"))
def _write(op: Op, handle: Value, index: Value, x: Value, items: Value) -> Value:
    return build("ListSet", items, index, x, name=op.name, grows=handle.op.attrs.get("grows", True))


@simplifies(*_versions("Size"))
def _length(op: Op, _: Value, items: Value) -> Value:
    return build("ListLength", items, name=op.name, dtype="int32")


@simplifies(*_versions("Scatter"))
def _scatter(op: Op, _: Value, indices: Value, x: Value, items: Value) -> Value | None:
    is_fresh = items.kind == "ListNew" and _count(indices) is not None
    return _unstack(op, x) if is_fresh else None


@simplifies(*_versions("Gather"))
def _gather(op: Op, handle: Value, indices: Value, items: Value) -> Value:
    stacked, count = _stack(op, items), _count(indices)
    if isinstance(count, Value):
        is_all = count.kind == "ListLength" or same(count, handle.op.inputs[0])
    else:
        is_all = count is not None and count == uniform(handle.op.inputs[0])
    return stacked if is_all else build("GatherV2", stacked, indices, 0, name=op.name, batch_dims=0)


@simplifies(*_versions("Concat"))
def _concat(op: Op, _: Value, items: Value) -> list[Value]:
    shape = items.shape and (None, *items.shape[2:])
    joined = build("ListConcat", items, name=op.name, dtype=op.outputs[0].dtype, shape=shape)
    return [joined, op.outputs[1]]


@simplifies("TensorArrayUnpack")
def _old_unstack(op: Op, _: Value, x: Value, __: Value) -> Value:
    return _unstack(op, x)


@simplifies("TensorArrayPack")
def _old_stack(op: Op, _: Value, items: Value) -> Value:
    return _stack(op, items)


@simplifies("TensorListReserve")
def _reserve(op: Op, _: Value, size: Value) -> Value:
    return make("ListNew", [size], {}, op.name, [("list", None)], op.after).outputs[0]


@simplifies("TensorListSetItem")
def _set(op: Op, items: Value, index: Value, x: Value) -> Value:
    grows = op.attrs.get("resize_if_index_out_of_bounds", False)
    return build("ListSet", items, index, x, name=op.name, grows=grows)


@simplifies("TensorListLength")
def _list_length(op: Op, items: Value) -> Value:
    return build("ListLength", items, name=op.name, dtype="int32")


@simplifies("EmptyTensorList")
def _empty(op: Op, element: Value, _: Value) -> Value:
    return _reserve(op, element, constant(0))


@simplifies("TensorListPushBack")
def _push(op: Op, items: Value, x: Value) -> Value:
    return build("ListSet", items, _list_length(op, items), x, name=op.name, grows=True)


@simplifies("TensorListResize")
def _resize(op: Op, items: Value, size: Value) -> Value:
    return build("ListResize", items, size, name=op.name, shape=items.shape)


@simplifies("TensorListGather")
def _pick(op: Op, items: Value, indices: Value, _: Value) -> Value:
    stacked = build("ListStack", items, name=op.name, dtype=op.outputs[0].dtype)
    return build("GatherV2", stacked, indices, 0, name=op.name, batch_dims=0)


@simplifies("TensorListScatterIntoExistingList")
def _place(op: Op, items: Value, x: Value, indices: Value) -> Value:
    shape = x.shape and (None, *x.shape[1:])
    return build("ListScatter", items, indices, x, name=op.name, shape=shape)


@simplifies("TensorListScatter", "TensorListScatterV2")
def _place_in_new(op: Op, x: Value, indices: Value, _: Value, size: Value | None = None) -> Value:
    count = build("Maximum", size or 0, 0)
    return _place(op, build("ListNew", count, name=op.name, dtype="list"), x, indices)


@simplifies("TensorListSplit")
def _split(op: Op, x: Value, _: Value, lengths: Value) -> Value:
    shape = x.shape and (None, None, *x.shape[1:])
    return build("ListSplit", x, lengths, name=op.name, dtype="list", shape=shape)


@simplifies("TensorListConcat", "TensorListConcatV2")
def _join(op: Op, items: Value, *_: Value) -> list[Value]:
    return _concat(op, items, items)


@simplifies("TensorListGetItem")
def _item(op: Op, items: Value, index: Value, element: Value) -> Value:
    """An item that was never written is zeros, where its shape is known."""
    item = _get(op, items, index)
    if items.kind == "ListUnstack" or element.const is None or (element.const < 0).any():
        return item
    zeros = build("Fill", element, constant(0, item.dtype), name=op.name, dtype=item.dtype)
    return build("OrZeros", item, zeros, name=op.name, shape=zeros.shape)


def _get(op: Op, items: Value, index: Value) -> Value:
    result = op.outputs[0]
    return build("ListGet", items, index, name=op.name, dtype=result.dtype, shape=result.shape)


@simplifies("TensorListFromTensor")
def _unstack(op: Op, x: Value, *_: Value) -> Value:
    return build("ListUnstack", x, name=op.name, dtype="list")


@simplifies("TensorListStack")
def _stack(op: Op, items: Value, *_: Value) -> Value:
    result = op.outputs[0]
    return build("ListStack", items, name=op.name, dtype=result.dtype, shape=result.shape)


def _count(indices: Value) -> Value | int | None:
    """n, if the indices are 0, 1, ..., n - 1."""
    if indices.const is not None:
        is_range = np.array_equal(indices.const, np.arange(indices.const.size))
        return indices.const.size if is_range else None
    if indices.kind == "Range":
        start, stop, step = indices.op.inputs
        return stop if (uniform(start), uniform(step)) == (0, 1) else None
    return None
