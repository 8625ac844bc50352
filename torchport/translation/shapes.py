"""The shapes of ops' results, as far as they follow from those of their inputs.

A rule gives one shape for all results, or a list of them. It may raise where a rank is unknown.
"""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from torchport.translation.ir import Op, Value
from torchport_compat.graph import Shape

Rule = Callable[..., Any]
Size = int | None

UNARY = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh Cast Ceil Cos Cosh Elu Erf Erfc Exp Expm1 Floor Inv
    IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Neg OnesLike Reciprocal Relu Relu6
    Rint Round Rsqrt Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square StopGradient Tan Tanh
    ZerosLike Gelu Silu FakeQuantWithMinMaxArgs""".split()  # noqa: SIM905
)
BROADCASTING = frozenset(
    """Add AddN Atan2 ClipByValue Div DivNoNan Equal FloorDiv FloorMod Greater GreaterEqual Less
    LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan NotEqual Pow RealDiv SelectV2
    SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlogy""".split()  # noqa: SIM905
)
REDUCTIONS = frozenset({"All", "Any", "Max", "Mean", "Min", "Prod", "Sum"})
_LIKE_FIRST = """After Assign BiasAdd Cumprod Cumsum Dropout FakeQuantWithMinMaxVars LRN LogSoftmax
    MatrixBandPart Reverse ReverseSequence ReverseV2 Softmax""".split()  # noqa: SIM905
_MOST_AXES = 64

RULES: dict[str, Rule] = {}


def merged(first: Sequence[Size] | None, second: Shape) -> Shape:
    """All that two descriptions of one shape say. Where they differ, the first holds."""
    if first is None or second is None or len(first) != len(second):
        return second if first is None else tuple(first)
    return tuple(b if a is None else a for a, b in zip(first, second, strict=True))


def common(first: Shape, second: Shape) -> Shape:
    """What is known of a tensor that has one of two shapes."""
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))


def hint(value: Value) -> Size:
    """What a number is for the declared inputs, if that is known."""
    if value.kind == "Dim":
        shape = value.op.inputs[0].shape
        return shape and shape[value.op.attrs["axis"]]  # type: ignore[return-value]
    return int(value.const) if value.const is not None and value.rank == 0 else None


def hints(value: Value) -> Any:
    """`hint` for each element of a vector, or None if even its length is unknown."""
    if value.const is not None and value.const.size <= _MOST_AXES:
        return value.const.reshape(-1).tolist()
    if value.kind == "Pack" and value.rank == 1:
        return [hint(element) for element in value.op.inputs]
    length = value.shape[0] if value.shape and value.rank == 1 else None
    return None if length is None or length > _MOST_AXES else [None] * length


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def _product(sizes: Sequence[Any]) -> Size:
    return None if None in sizes else math.prod(sizes)


def _sum(sizes: Sequence[Any]) -> Size:
    return None if None in sizes else sum(sizes)


def _without(shape: Any, axes: Sequence[int]) -> Shape:
    dropped = {axis % len(shape) for axis in axes}
    return tuple(size for axis, size in enumerate(shape) if axis not in dropped)


def _with(shape: Any, axis: int, size: Size) -> Shape:
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


def _inserted(shape: Any, axis: int, size: Size) -> Shape:
    axis %= len(shape) + 1
    return (*shape[:axis], size, *shape[axis:])


def _broadcast(*shapes: Any) -> Shape:
    columns = zip_longest(*(reversed(shape) for shape in shapes), fillvalue=1)
    sizes = [max(set(c) - {1, None}, default=None if None in c else 1) for c in columns]
    return tuple(reversed(sizes))


def _in_every_turn(loop: Op, values: Sequence[Value]) -> list[Shape]:
    """The shapes of a loop's variables, without the sizes that change from turn to turn."""
    invariants = loop.attrs.get("invariants", {})
    return [common(x.shape, invariants.get(n, x.shape)) for n, x in enumerate(values)]


_rule(*UNARY, *_LIKE_FIRST)(lambda op, x, *_: x.shape)
_rule(*BROADCASTING)(lambda op, *xs: _broadcast(*(x.shape for x in xs)))
_rule("Dim", "Size", "Rank", "ListLength", "L2Loss", "Training", "Setting")(lambda *_: ())
_rule("Shape")(lambda op, x: (x.rank,))
_rule("Select")(lambda op, _, a, b: merged(a.shape, b.shape))
_rule("If")(lambda op, _, a, b: common(a.shape, b.shape))
_rule("Loop")(lambda op, *initial: _in_every_turn(op, initial))
_rule("While")(lambda op, _, *xs: _in_every_turn(xs[0].op, xs[len(op.outputs) :]))
_rule("Fill", "RandomUniform", "RandomUniformInt", "RandomStandardNormal", "TruncatedNormal")(
    lambda op, shape, *_: tuple(hints(shape))
)
_rule("BroadcastTo")(lambda op, x, shape: tuple(hints(shape)))
_rule("Transpose")(lambda op, x, axes: tuple(x.shape and x.shape[axis] for axis in hints(axes)))
_rule("ExpandDims")(lambda op, x, axis: _inserted(x.shape, hints(axis)[0], 1))
_rule("Pack")(lambda op, x, *rest: _inserted(x.shape, op.attrs.get("axis", 0), len(rest) + 1))
_rule("Unpack")(lambda op, x: _without(x.shape, [op.attrs["axis"]]))
_rule("ArgMax", "ArgMin")(lambda op, x, axis: _without(x.shape, hints(axis)))
_rule("OneHot")(lambda op, x, depth, *_: _inserted(x.shape, op.attrs["axis"], hint(depth)))
_rule("Where")(lambda op, x: (None, x.rank))
_rule("GatherNd")(lambda op, x, at: (*at.shape[:-1], *x.shape[at.shape[-1] :]))
_rule("TopKV2")(lambda op, x, k: _with(x.shape, -1, hint(k)))
_rule("NonMaxSuppression", "NonMaxSuppressionV2", "NonMaxSuppressionV3")(lambda *_: (None,))
_rule("NonMaxSuppressionV5")(lambda *_: [(None,), (None,), ()])
_rule("CombinedNonMaxSuppression")(lambda *_: [(None, None, 4), *[(None, None)] * 2, (None,)])
_rule("Unique", "UniqueWithCounts", "ListDiff")(lambda *_: (None,))
_rule("CropAndResize")(lambda op, x, boxes, _, size: (None, *hints(size), x.shape and x.shape[3]))
_rule("SparseTensorDenseMatMul")(lambda *_: (None, None))
_rule("AudioSpectrogram", "GatherTree")(lambda *_: (None,) * 3)
_rule("Mfcc")(lambda op, *_: (None, None, op.attrs["dct_coefficient_count"]))
_rule("Multinomial")(lambda op, x, count: (x.shape and x.shape[0], hint(count)))
_rule("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits")(
    lambda op, x, _: [(x.shape and x.shape[0],), x.shape]
)
_rule("FusedBatchNorm")(
    lambda op, x, scale, *_: [x.shape or (None,) * len(op.attrs["data_format"]), *[scale.shape] * 2]
)
_rule("ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "ResizeArea")(
    lambda op, x, size: (x.shape and x.shape[0], *hints(size), x.shape and x.shape[3])
)
# A list has the shape of its elements when they are stacked.
_rule("ListUnstack", "ListStack")(lambda op, x: x.shape)
_rule("ListConcat")(lambda op, items: (None, *items.shape[2:]))
_rule("ListGet")(lambda op, items, _: items.shape[1:])
_rule("ListSet")(lambda op, items, _, x: (None, *x.shape))


@_rule("Reshape")
def _reshape(op: Op, x: Value, shape: Value) -> Shape:
    sizes = hints(shape)
    if -1 in sizes:
        whole, rest = _product(x.shape or [None]), _product([s for s in sizes if s != -1])
        sizes[sizes.index(-1)] = whole // rest if whole and rest else None
    return tuple(sizes)


@_rule("Squeeze")
def _squeeze(op: Op, x: Any) -> Shape:
    if axes := op.attrs.get("squeeze_dims"):
        return _without(x.shape, axes)
    return None  # which axes have the size 1 depends on the input


@_rule(*REDUCTIONS)
def _reduce(op: Op, x: Any, axes: Value) -> Shape:
    if not op.attrs.get("keep_dims"):
        return _without(x.shape, hints(axes))
    reduced = {axis % x.rank for axis in hints(axes)}
    return tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape))


@_rule("MatMul", "BatchMatMul")
def _matmul(op: Op, a: Any, b: Any) -> Shape:
    unknown: Any = (None, None) if op.kind == "MatMul" else None
    left, right = a.shape or unknown, b.shape or unknown
    rows = left[-1 if op.attrs.get("transpose_a") or op.attrs.get("adj_x") else -2]
    columns = right[-2 if op.attrs.get("transpose_b") or op.attrs.get("adj_y") else -1]
    return (*(_broadcast(left[:-2], right[:-2]) or ()), rows, columns)


@_rule("ConcatV2")
def _concat(op: Op, *inputs: Any) -> Shape:
    *parts, axis = inputs
    shape = next((part.shape for part in parts if part.shape), None)
    sizes = [part.shape and part.shape[hint(axis)] for part in parts]
    return _with(shape, hints(axis)[0], _sum(sizes))


@_rule("Split")
def _split(op: Op, axis: Value, x: Any) -> Shape:
    size = x.shape[hint(axis)]
    return _with(x.shape, hints(axis)[0], size and size // len(op.outputs))


@_rule("SplitV")
def _split_unevenly(op: Op, x: Value, sizes: Value, axis: Value) -> list[Shape]:
    at, parts = hints(axis)[0], hints(sizes)
    whole, given = x.shape and x.shape[at], _sum([size for size in parts if size != -1])
    rest = whole - given if whole and given is not None else None
    return [_with(x.shape, at, rest if size == -1 else size) for size in parts]


@_rule("GatherV2")
def _gather(op: Op, x: Any, indices: Any, axis: Value) -> Shape:
    at = hints(axis)[0] % x.rank
    return (*x.shape[:at], *indices.shape[op.attrs.get("batch_dims", 0) :], *x.shape[at + 1 :])


@_rule("Tile")
def _tile(op: Op, x: Value, counts: Value) -> Shape:
    return tuple(_product(pair) for pair in zip_longest(hints(counts), x.shape or ()))


@_rule("Pad", "PadV2", "MirrorPad")
def _pad(op: Op, x: Any, margins: Value, *_: Value) -> Shape:
    if margins.const is None:
        return tuple(None for _ in x.shape)
    return tuple(_sum([size, *margins.const[axis].tolist()]) for axis, size in enumerate(x.shape))


@_rule("Range")
def _range(op: Op, *bounds: Value) -> Shape:
    numbers: list[Any] = [None if bound.is_float else hint(bound) for bound in bounds]
    return (None if None in numbers else len(range(*numbers)),)


@_rule("Slice")
def _slice(op: Op, x: Value, begin: Value, size: Value) -> Shape:
    axes = zip_longest(hints(size), hints(begin), x.shape or ())
    return tuple(n if n != -1 else None if None in (at, all) else all - at for n, at, all in axes)


@_rule("StridedSlice")
def _strided_slice(op: Op, x: Any, begin: Value, end: Value, strides: Value) -> Shape:
    entries = list(zip(hints(begin), hints(end), hints(strides), strict=True))
    masks = ("begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask")
    flags = [[op.attrs[mask] >> index & 1 for mask in masks] for index in range(len(entries))]
    rest, shape = list(x.shape), list[Size]()
    for index, (start, stop, step) in enumerate(entries):
        from_start, to_end, is_ellipsis, is_new, is_dropped = flags[index]
        if is_ellipsis:
            count = len(rest) - sum(not later[3] for later in flags[index + 1 :])
            shape, rest = shape + rest[:count], rest[count:]
        elif is_new:
            shape.append(1)
        elif is_dropped:
            rest.pop(0)
        else:
            size = rest.pop(0)
            is_known = None not in (size, step, from_start or start, to_end or stop)
            part = slice(None if from_start else start, None if to_end else stop, step)
            shape.append(len(range(size)[part]) if is_known else None)
    return (*shape, *rest)


@_rule("Conv2D", "Conv3D", "DepthwiseConv2dNative")
def _convolution(op: Op, x: Value, kernel: Any) -> Shape:
    *window, given, made = kernel.shape or (None,) * len(op.attrs["strides"])
    channels = _product([given, made]) if op.kind.startswith("Depthwise") else made
    return _windows(op, x, window, channels)


@_rule("MaxPool", "AvgPool", "MaxPool3D", "AvgPool3D")
def _pool(op: Op, x: Value) -> Shape:
    is_first = op.attrs["data_format"].startswith("NC")
    window = op.attrs["ksize"][2:] if is_first else op.attrs["ksize"][1:-1]
    return _windows(op, x, window, x.shape[1 if is_first else -1] if x.shape else None)


def _windows(op: Op, x: Value, window: Sequence[Size], channels: Size) -> Shape:
    rank, first = len(window) + 2, 2 if op.attrs["data_format"].startswith("NC") else 1
    shape, dilations = x.shape or (None,) * rank, op.attrs.get("dilations") or (1,) * rank
    sizes: list[Size] = []
    for axis, extent in enumerate(window, first):
        size, padding = shape[axis], op.attrs["padding"]
        if size is None or extent is None or padding == "EXPLICIT":
            sizes.append(None)
        else:
            size -= (extent - 1) * dilations[axis] * (padding == "VALID")
            sizes.append(-(-size // op.attrs["strides"][axis]))
    return (shape[0], channels, *sizes) if first == 2 else (shape[0], *sizes, channels)


@_rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def _transposed_convolution(op: Op, shape: Value, kernel: Any, _: Value) -> Shape:
    sizes = hints(shape) or [None] * len(op.attrs["strides"])
    axis = 1 if op.attrs["data_format"].startswith("NC") else -1
    return _with(sizes, axis, kernel.shape and kernel.shape[-2])


@_rule("DepthToSpace", "SpaceToDepth")
def _shuffle(op: Op, x: Value) -> Shape:
    factor = op.attrs["block_size"] ** (1 if op.kind == "DepthToSpace" else -1)
    factors = [factor] * 3
    factors[0 if op.attrs["data_format"].startswith("NC") else 2] = factor**-2
    batch, *sizes = x.shape or (None,) * 4
    return (batch, *(size and round(size * by) for size, by in zip(sizes, factors, strict=True)))


@_rule("SpaceToBatchND", "BatchToSpaceND")
def _space_and_batch(op: Op, x: Any, block: Value, _: Value) -> Shape:
    count = len(hints(block)) + 1
    return (*[None] * count, *x.shape[count:])
