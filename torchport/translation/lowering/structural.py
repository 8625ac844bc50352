"""The operations that the stages add, and arithmetic on Python's own numbers."""

from typing import Any

from torchport.translation.code import Code, call, code, map_leaves
from torchport.translation.inference import HOST_SCALAR_OPS
from torchport.translation.ir import Op, Value, loop_parts, same, uniform
from torchport.translation.layers import Slot
from torchport.translation.lowering.helpers.lists import or_zeros, resized, scattered
from torchport.translation.lowering.helpers.structural import shared_dropout
from torchport.translation.lowering.operands import native, number, sizes
from torchport.translation.lowering.table import lowers, template

template("ListUnstack", "list({}.unbind())")
template("ListConcat", "torch.cat({})")
template("ListCopy", "list({})")
template("ListLength", "len({})")
template("Silu", "F.silu({})")
template("Training", "self.training")
template("Shape", "{}.shape")
template("Size", "{}.numel()")
template("Rank", "{}.dim()")


def lower_on_host(op: Op) -> Any:
    """The expression for arithmetic whose inputs and result are not tensors."""
    inputs, (result,) = [native(value) for value in op.inputs], op.outputs
    if op.kind == "Pack":
        return inputs
    if op.kind == "Cast":
        kind = "float" if result.is_float else "bool" if result.dtype == "bool" else "int"
        return call(kind, inputs[0])
    return code(HOST_SCALAR_OPS[op.kind], *inputs)


@lowers("Dim")
def dim(op: Op, x: Value) -> Code:
    return code("{}.shape[{}]", x, op.attrs["axis"])


@lowers("ListNew")
def new_list(op: Op, size: Value) -> Code:
    return code("[]") if uniform(size) == 0 else code("[None] * {}", number(size))


@lowers("ListStack")
def stack_list(op: Op, items: Value) -> Code:
    """A loop that stops early, at the longest sequence's end, leaves the last items unwritten."""
    if items.kind == "While":
        parts = loop_parts(items.op)
        new, going = parts.initial[items.index], parts.condition
        if new.kind == "ListNew" and uniform(new.op.inputs[0]) != 0:
            is_filled = going.kind == "Less" and same(going.op.inputs[1], new.op.inputs[0])
            starts = dict(zip(parts.current, map(uniform, parts.initial), strict=True))
            is_filled = is_filled and starts.get(going.op.inputs[0]) == 0
            is_filled = is_filled and parts.next[items.index].kind == "ListSet"
            return call("torch.stack" if is_filled else "ops.stack_written", items)
    is_full = items.kind in ("While", "ListUnstack", "ListSplit") or _is_written(items)
    return call("torch.stack" if is_full else "ops.stack_written", items)


def _is_written(items: Value) -> bool:
    """Whether each of a list's items was set, one by one."""
    indices = set()
    while items.kind == "ListSet":
        indices.add(uniform(items.op.inputs[1]))
        items = items.op.inputs[0]
    size = uniform(items.op.inputs[0]) if items.kind == "ListNew" else None
    return size is not None and size <= len(indices) and indices == set(range(len(indices)))


@lowers("ListScatter")
def scatter_into_list(op: Op, items: Value, indices: Value, rows: Value) -> Code:
    return call(scattered, items, indices, rows)


@lowers("ListResize")
def resize_list(op: Op, items: Value, size: Value) -> Code:
    return call(resized, items, number(size))


@lowers("ListSplit")
def split_into_list(op: Op, x: Value, lengths: Value) -> Code:
    return code("list({}.split({}))", x, sizes(lengths))


@lowers("OrZeros")
def item_or_zeros(op: Op, item: Value, zeros: Value) -> Code:
    return call(or_zeros, item, zeros)


@lowers("ListGet")
def list_item(op: Op, items: Value, index: Value) -> Code:
    return code("{}[{}]", items, number(index))


@lowers("Dropout")
def dropout(op: Op, x: Value, rate: Value, mask_shape: Value | None = None) -> Code:
    """Unless it is `always` on, it follows the module's mode."""
    mode = () if op.attrs.get("always") else (code("self.training"),)
    if mask_shape is None:
        return call("F.dropout", x, number(rate), *mode)
    return call(shared_dropout, x, number(rate), sizes(mask_shape), *mode)


@lowers("Gelu")
def gelu(op: Op, x: Value) -> Code:
    return call("F.gelu", x, approximate="tanh") if op.attrs.get("is_rough") else call("F.gelu", x)


@lowers("Code")
def expression(op: Op, *inputs: Value) -> Any:
    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, Slot):
            return leaf
        return native(inputs[leaf.index]) if leaf.native else inputs[leaf.index]

    return map_leaves(op.attrs["code"], fill)
