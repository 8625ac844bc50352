"""The ops that came with TensorFlow 2, or that only its functions use."""

from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import is_constant, only_set, zeros
from torchport.translation.lowering.helpers.newer import (
    count_bins,
    scatter_extremes,
    suppress_by_class,
    with_scores,
    with_slice,
)
from torchport.translation.lowering.indexing import strided_index
from torchport.translation.lowering.operands import number, sizes
from torchport.translation.lowering.table import Unsupported, lowers, template

template("Erfinv", "torch.erfinv({})")
template("Ndtri", "torch.special.ndtri({})")
template("Xlog1py", "torch.special.xlog1py({}, {})")
template("BesselI0", "torch.special.i0({})")
template("BesselI1", "torch.special.i1({})")


@lowers("Empty")
def empty(op: Op, shape: Value) -> Code:
    return zeros(sizes(shape), op.outputs[0].dtype)


@lowers("TensorStridedSliceUpdate")
def update_slice(op: Op, x: Value, begin: Value, end: Value, strides: Value, new: Value) -> Code:
    index = strided_index(op, begin, end, strides)
    if any(isinstance(item, slice) and item.step < 0 for item in index):
        raise Unsupported("it steps backwards")
    spelled = (
        call("slice", item.start, item.stop, item.step) if isinstance(item, slice) else item
        for item in index
    )
    return call(with_slice, x, tuple(spelled), new)


@lowers("TensorScatterMax", "TensorScatterMin")
def keep_extremes(op: Op, x: Value, indices: Value, updates: Value) -> Code:
    return call(scatter_extremes, x, indices, updates, f"a{op.kind[-3:].lower()}")


@lowers("DenseBincount")
def count(op: Op, values: Value, size: Value, weights: Value) -> Code:
    counts = call(count_bins, values, number(size), weights)
    return (
        code("({0} != 0).to({1}.dtype)", counts, weights) if op.attrs["binary_output"] else counts
    )


@lowers("NonMaxSuppressionV5")
def suppress(
    op: Op, boxes: Value, scores: Value, limit: Value, overlap: Value, least: Value, sigma: Value
) -> Any:
    if not is_constant(sigma, 0) or op.attrs["pad_to_max_output_size"]:
        raise Unsupported("it is soft or padded")
    chosen = call("ops.non_max_suppression", boxes, scores, *map(number, (limit, overlap, least)))
    return call(with_scores, chosen, scores)


@lowers("CombinedNonMaxSuppression")
def suppress_each_class(op: Op, boxes: Value, scores: Value, *limits: Value) -> Code:
    options = only_set(pad_per_class=op.attrs["pad_per_class"], clip=op.attrs["clip_boxes"])
    return call(suppress_by_class, boxes, scores, *map(number, limits), **options)
