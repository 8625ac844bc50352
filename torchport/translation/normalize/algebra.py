"""Rules that drop what does nothing, and give ops that do the same one name."""

from collections.abc import Sequence

from torchport.translation.inference import make
from torchport.translation.ir import Op, Value, constant, same, uniform
from torchport.translation.normalize.builder import build, like, simplified, simplifies
from torchport.translation.normalize.sizes import elements, is_shape_of, is_size_of

_RENAMED = {
    "AddV2": "Add",
    "BatchMatMulV2": "BatchMatMul",
    "BatchMatMulV3": "BatchMatMul",
    "MatrixDiagV3": "MatrixDiagV2",  # they differ only for bands, which are refused
    "MatrixDiagPartV3": "MatrixDiagPartV2",
    "MatrixSetDiagV3": "MatrixSetDiagV2",
    "FusedBatchNormV2": "FusedBatchNorm",
    "FusedBatchNormV3": "FusedBatchNorm",
}
_MIRRORED = {
    "Equal": "Equal",
    "NotEqual": "NotEqual",
    "Less": "Greater",
    "LessEqual": "GreaterEqual",
    "Greater": "Less",
    "GreaterEqual": "LessEqual",
}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "RealDiv": 1, "LogicalAnd": True, "LogicalOr": False}


@simplifies(*_RENAMED)
def _rename(op: Op, *inputs: Value) -> Sequence[Value]:
    types = [(value.dtype, value.shape) for value in op.outputs]
    return simplified(make(_RENAMED[op.kind], inputs, op.attrs, op.name, types))


@simplifies("Div")
def _divide(op: Op, a: Value, b: Value) -> Value | None:
    return like(op, a, b, kind="RealDiv") if a.is_float else None


@simplifies("BiasAdd", "BiasAddV1")
def _bias_add(op: Op, x: Value, bias: Value) -> Value | None:
    is_last = op.attrs.get("data_format", "NHWC") == "NHWC" or x.rank == 2
    return like(op, x, bias, kind="Add") if is_last else None


@simplifies("Concat")
def _old_concat(op: Op, axis: Value, *parts: Value) -> Value:
    return like(op, *parts, axis, kind="ConcatV2")


@simplifies("Gather", "ResourceGather")
def _old_gather(op: Op, x: Value, indices: Value) -> Value:
    count = op.attrs.get("batch_dims", 0)
    return like(op, x, indices, count, kind="GatherV2", batch_dims=count)


@simplifies(*_NEUTRAL)
def _neutral(op: Op, a: Value, b: Value) -> Value | None:
    def is_neutral(value: Value) -> bool:
        return value.rank == 0 and uniform(value) == _NEUTRAL[op.kind]

    if is_neutral(b):
        return a
    return b if is_neutral(a) and op.kind not in ("Sub", "RealDiv") else None


@simplifies("Sub")
def _complement_twice(op: Op, a: Value, b: Value) -> Value | None:
    """Dropout turns a rate into the share that is kept, and often back."""
    is_twice = b.kind == "Sub" and b.host and uniform(a) == 1 and same(a, b.op.inputs[0])
    return b.op.inputs[1] if is_twice else None


@simplifies("Maximum", "Minimum", "LogicalAnd", "LogicalOr")
def _idempotent(op: Op, a: Value, b: Value) -> Value | None:
    return a if same(a, b) else None


@simplifies("Minimum")
def _bounded_twice(op: Op, a: Value, b: Value) -> Value | None:
    """`dynamic_rnn` bounds its turns by `min(n, max(1, n))`, or by `min(n, min(n, longest))`."""
    if a.rank != 0 or b.rank != 0 or a.is_float or not any(same(a, x) for x in b.op.inputs):
        return None
    return {"Maximum": a, "Minimum": b}.get(b.kind)


@simplifies("LogicalAnd")
def _two_bounds(op: Op, a: Value, b: Value) -> Value | None:
    if a.kind == b.kind == "Less" and a.op.inputs[0] is b.op.inputs[0] and a.op.inputs[0].host:
        bound = build("Minimum", a.op.inputs[1], b.op.inputs[1], name=op.name)
        return like(a.op, a.op.inputs[0], bound)
    return None


@simplifies(*_MIRRORED)
def _constant_last(op: Op, a: Value, b: Value) -> Value | None:
    is_backwards = a.const is not None and b.const is None
    return like(op, b, a, kind=_MIRRORED[op.kind]) if is_backwards else None


@simplifies("Cast")
def _cast(op: Op, x: Value) -> Value | None:
    if x.kind == "Cast" and x.op.inputs[0].dtype == op.outputs[0].dtype == "bool":
        return x.op.inputs[0]
    return x if x.dtype == op.outputs[0].dtype else None


@simplifies("ToBool")
def _truth(op: Op, x: Value) -> Value | None:
    return like(op, x, kind="Cast") if x.rank == 0 and x.dtype != "string" else None


@simplifies("AddN")
def _sum_of_one(op: Op, *terms: Value) -> Value | None:
    return terms[0] if len(terms) == 1 else None


@simplifies("If")
def _branch(op: Op, condition: Value, then: Value, otherwise: Value) -> Value | None:
    if condition.const is not None:
        return then if condition.const.all() else otherwise
    if condition.kind == "LogicalNot":
        return like(op, condition.op.inputs[0], otherwise, then)
    if then.kind == "If" and then.op.inputs[0] is condition:
        return like(op, condition, then.op.inputs[1], otherwise)
    if otherwise.kind == "If" and otherwise.op.inputs[0] is condition:
        return like(op, condition, then, otherwise.op.inputs[2])
    if then.dtype == "bool" and then.rank == 0 and (uniform(then), uniform(otherwise)) == (1, 0):
        return condition
    return then if same(then, otherwise) else None


@simplifies("Select", "SelectV2")
def _select(op: Op, condition: Value, a: Value, b: Value) -> Value | None:
    is_whole = op.kind == "Select" or a.rank == b.rank == 0
    if is_whole and condition.host and condition.rank == 0:
        return like(op, condition, a, b, kind="If")
    return None


@simplifies("Transpose")
def _transpose(op: Op, x: Value, axes: Value) -> Value | None:
    if axes.const is None:
        return None
    order = axes.const.tolist()
    if order == list(range(len(order))):
        return x
    if x.kind == "Transpose" and (first := x.op.inputs[1].const) is not None:
        return like(op, x.op.inputs[0], first[order].tolist())
    return None


@simplifies("Reshape")
def _reshape(op: Op, x: Value, shape: Value) -> Value | None:
    if is_shape_of(shape, x):
        return x
    sizes = elements(shape) or []
    is_rest = len(sizes) == x.rank == 2 and uniform(sizes[0]) == -1 and is_size_of(sizes[1], x, 1)
    if is_rest or len(sizes) == x.rank == 1:
        return x
    if x.kind in ("Reshape", "ExpandDims", "Squeeze"):
        return like(op, x.op.inputs[0], shape)
    # TensorFlow 1 flattens all axes but the last around a softmax.
    if x.kind in ("Softmax", "LogSoftmax") and x.op.inputs[0].kind == "Reshape":
        whole, flat = x.op.inputs[0].op.inputs
        flat_sizes = elements(flat)
        keeps_last = flat_sizes and sizes and same(flat_sizes[-1], sizes[-1])
        if keeps_last and is_shape_of(shape, whole, trust_hints=True):
            return like(x.op, whole)
    return None


@simplifies("ConcatV2")
def _concat(op: Op, *inputs: Value) -> Value | None:
    return inputs[0] if len(inputs) == 2 else None


@simplifies("IsVariableInitialized", "VarIsInitializedOp")
def _is_initialized(op: Op, _: Value) -> Value:
    return constant(True)
