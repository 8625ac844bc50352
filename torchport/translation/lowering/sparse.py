"""Ops on sparse tensors, which stay as their indices, values and shape."""

from functools import partial

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import as_tuple, integers, only_set, zeros
from torchport.translation.lowering.operands import sizes
from torchport.translation.lowering.table import lowers, template

template("SparseFillEmptyRows", "ops.fill_empty_rows({0}, {1}, {2}, {3})")
template("SparseReshape", "ops.sparse_reshape({0}, {1}, {2})")


@lowers("SparseTensorDenseAdd")
def add_to_dense(op: Op, indices: Value, values: Value, _: Value, dense: Value) -> Code:
    return call("ops.scatter_nd", dense, indices, values, accumulate=True)


@lowers("SparseReduceSum")
def reduce(op: Op, indices: Value, values: Value, shape: Value, axes: Value) -> Code:
    dense = call("ops.scatter_nd", zeros(sizes(shape), values.dtype), indices, values, True)
    return call(
        "ops.reduce", dense, "sum", integers(axes), **only_set(keepdim=op.attrs["keep_dims"])
    )


def _with_dense(text: str, op: Op, indices: Value, values: Value, shape: Value, x: Value) -> Code:
    picked = code("ops.gather_nd({}.expand({}), {})", x, as_tuple(sizes(shape)), indices)
    return code(text, values, picked)


lowers("SparseDenseCwiseMul")(partial(_with_dense, "{} * {}"))
lowers("SparseDenseCwiseDiv")(partial(_with_dense, "{} / {}"))
