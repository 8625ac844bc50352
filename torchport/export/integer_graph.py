"""Rewriting a quantized graph so that ONNX Runtime runs its products in integer kernels.

A product whose result goes straight into a quantizer keeps the usual form, between
DequantizeLinear and QuantizeLinear, which runtimes fuse. Any other is spelled out as MatMulInteger
or ConvInteger. Left alone, it would run in floats, and convert its weights at every call.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from torchport.export import patches
from torchport.export.opsets import constant, replace_node
from torchport.export.quantizers import OVERFLOWS

Array = np.ndarray[Any, Any]

_WEIGHTED = ("Conv", "ConvTranspose", "Gemm")
# Operators that ONNX Runtime moves quantizers across.
_MOVES = ("MaxPool", "Relu", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class _Weight:
    """A stored weight. `scale` and `zero` are scalars, or have an entry for each output."""

    codes: Array
    scale: Array
    zero: Array
    overflows: bool
    is_transposed: bool = False  # to [inputs, outputs]

    @classmethod
    def behind(cls, value: ir.Value | None) -> "_Weight | None":
        node = _producer(value, "Transpose", "DequantizeLinear")
        is_transposed = node is not None and node.op_type == "Transpose"
        if node is not None and is_transposed:
            if list(node.attributes.get_ints("perm") or ()) != [1, 0]:
                return None
            node = _producer(node.inputs[0], "DequantizeLinear")
        if node is None:
            return None
        codes, scale, zero = map(_array, node.inputs)
        if codes is None or scale is None or zero is None or codes.dtype != np.int8:
            return None
        return cls(codes, scale, zero, OVERFLOWS in node.metadata_props, is_transposed)

    def stored(self, tape: ir.tape.Tape, *, transposed: bool, unsigned: bool) -> list[ir.Value]:
        """Its codes and its zero. The runtime makes unsigned ones once, as it loads the file."""
        codes = constant(tape, self.codes.T.copy() if transposed else self.codes, np.int8)
        if not unsigned:
            return [codes, constant(tape, self.zero, np.int8)]
        wide = tape.op("Cast", [codes], {"to": ir.DataType.INT32})
        shifted = tape.op("Add", [wide, constant(tape, 128, np.int32)])
        zero = constant(tape, self.zero.astype(np.int32) + 128, np.uint8)
        return [tape.op("Cast", [shifted], {"to": ir.DataType.UINT8}), zero]


def use_integer_kernels(model: ir.Model) -> int:
    """Rewrite `model` in place, and return how many of its operators have int8 weights."""
    count = 0
    for node in list(model.graph.all_nodes()):
        if node.op_type == "MaxPool":
            _pool_codes(node)
        is_lookup = node.op_type == "Gather"
        if not is_lookup and node.op_type not in ("Conv", "Gemm", "MatMul"):
            continue
        if weight := _Weight.behind(node.inputs[0 if is_lookup else 1]):
            count += 1
            if node.op_type == "Conv":
                _fold_batch_norm(node, weight)
            (_look_up_first if is_lookup else _multiply_integers)(node, weight)
    for node in list(model.graph.all_nodes()):
        if _is_activation(node) and _misleads_runtime(node):
            _spell_out(node)
        elif node.op_type == "DequantizeLinear":
            _keep_both_roundings(node)
            _unshare_zero(node)
    if count:
        passes.RemoveUnusedNodesPass()(model)
        passes.LiftConstantsToInitializersPass(size_limit=0)(model)
    return count


def _pool_codes(pool: ir.Node) -> None:
    """Take the maximum of the codes, which is the code of the maximum."""
    source = _producer(pool.inputs[0], "DequantizeLinear")
    if source is not None and not any(indices.uses() for indices in pool.outputs[1:]):
        tape = ir.tape.Tape()
        pooled = tape.op("MaxPool", source.inputs[:1], dict(pool.attributes))
        tape.op("DequantizeLinear", [pooled, *source.inputs[1:]])
        replace_node(pool, tape)


def _keep_both_roundings(dequantize: ir.Node) -> None:
    """ONNX Runtime would merge two quantizers in a row into one that rounds like neither."""
    quantize = _producer(dequantize.inputs[0], "QuantizeLinear")
    zero = _array(dequantize.inputs[2])
    if quantize is not None and zero is not None and _is_rounded_again(dequantize):
        tape, limits = ir.tape.Tape(), np.iinfo(zero.dtype)
        bounds = [constant(tape, bound, zero.dtype) for bound in (limits.min, limits.max)]
        dequantize.replace_input_with(0, tape.op("Clip", [quantize.outputs[0], *bounds]))
        dequantize.prepend(tape.nodes)


def _is_activation(node: ir.Node) -> bool:
    return node.op_type == "DequantizeLinear" and _array(node.inputs[0]) is None


def _misleads_runtime(node: ir.Node) -> bool:
    """Whether ONNX Runtime must not see that this result has been quantized.

    It would round the float weights of a layer that takes it, and it aborts if a loop does.
    """
    return any(
        after.graph is not node.graph
        or (after.op_type in _WEIGHTED and _array(after.inputs[1]) is not None)
        or (after.op_type in _MOVES and _misleads_runtime(after))
        for after in node.outputs[0].consumers()
    )


def _spell_out(dequantize: ir.Node) -> None:
    tape, (codes, scale, zero) = ir.tape.Tape(), dequantize.inputs
    floats = [tape.op("Cast", [value], {"to": ir.DataType.FLOAT}) for value in (codes, zero)]
    tape.op("Mul", [tape.op("Sub", floats), scale])
    replace_node(dequantize, tape)


def _unshare_zero(dequantize: ir.Node) -> None:
    """ONNX Runtime's switch for exact sums cannot load weights that share their zero."""
    codes, _, zero = map(_array, dequantize.inputs)
    if codes is not None and zero is not None:
        tape = ir.tape.Tape()
        dequantize.replace_input_with(2, constant(tape, zero, zero.dtype))
        dequantize.prepend(tape.nodes)


def _is_rounded_again(node: ir.Node) -> bool:
    return any(
        after.op_type == "QuantizeLinear" or (after.op_type in _MOVES and _is_rounded_again(after))
        for after in node.outputs[0].consumers()
    )


def _fold_batch_norm(conv: ir.Node, weight: _Weight) -> None:
    """Turn `norm(conv / s + bias)` into a bias. The weights were scaled by `s` before rounding."""
    channels, axes = len(weight.codes), weight.codes.ndim - 2
    factor, bias, value = np.ones(channels), _bias(conv), conv.outputs[0]
    chain = []
    while bias is not None and (node := _only_consumer(value)) and node.inputs[0] is value:
        arrays = [array for array in map(_array, node.inputs[1:]) if array is not None]
        if not arrays or len(arrays) < len(node.inputs) - 1:
            return
        chain.append(node)
        value = node.outputs[0]
        if node.op_type == "BatchNormalization":
            gamma, beta, mean, variance = (array.astype(np.float64) for array in arrays)
            gain = gamma / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
            is_zero = (weight.zero == weight.codes.reshape(channels, -1).T).all(0)
            if np.allclose((factor * gain)[~is_zero], 1, rtol=1e-5):
                tape = ir.tape.Tape()
                folded = constant(tape, (bias - mean) * gain + beta, np.float32)
                conv.prepend(tape.nodes)
                conv.resize_inputs(3)
                conv.replace_input_with(2, folded)
                ir.convenience.replace_all_uses_with(
                    value, conv.outputs[0], replace_graph_outputs=True
                )
                assert conv.graph is not None
                conv.graph.remove(chain, safe=True)
            return
        if node.op_type not in ("Div", "Add") or arrays[0].shape != (channels, *[1] * axes):
            return
        if node.op_type == "Div":
            factor, bias = factor / arrays[0].ravel(), bias / arrays[0].ravel()
        else:
            bias = bias + arrays[0].ravel()


def _look_up_first(gather: ir.Node, weight: _Weight) -> None:
    """Convert only the rows that are looked up."""
    if weight.is_transposed or gather.attributes.get_int("axis", 0) != 0:
        return
    tape = ir.tape.Tape()

    def rows(table: Array) -> ir.Value:
        stored = constant(tape, table.reshape(len(table), -1) if table.ndim else table, table.dtype)
        found = tape.op("Gather", [stored, gather.inputs[1]]) if table.ndim else stored
        return tape.op("Cast", [found], {"to": ir.DataType.FLOAT})

    tape.op("Mul", [tape.op("Sub", [rows(weight.codes), rows(weight.zero)]), rows(weight.scale)])
    replace_node(gather, tape)


def _multiply_integers(node: ir.Node, weight: _Weight) -> None:
    source, bias = _producer(node.inputs[0], "DequantizeLinear"), _bias(node)
    if source is None:
        _convert_on_loading(node, weight)
        return
    if bias is None or not _has_outputs_first(node, weight):
        return
    scale, zero = map(_array, source.inputs[1:])
    if scale is None or zero is None or zero.dtype != np.uint8:
        return  # symmetric inputs are for TensorRT, which takes the form that they have
    step, tape = scale * weight.scale, ir.tape.Tape()
    bias = np.broadcast_to(bias, len(weight.codes))
    is_conv = node.op_type == "Conv"
    bias_codes = np.rint(bias / step)
    if node.op_type != "MatMul" and _is_rounded(node) and np.abs(bias_codes).max() < 2**30:
        axis = {"axis": 0} if step.ndim else {}
        stored, stored_zero = weight.stored(tape, transposed=False, unsigned=weight.overflows)
        parts = [stored, constant(tape, weight.scale, np.float32), stored_zero]
        bias_parts = [constant(tape, bias_codes, np.int32), constant(tape, step, np.float32)]
        bias_parts.append(constant(tape, np.zeros_like(step), np.int32))
        inputs = [tape.op("DequantizeLinear", each, axis) for each in (parts, bias_parts)]
        tape.op(node.op_type, [node.inputs[0], *inputs], dict(node.attributes))
    elif is_conv and (np.ptp(weight.zero.astype(int)) or node.attributes.get_int("group", 1) != 1):
        return  # ConvInteger takes one zero for all channels, and is slow with groups
    else:
        _scale_product(tape, node, source, weight, step, bias)
    replace_node(node, tape)


def _scale_product(
    tape: ir.tape.Tape, node: ir.Node, source: ir.Node, weight: _Weight, step: Array, bias: Array
) -> None:
    """Sum the codes' products exactly, and turn the sums into floats."""
    is_conv, shape = node.op_type == "Conv", weight.codes.shape
    is_direct = is_conv and not patches.suits(node, shape[2:])
    if is_conv:
        weight = replace(weight, zero=weight.zero.flat[0])
    # ONNX Runtime's ConvInteger is several times slower on signed weights.
    stored, zero = weight.stored(
        tape, transposed=not is_conv, unsigned=weight.overflows or is_direct
    )
    inputs, sizes = [source.inputs[0], stored, source.inputs[2], zero], [-1]
    if is_direct:
        product = tape.op("ConvInteger", inputs, dict(node.attributes))
        sizes += [1] * len(shape[2:])
    elif is_conv:
        product = patches.patch_product(tape, node, shape, inputs)
    else:
        product = tape.op("MatMulInteger", inputs)
    result = tape.op("Cast", [product], {"to": ir.DataType.FLOAT})
    result = tape.op("Mul", [result, constant(tape, step.reshape(sizes), np.float32)])
    if bias.any():
        result = tape.op("Add", [result, constant(tape, bias.reshape(sizes), np.float32)])
    if is_conv and not is_direct:
        patches.channels_first(tape, result, len(shape))


def _convert_on_loading(node: ir.Node, weight: _Weight) -> None:
    """For a layer with float inputs, which ONNX Runtime would otherwise take to rounding."""
    tape, shape = ir.tape.Tape(), (-1, *[1] * (weight.codes.ndim - 1))
    codes = tape.op("Cast", [constant(tape, weight.codes, np.int8)], {"to": ir.DataType.FLOAT})
    centered = tape.op("Sub", [codes, constant(tape, weight.zero.reshape(shape), np.float32)])
    value = tape.op("Mul", [centered, constant(tape, weight.scale.reshape(shape), np.float32)])
    node.replace_input_with(1, tape.op("Transpose", [value]) if weight.is_transposed else value)
    node.prepend(tape.nodes)


def _has_outputs_first(node: ir.Node, weight: _Weight) -> bool:
    """Whether this is a plain layer, whose stored weight is [outputs, inputs, ...]."""
    if node.op_type != "Gemm":
        return weight.is_transposed == (node.op_type == "MatMul")
    given = node.attributes
    factors = (given.get_float("alpha", 1.0), given.get_float("beta", 1.0))
    is_plain = factors == (1, 1) and given.get_int("transA", 0) == 0
    return is_plain and bool(given.get_int("transB", 0)) and not weight.is_transposed


def _is_rounded(node: ir.Node) -> bool:
    """Whether a quantizer alone takes the result, after a ReLU at most that it makes needless."""
    after = _only_consumer(node.outputs[0])
    is_rectified = after is not None and after.op_type == "Relu"
    if after is not None and is_rectified:
        after = _only_consumer(after.outputs[0])
    if after is None or after.op_type != "QuantizeLinear":
        return False
    zero = _array(after.inputs[2])
    return zero is not None and zero.dtype == np.uint8 and not (is_rectified and zero)


def _bias(node: ir.Node) -> Array | None:
    """The bias, or zero if there is none. None if it is computed, or not one for each output."""
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return np.zeros(1)
    bias = _array(node.inputs[2])
    return bias.astype(np.float64) if bias is not None and bias.ndim == 1 else None


def _array(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def _producer(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in kinds else None


def _only_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    return consumers[0] if len(consumers) == 1 and not value.is_graph_output() else None
