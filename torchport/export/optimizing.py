"""Simplifying a graph with those of ONNX Script's rewrites that keep its results.

Its stock optimizer also has rules that do not:

- It takes any constant near 0 or 1 for that number, and so drops the epsilon of `log(x + 1e-10)`.
- It merges two clips, or a clip and a ReLU, even if their ranges do not meet.
- It replaces a scatter to every row by the updates, even if those are to be added.
- It drops the reshapes around a matrix product if only the outer shapes fit.
- It splits an odd axis at the wrong place.

So the rules are listed here, and one that a later release adds is not used until it has been read.
"""

import sys
from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes import common as passes
from onnxscript.rewriter import RewritePass, RewriteRule
from onnxscript.rewriter.pattern import Constant
from onnxscript.rewriter.rules import common as stock

# Without limits, so that masks, zero biases and rearranged kernels of any size are folded in.
_LIMITS: dict[str, Any] = {"input_size_limit": sys.maxsize, "output_size_limit": sys.maxsize}
_ROUNDS = 2


def _neutral(kind: str, number: int) -> RewriteRule:
    """The rule that drops an operator whose second operand is exactly `number`."""
    return RewriteRule(
        lambda op, x: getattr(op, kind)(x, Constant(number, rel_tol=0, abs_tol=0)),
        lambda op, x: op.Identity(x),
    )


# Constant folding takes a sum of sizes and integers for a size, and drops its Abs.
_SPELL_OUT_ABS = RewriteRule(
    lambda op, x: op.Abs(x),
    lambda op, x: op.Max(x, op.Neg(x)),
    lambda context, x: x.dtype == ir.DataType.INT64,
)
_RULES = (
    *_neutral("Add", 0).commute(),
    *_neutral("Mul", 1).commute(),
    _neutral("Sub", 0),
    _neutral("Div", 1),
    stock.cast_constant_of_shape_rule,
    stock.cast_constant_of_shape_without_value_rule,
    stock.collapse_slice_rule,
    stock.collapse_slice2_rule,
    stock.materialize_reshape_shape_rule,
    stock.successive_clip_relu_rule,
    stock.successive_relu_rule,
    stock.reshape_reshape_rule,
    stock.no_op_transpose_rule,
    stock.transpose_transpose_rule,
    stock.unsqueeze_unsqueeze_rule,
    stock.squeeze_reshape_1d_rule,
    stock.no_op_dynamic_scatter_nd_rule,
    stock.normalize_pad_format_conv_rule,
    stock.fuse_pad_into_conv_rule,
    stock.fuse_batchnorm_into_conv_rule,
    stock.fuse_batchnorm_into_conv_transpose_rule,
    stock.fuse_batchnorm_into_gemm_rule,
    stock.remove_optional_bias_from_conv_rule,
    stock.remove_optional_bias_from_conv_transpose_rule,
    stock.remove_optional_bias_from_gemm_rule,
)


def optimize(model: ir.Model) -> None:
    """Simplify a model in place, and compute in advance all that depends on the weights alone."""
    onnxscript.optimizer.inline(model)
    RewritePass([_SPELL_OUT_ABS])(model)
    onnxscript.optimizer.fold_constants(
        model, should_fold=lambda node: node.op_type == "ConstantOfShape" or None, **_LIMITS
    )
    for _ in range(_ROUNDS):
        onnxscript.optimizer.fold_constants(model, onnx_shape_inference=True, **_LIMITS)
        RewritePass(_RULES)(model)
        passes.RemoveUnusedNodesPass()(model)
    ir.passes.Sequential(
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.LiftSubgraphInitializersToMainGraphPass(),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)
    # These leave the constants that a branch or a loop no longer reads.
    read = {value for node in model.graph.all_nodes() for value in node.inputs}
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if value not in read and not value.is_graph_output():
                del graph.initializers[name]
