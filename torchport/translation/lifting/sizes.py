"""A size that an input has too is asked of that input, so that the source asks once."""

from collections.abc import Sequence

from torchport.translation.inference import rewrite
from torchport.translation.ir import Op, Program, Value, uniform
from torchport.translation.normalize.builder import simplified
from torchport.translation.normalize.sizes import dim
from torchport.translation.normalize.tidying import merge_twins
from torchport.translation.shapes import BROADCASTING, UNARY

Axis = tuple[Value, int]

_LIKE_FIRST = frozenset({*UNARY, "Dropout", "LogSoftmax", "Softmax"})
_KEEP_BATCH = ("nn.Conv", "nn.MaxPool", "nn.AvgPool", "nn.Flatten", "torch.nn.ZeroPad")
_KEEP_LEADING = ("nn.Dense",)
_KEEP_ALL = (
    "nn.BatchNorm",
    *(f"torch.nn.{kind}" for kind in ("Dropout", "Embedding", "GroupNorm", "LayerNorm", "PReLU")),
)


def trace_sizes(program: Program) -> Program:
    """The program, with `x.shape[0]` read as early as it is known."""
    if not any(op.kind == "Dim" for op in program.ops):
        return program
    origins: dict[Value, list[Axis]] = {}

    def axes(x: Value) -> list[Axis]:
        return origins.get(x) or [(x, axis) for axis in range(x.rank or 0)]

    def trace(op: Op) -> Sequence[Value]:
        if op.kind == "Dim" and 0 <= op.attrs["axis"] < (op.inputs[0].rank or 0):
            x, axis = axes(op.inputs[0])[op.attrs["axis"]]
            return [dim(x, axis)] if x.kind == "Input" else simplified(op)
        if len(op.outputs) == 1 and op.inputs and (result := op.outputs[0]).rank:
            kept = _kept(op, [axes(x) for x in op.inputs])
            origins[result] = [
                known or own
                for known, own in zip([*kept, *[None] * result.rank], axes(result), strict=False)
            ]
        return simplified(op)

    return merge_twins(rewrite(program, rule=trace))


def _kept(op: Op, inputs: Sequence[list[Axis]]) -> Sequence[Axis | None]:
    """Where each of the result's first axes has its size from, or None."""
    x, rank = inputs[0], op.outputs[0].rank or 0
    if op.inputs[0].rank is None:
        return ()
    if op.kind in _LIKE_FIRST:
        return x
    if op.kind in BROADCASTING and all(value.rank is not None for value in op.inputs):
        columns = zip(
            *(_spanned(v, a, rank) for v, a in zip(op.inputs, inputs, strict=True)), strict=True
        )
        return [
            found.pop() if len(found := {*column} - {None}) == 1 else None for column in columns
        ]
    if op.kind == "Transpose" and op.inputs[1].const is not None:
        return [x[axis] for axis in op.inputs[1].const.tolist()]
    if op.kind == "ExpandDims" and (added := uniform(op.inputs[1])) is not None:
        return [*x[: added % rank], None, *x[added % rank :]]
    if op.kind == "Squeeze" and x and op.attrs["squeeze_dims"]:
        dropped = {axis % len(x) for axis in op.attrs["squeeze_dims"]}
        return [origin for axis, origin in enumerate(x) if axis not in dropped]
    if op.kind == "Pad" and op.inputs[1].const is not None:
        margins = zip(x, op.inputs[1].const, strict=False)
        return [None if margin.any() else origin for origin, margin in margins]
    made = op.attrs["layers"][0].constructor.template if op.attrs.get("layers") else ""
    if made.startswith(_KEEP_ALL):
        return x
    return (
        x[:-1] if made.startswith(_KEEP_LEADING) else x[:1] if made.startswith(_KEEP_BATCH) else ()
    )


def _spanned(value: Value, axes: Sequence[Axis], rank: int) -> list[Axis | None]:
    """An operand's axes as they broadcast. None is one that surely has the size 1."""
    is_stored = value.kind in ("Const", "Variable")
    sizes = zip(axes, value.shape or (), strict=True)
    own = [None if is_stored and size == 1 else axis for axis, size in sizes]
    return [*[None] * (rank - len(own)), *own][-rank:]
