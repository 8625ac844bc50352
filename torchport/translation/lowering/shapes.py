"""Ops that change a tensor's shape, or join, cut, repeat and pad tensors."""

from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import (
    as_tuple,
    from_long,
    integers,
    is_constant,
    method,
    only_set,
    pairs,
    placed,
    spread,
    zeros,
)
from torchport.translation.lowering.operands import number, operand, sizes, static
from torchport.translation.lowering.table import lowers, template

template("StopGradient", "{0}.detach()")
template("DeepCopy", "{0}.clone()")
template("ZerosLike", "torch.zeros_like({0})")
template("OnesLike", "torch.ones_like({0})")
template("BroadcastGradientArgs", "ops.broadcast_axes({0}, {1})")


@lowers("Reshape")
def reshape(op: Op, x: Value, shape: Value) -> Code:
    wanted = shape.op.inputs if shape.kind == "Pack" and (x.rank or 0) > 1 else ()
    # torch's reshape cannot find the -1 of an empty batch.
    if len(wanted) == 2 and _is_batch_of(wanted[0], x) and is_constant(wanted[1], -1):
        return method(x, "flatten", 1)
    return method(x, "reshape", *spread(integers(shape)))


@lowers("ExpandDims")
def expand_dims(op: Op, x: Value, axis: Value) -> Code:
    return method(x, "unsqueeze", number(axis))


@lowers("Squeeze")
def squeeze(op: Op, x: Value) -> Code:
    return method(x, "squeeze", *op.attrs["squeeze_dims"])


@lowers("Transpose", "ConjugateTranspose")
def transpose(op: Op, x: Value, order: Value) -> Code:
    source = x if op.kind == "Transpose" else call("torch.conj_physical", x)
    if order.const is not None:
        moved = [axis for axis, old in enumerate(order.const.tolist()) if axis != old]
        if order.const.size == len(moved) == 2:
            return code("{}.T", source)
        if len(moved) == 2:
            return method(source, "transpose", *moved)
    return method(source, "permute", *spread(sizes(order)))


@lowers("ConcatV2")
def concatenate(op: Op, *inputs: Value) -> Code:
    return call("torch.cat", list(inputs[:-1]), **only_set(dim=number(inputs[-1])))


@lowers("Pack")
def stack(op: Op, *parts: Value) -> Code:
    return call("torch.stack", list(parts), **only_set(dim=op.attrs.get("axis")))


@lowers("Unpack")
def unstack(op: Op, x: Value) -> Code:
    if len(op.outputs) == 1:
        return method(x, "squeeze", op.attrs["axis"])
    return method(x, "unbind", **only_set(dim=op.attrs["axis"]))


@lowers("Split")
def split_evenly(op: Op, axis: Value, x: Value) -> Code:
    if len(op.outputs) == 1:
        return code("{}", x)
    return method(x, "chunk", len(op.outputs), **only_set(dim=number(axis)))


@lowers("SplitV")
def split(op: Op, x: Value, lengths: Value, axis: Value) -> Code:
    if len(op.outputs) == 1:
        return code("{}", x)
    if lengths.const is None or (lengths.const < 0).any():
        return call("ops.split", x, sizes(lengths), dim=number(axis))
    return method(x, "split", sizes(lengths), **only_set(dim=number(axis)))


@lowers("Tile")
def tile(op: Op, x: Value, repeats: Value) -> Code:
    return method(x, "repeat", *spread(sizes(repeats)))


@lowers("BroadcastTo")
def broadcast(op: Op, x: Value, shape: Value) -> Code:
    return method(x, "expand", *spread(sizes(shape)))


@lowers("BroadcastArgs")
def broadcast_shapes(op: Op, first: Value, second: Value) -> Code:
    shape = call("torch.broadcast_shapes", sizes(first), sizes(second))
    return call("torch.tensor", shape, **placed(first.dtype))


@lowers("InvertPermutation")
def invert_permutation(op: Op, order: Value) -> Code:
    return from_long(method(order, "argsort"), order.dtype)


@lowers("Pad", "PadV2")
def pad(op: Op, x: Value, paddings: Value, value: Value | None = None) -> Code:
    margins = pairs(paddings)
    fill = {} if value is None or is_constant(value, 0) else {"value": operand(value)}
    is_spelled_out = isinstance(margins, list) and all(isinstance(m, tuple) for m in margins)
    if not is_spelled_out or (value is not None and not value.host):
        return call("ops.pad", x, margins, **fill)
    while margins and margins[0] == (0, 0):
        margins = margins[1:]
    return call("F.pad", x, tuple(amount for pair in margins[::-1] for amount in pair), **fill)


@lowers("MirrorPad")
def mirror_pad(op: Op, x: Value, paddings: Value) -> Code:
    symmetric = op.attrs["mode"] == "SYMMETRIC"
    return call("ops.mirror_pad", x, pairs(paddings), **only_set(repeat_edge=symmetric))


@lowers("ReverseV2")
def reverse(op: Op, x: Value, axes: Value) -> Code:
    return method(x, "flip", *spread(integers(axes)))


@lowers("Reverse")
def reverse_flagged(op: Op, x: Value, flags: Value) -> Code:
    return method(x, "flip", *spread([axis for axis, flag in enumerate(static(flags)) if flag]))


@lowers("ReverseSequence")
def reverse_sequence(op: Op, x: Value, lengths: Value) -> Code:
    axes = {"time_dim": op.attrs["seq_dim"], "batch_dim": op.attrs["batch_dim"]}
    return call("ops.reverse_sequence", x, lengths, **({} if [*axes.values()] == [1, 0] else axes))


@lowers("Roll")
def roll(op: Op, x: Value, shifts: Value, axes: Value) -> Code:
    return method(x, "roll", as_tuple(integers(shifts)), dims=as_tuple(integers(axes)))


@lowers("Fill")
def fill(op: Op, shape: Value, value: Value) -> Code:
    size = [number(shape)] if shape.rank == 0 else sizes(shape)
    if is_constant(value, 0):
        return zeros(size, value.dtype)
    if is_constant(value, 1):
        return call("torch.ones", *spread(size), **placed(value.dtype))
    if value.host:
        implied = "float32" if value.const is not None else ""
        return call("torch.full", as_tuple(size), operand(value), **placed(value.dtype, implied))
    return method(value, "expand", *spread(size))


@lowers("Range")
def arange(op: Op, start: Value, stop: Value, step: Value) -> Code:
    bounds: list[Any] = [number(start), number(stop), number(step)]
    if is_constant(step, 1):
        bounds = bounds[1:2] if is_constant(start, 0) else bounds[:2]
    return call("torch.arange", *bounds, **placed(op.outputs[0].dtype, "int64"))


@lowers("LinSpace")
def linspace(op: Op, start: Value, stop: Value, count: Value) -> Code:
    return call("torch.linspace", *map(number, (start, stop, count)), **placed(start.dtype))


def _is_batch_of(size: Value, x: Value) -> bool:
    return size.kind == "Dim" and size.op.inputs[0] is x and size.op.attrs["axis"] == 0
