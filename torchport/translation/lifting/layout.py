"""Moving changes of layout to the edges of a convolutional stretch.

A lift wraps its layer in two transpositions. Each one that puts the channels last is then pushed
past the operations after it, until it meets the next layer's and the two cancel.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torchport.translation.code import code
from torchport.translation.inference import rewrite, with_inputs
from torchport.translation.ir import Op, Program, Value, constant
from torchport.translation.lifting.context import expression
from torchport.translation.normalize.builder import build, like, simplified
from torchport.translation.normalize.sizes import elements, pack
from torchport.translation.shapes import BROADCASTING, REDUCTIONS, UNARY


def channels_first(x: Value, rank: int) -> Value:
    """`[batch, *space, channels]` as `[batch, channels, *space]`."""
    return build("Transpose", x, _first(rank), shape=(None,) * rank)


def channels_last(x: Value, rank: int) -> Value:
    """The opposite of `channels_first`."""
    return build("Transpose", x, _last(rank), shape=(None,) * rank)


def on_channels(
    run: Callable[[Value], Any], x: Value, result: Value, rank: int, *, is_first: bool = False
) -> Value:
    """What replaces `result`: an expression of `x`, which it gets with its channels first."""
    shape = result.shape or (None,) * rank
    if is_first or rank < 3:
        return expression(run(x), [(result.dtype, shape)], result.op.name)[0]
    moved = (result.dtype, tuple(shape[axis] for axis in _first(rank)))
    return channels_last(expression(run(channels_first(x, rank)), [moved], result.op.name)[0], rank)


def propagate_layout(program: Program) -> Program:
    """Push each transposition to channels-last as far towards the results as it goes."""

    def push(op: Op) -> Sequence[Value]:
        if padded := _padded_later(op):
            return [padded]
        rank = next((x.rank for x in op.inputs if moved_last(x) is not None), None)
        mover = _MOVERS.get(op.kind)
        results = mover(op, rank, *op.inputs) if rank and mover else None
        return simplified(op) if results is None else results

    return rewrite(program, rule=push)


def _padded_later(op: Op) -> Value | None:
    """An input that is padded for the first layer changes its layout before that."""
    if op.kind != "Transpose" or op.name or op.inputs[0].kind != "Pad":
        return None
    pad, axes = op.inputs[0].op, op.inputs[1].const
    if axes is None or (margins := pad.inputs[1].const) is None or len(margins) != len(axes):
        return None
    return like(pad, like(op, pad.inputs[0], op.inputs[1]), constant(margins[axes]))


def _first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def moved_last(x: Value) -> Value | None:
    """The tensor with its channels first, if a lift has put them last to make `x`."""
    if x.kind != "Transpose" or x.op.name or (axes := x.op.inputs[1].const) is None:
        return None
    return x.op.inputs[0] if len(axes) > 2 and axes.tolist() == _last(len(axes)) else None


def _aligned(x: Value, rank: int) -> Value | None:
    """An operand as it broadcasts against channels-first tensors, if that costs nothing."""
    if x.rank == 0 or (x.shape and set(x.shape) == {1} and x.kind in ("Const", "Variable")):
        return x if (x.rank or 0) <= rank else None
    if x.rank == rank and (moved_last(x) is not None or x.kind == "Input"):
        return channels_first(x, rank)
    if x.rank == 1:
        index = (slice(None), *[None] * (rank - 2))
        shape = (*(x.shape or ()), *[1] * (rank - 2))
        return expression(code("{}[{}]", x, index), [(x.dtype, shape)], x.op.name)[0]
    return channels_first(x, rank) if x.rank == rank and x.kind in ("Const", "Variable") else None


def _elementwise(op: Op, rank: int, *inputs: Value) -> Any:
    moved: Any = [_aligned(x, rank) for x in inputs]
    if None in moved or (op.kind == "Dropout" and len(inputs) > 2):
        return None
    if op.kind == "Select" and inputs[0].rank != rank:  # it picks whole rows
        return None
    if op.kind == "If" and any(x.rank != rank for x in inputs[1:]):
        return None
    return [channels_last(like(op, *moved), rank)]


def _concat(op: Op, rank: int, *inputs: Value) -> Any:
    *parts, axis = inputs
    if axis.const is None:
        return None
    moved = like(op, *(channels_first(x, rank) for x in parts), _last(rank)[int(axis.const)])
    return [channels_last(moved, rank)]


def _split(op: Op, rank: int, *inputs: Value) -> Any:
    data, at = (1, 0) if op.kind == "Split" else (0, 2)
    if (axis := inputs[at].const) is None:
        return None
    changed = {data: channels_first(inputs[data], rank), at: constant(_last(rank)[int(axis)])}
    moved = with_inputs(op, [changed.get(i, x) for i, x in enumerate(inputs)], keeps_shapes=False)
    return [channels_last(part, rank) for part in moved.outputs]


def _pad(op: Op, rank: int, x: Value, margins: Value, *rest: Value) -> Any:
    if margins.const is None:
        return None
    moved = like(op, channels_first(x, rank), constant(margins.const[_first(rank)]), *rest)
    return [channels_last(moved, rank)]


def _slice(op: Op, rank: int, x: Value, *bounds: Value) -> Any:
    vectors: Any = [elements(bound) for bound in bounds]
    is_plain = not any(op.attrs.get(f"{k}_mask") for k in ("ellipsis", "new_axis", "shrink_axis"))
    if not is_plain or any(vector is None or len(vector) != rank for vector in vectors):
        return None
    order = _first(rank)
    masks: dict[str, Any] = {
        key: sum((op.attrs[key] >> axis & 1) << place for place, axis in enumerate(order))
        for key in ("begin_mask", "end_mask")
        if key in op.attrs
    }
    moved = [pack([vector[axis] for axis in order], op.name) for vector in vectors]
    return [channels_last(like(op, channels_first(x, rank), *moved, **masks), rank)]


def _reduce(op: Op, rank: int, x: Value, axes: Value) -> Any:
    if axes.const is None:
        return None
    moved = sorted({_last(rank)[axis] for axis in axes.const.reshape(-1)})
    keeps = op.attrs["keep_dims"]
    if not keeps and 1 not in moved and not {*range(2, rank)} <= {*moved}:
        return None
    reduced = like(op, channels_first(x, rank), moved)
    return [channels_last(reduced, rank) if keeps else reduced]


def _squeeze(op: Op, rank: int, x: Value) -> Any:
    moved = sorted({_last(rank)[axis] for axis in op.attrs["squeeze_dims"]})
    if 1 not in moved and not {*range(2, rank)} <= {*moved}:
        return None
    return [like(op, channels_first(x, rank), squeeze_dims=tuple(moved))]


def _move_depth(op: Op, rank: int, x: Value) -> Any:
    if op.attrs.get("data_format", "NHWC") != "NHWC":
        return None
    return [channels_last(like(op, channels_first(x, rank), data_format="NCHW"), rank)]


_FAMILIES: list[tuple[Iterable[str], Callable[..., Any]]] = [
    ([*UNARY, *BROADCASTING, "Dropout", "If", "Select"], _elementwise),
    (["Pad", "PadV2", "MirrorPad"], _pad),
    (["Slice", "StridedSlice"], _slice),
    (["Split", "SplitV"], _split),
    (REDUCTIONS, _reduce),
    (["DepthToSpace", "SpaceToDepth"], _move_depth),
    (["ConcatV2"], _concat),
    (["Squeeze"], _squeeze),
]
_MOVERS = {kind: mover for kinds, mover in _FAMILIES for kind in kinds}
