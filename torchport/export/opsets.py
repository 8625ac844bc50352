"""Rewriting a graph for an opset older than torch's exporter writes.

ONNX's own converter lacks the steps down for Pad, Resize, Shape, Split and others. Nearly every
change between opsets added a type, added an attribute, or turned an attribute into an input, and
the schemas say which. The checks that follow every export catch whatever else changed.
"""

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

from torchport.export.errors import ExportError

# Attributes whose loss changes nothing. torch sets allowzero always; it matters for empty tensors.
_DISPENSABLE = {("Reshape", "allowzero"), ("Split", "num_outputs")}
_FLATTENED_BEFORE_13 = ("Softmax", "LogSoftmax", "Hardmax")


def lower_opset(model: ir.Model, opset: int) -> None:
    """Rewrite `model` in place for `opset`, if it has a newer one."""
    current = model.opset_imports[""]
    if opset >= current:
        return
    for node in list(model.graph.all_nodes()):
        if node.op_type == "Shape" and opset < 15 and node.attributes:
            replace_node(node, _sliced_shape(node))
        elif node.op_type == "LayerNormalization" and opset < 17:
            replace_node(node, _layer_norm(node))
        elif node.op_type in _FLATTENED_BEFORE_13 and opset < 13:
            _softmax_on_last_axis(node)
        elif node.op_type in ("Max", "Min") and opset < 12 and _is_on_two_integers(node):
            replace_node(node, _selection(node))
    for node in list(model.graph.all_nodes()):
        _fit_schema(node, current, opset)
    passes.RemoveUnusedNodesPass()(model)
    model.opset_imports[""] = opset
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _fit_schema(node: ir.Node, current: int, opset: int) -> None:
    if not onnx.defs.has(node.op_type, opset):
        raise _too_old(f"the operator {node.op_type}", opset)
    new, old = (onnx.defs.get_schema(node.op_type, version) for version in (current, opset))
    node.version = opset
    if new.since_version == old.since_version:
        return
    for name, attribute in list(node.attributes.items()):
        if name not in old.attributes:
            default = new.attributes[name].default_value
            is_default = default.type and attribute.value == ir.from_proto(default).value
            if not is_default and (node.op_type, name) not in _DISPENSABLE:
                raise _too_old(f"{name} in {node.op_type}", opset)
            del node.attributes[name]
    if len(new.inputs) > len(old.inputs):
        for parameter, value in list(zip(new.inputs, node.inputs, strict=False))[len(old.inputs) :]:
            if value is None:
                continue
            known = ir.convenience.get_const_tensor(value)
            if known is None or parameter.name not in old.attributes:
                raise _too_old(f"a computed {parameter.name} in {node.op_type}", opset)
            numbers = known.numpy().reshape(-1).tolist()
            node.attributes.add(ir.AttrInt64s(parameter.name, numbers))
        node.resize_inputs(min(len(node.inputs), len(old.inputs)))
    if node.op_type == "Resize" and opset < 13:
        tape = ir.tape.Tape()
        for position in (1, 2):  # roi and scales could not be left out
            if node.inputs[position] is None:
                node.replace_input_with(position, constant(tape, [], np.float32))
        node.prepend(tape.nodes)


def _sliced_shape(node: ir.Node) -> ir.tape.Tape:
    tape = ir.tape.Tape()
    bounds = [node.attributes.get_int("start", 0), node.attributes.get_int("end", 2**31 - 1)]
    tape.op("Slice", [tape.op("Shape", node.inputs), *(constant(tape, [b]) for b in bounds)])
    return tape


def _layer_norm(node: ir.Node) -> ir.tape.Tape:
    tape = ir.tape.Tape()
    input, scale, *bias = [value for value in node.inputs if value is not None]
    assert input.dtype is not None
    first = node.attributes.get_int("axis", -1)  # torch counts it from the end
    axes = constant(tape, list(range(first, 0)))
    epsilon = constant(tape, node.attributes.get_float("epsilon", 1e-5), input.dtype.numpy())
    centered = tape.op("Sub", [input, tape.op("ReduceMean", [input, axes])])
    variance = tape.op("ReduceMean", [tape.op("Mul", [centered, centered]), axes])
    deviation = tape.op("Sqrt", [tape.op("Add", [variance, epsilon])])
    output = tape.op("Mul", [tape.op("Div", [centered, deviation]), scale])
    if bias:
        tape.op("Add", [output, *bias])
    return tape


def _softmax_on_last_axis(node: ir.Node) -> None:
    """Before opset 13, these work on all axes from `axis` on, taken together."""
    axis, shape = node.attributes.get_int("axis", -1), node.outputs[0].shape
    node.attributes.add(ir.AttrInt64("axis", axis))
    if shape is None or axis in (-1, len(shape) - 1):
        return
    order = list(range(len(shape)))
    order[axis], order[-1] = order[-1], order[axis]
    tape = ir.tape.Tape()
    swapped = tape.op("Transpose", node.inputs, {"perm": order})
    tape.op("Transpose", [tape.op(node.op_type, [swapped], {"axis": -1})], {"perm": order})
    replace_node(node, tape)


def _is_on_two_integers(node: ir.Node) -> bool:
    return len(node.inputs) == 2 and node.outputs[0].dtype == ir.DataType.INT64


def _selection(node: ir.Node) -> ir.tape.Tape:
    tape = ir.tape.Tape()
    first_wins = tape.op("Greater" if node.op_type == "Max" else "Less", node.inputs)
    tape.op("Where", [first_wins, *node.inputs])
    return tape


def constant(tape: ir.tape.Tape, value: Any, dtype: Any = np.int64) -> ir.Value:
    return tape.op("Constant", [], {"value": ir.tensor(np.array(value, dtype))})


def replace_node(node: ir.Node, tape: ir.tape.Tape) -> None:
    """Put the tape's nodes in the place of `node`. The last of them gives its result."""
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], tape.nodes, node.outputs[:1], tape.nodes[-1].outputs
    )


def _too_old(feature: str, opset: int) -> ExportError:
    return ExportError(
        f"The model needs {feature}, which opset {opset} lacks. Choose a higher one."
    )
