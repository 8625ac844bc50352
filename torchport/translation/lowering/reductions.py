"""Ops that combine the elements along an axis, or within segments."""

from functools import partial

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import (
    cast,
    from_long,
    integers,
    is_constant,
    is_integer,
    method,
    only_set,
)
from torchport.translation.lowering.operands import number, torch_dtype
from torchport.translation.lowering.table import lowers, template

_METHODS = {
    "Sum": "sum",
    "Mean": "mean",
    "Prod": "prod",
    "Max": "amax",
    "Min": "amin",
    "All": "all",
    "Any": "any",
    "EuclideanNorm": "norm",
}
_RUNNING = {"Cumsum": "cumsum", "Cumprod": "cumprod", "CumulativeLogsumexp": "logcumsumexp"}
_SIZED_BY_VALUES = ("Where", "DynamicPartition", "ListDiff", "NonMaxSuppression", "Range")
_SEARCH_DEPTH = 6

template("L2Loss", "({0} ** 2).sum() / 2")


@lowers(*_METHODS)
def reduce(op: Op, x: Value, axes: Value) -> Code:
    name, keep = _METHODS[op.kind], only_set(keepdim=op.attrs.get("keep_dims"))
    dims = [] if axes.const is None else list(dict.fromkeys(axes.const.reshape(-1).tolist()))
    source = method(x, "detach") if name == "norm" else x  # as in TensorFlow 1
    if axes.const is not None and not dims:
        return code("{}", source)
    if x.rank:
        dims = list({dim % x.rank: dim for dim in dims}.values())
    whole = not keep and (len(dims) == x.rank or _is_every_axis(axes, x))
    if (
        not (dims or whole)
        or (name == "prod" and len(dims) > 1 and not whole)
        or (name == "mean" and is_integer(x))
        or (name in ("amax", "amin") and _may_be_empty(x))
    ):
        return call("ops.reduce", source, name, integers(axes), **keep)
    keywords = {} if whole else {"dim": dims[0] if len(dims) == 1 else tuple(dims), **keep}
    return method(source, name, **keywords, **_own_type(x, name))


@lowers(*_RUNNING)
def accumulate(op: Op, x: Value, axis: Value) -> Code:
    name = _RUNNING[op.kind]
    if options := only_set(exclusive=op.attrs["exclusive"], reverse=op.attrs["reverse"]):
        return call("ops.accumulate", x, name, number(axis), **options)
    return method(x, name, dim=number(axis), **_own_type(x, name))


@lowers("ArgMax", "ArgMin")
def find_extreme(op: Op, x: Value, axis: Value) -> Code:
    values = cast(x, "int32") if x.dtype == "bool" else x
    return from_long(method(values, op.kind.lower(), dim=number(axis)), op.outputs[0].dtype)


@lowers("TopK", "TopKV2")
def top_k(op: Op, x: Value, k: Value | None = None) -> Code:
    return call("ops.top_k", x, op.attrs["k"] if k is None else number(k))


@lowers("InTopK", "InTopKV2")
def in_top_k(op: Op, predictions: Value, targets: Value, k: Value | None = None) -> Code:
    return call("ops.in_top_k", predictions, targets, op.attrs["k"] if k is None else number(k))


@lowers("NthElement")
def nth_element(op: Op, x: Value, n: Value) -> Code:
    return call("ops.nth_element", x, number(n), **only_set(reverse=op.attrs["reverse"]))


@lowers("Bincount")
def bincount(op: Op, x: Value, size: Value, weights: Value) -> Code:
    return call("ops.bincount", x, number(size), weights)


def _segments(how: str, op: Op, x: Value | Code, ids: Value, *count: Value) -> Code:
    return call("ops.segment_reduce", x, ids, how, *map(number, count))


def _sparse_segments(how: str, op: Op, x: Value, rows: Value, ids: Value, *count: Value) -> Code:
    return _segments(how, op, method(x, "index_select", 0, rows), ids, *count)


for _kind in ("Sum", "Prod", "Max", "Min"):
    lowers(f"Segment{_kind}", f"UnsortedSegment{_kind}")(partial(_segments, _METHODS[_kind]))
lowers("SegmentMean")(partial(_segments, "mean"))
for _kind in ("Sum", "Mean", "SqrtN"):
    _names = f"SparseSegment{_kind}", f"SparseSegment{_kind}WithNumSegments"
    lowers(*_names)(partial(_sparse_segments, _kind.lower()))


def _own_type(x: Value, name: str) -> dict[str, Code]:
    """torch would widen integers to int64."""
    widens = name.endswith(("sum", "prod")) and is_integer(x) and x.dtype != "int64"
    return {"dtype": torch_dtype(x.dtype)} if widens else {}


def _is_every_axis(axes: Value, x: Value) -> bool:
    """Whether this is `range(rank(x))`, by which a tensor of unknown rank is reduced whole."""
    if axes.kind != "Range":
        return False
    start, stop, step = axes.op.inputs
    if stop.kind == "Dim" and stop.op.inputs[0].kind == "Shape":
        stop = stop.op.inputs[0]
    is_rank = stop.kind in ("Rank", "Shape") and stop.op.inputs[0] is x
    return is_rank and is_constant(start, 0) and is_constant(step, 1)


def _may_be_empty(x: Value) -> bool:
    """torch's `amax` refuses an empty axis. It reads better, so it stays where none is in sight."""
    values = {x}
    for _ in range(_SEARCH_DEPTH):
        if any(v.kind.startswith(_SIZED_BY_VALUES) or 0 in (v.shape or ()) for v in values):
            return True
        values = {source for value in values for source in value.op.inputs if source.rank != 0}
    return False
