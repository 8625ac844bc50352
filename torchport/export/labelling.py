"""Giving a translated graph its public face: names, declared shapes and metadata."""

import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from torchport._version import __version__
from torchport.export.axes import Axis, Size
from torchport.export.naming import unused_name


def readable_shapes(
    traced: Mapping[str, Sequence[Size]], axes: Sequence[Axis]
) -> dict[str, list[Size]]:
    """Replace symbols by the names of their axes.

    A size that is computed from an axis, such as half the height, is called `output_height`.
    """
    axis_names = {symbol: axis.name for axis in axes for symbol in axis.symbols}
    names = dict(axis_names)

    def name(tensor: str, position: int, size: str) -> str:
        if size not in names:
            sources = {axis_names.get(symbol) for symbol in re.findall(r"\b[su]\d+", size)}
            source = sources.pop() if len(sources) == 1 else None
            label = f"{tensor}_{source or f'axis{position}'}"
            names[size] = unused_name(label, list(names.values()))
        return names[size]

    return {
        tensor: [s if isinstance(s, int) else name(tensor, i, s) for i, s in enumerate(shape)]
        for tensor, shape in traced.items()
    }


def label(model: ir.Model, shapes: Mapping[str, Sequence[Size]], step: int | None) -> None:
    """Name and declare the inputs and outputs, which `shapes` lists in order."""
    graph = model.graph
    lengths = _resize_lengths(model)
    _forget_tracing(model)
    for sizes, length in lengths.items():
        sizes.type, sizes.shape = ir.TensorType(ir.DataType.INT64), ir.Shape([length])
    for weight in list(graph.initializers.values()):
        name = unused_name(str(weight.name).removeprefix("module."), shapes)
        if name not in graph.initializers:
            weight.name = name
    for value, (name, shape) in zip([*graph.inputs, *graph.outputs], shapes.items(), strict=True):
        value.name, value.shape = name, ir.Shape(shape)
    passes.NameFixPass()(model)
    model.producer_name, model.producer_version = "torchport", __version__
    model.metadata_props["torchport_version"] = model.producer_version
    if step is not None:
        model.metadata_props["global_step"] = str(step)


def _resize_lengths(model: ir.Model) -> dict[ir.Value, int]:
    """ONNX's checker needs the length of a Resize's sizes, and cannot infer it in a subgraph."""
    lengths = {}
    for node in (node for graph in model.graph.subgraphs() for node in graph):
        if node.op_type == "Resize" and len(node.inputs) > 3 and node.inputs[3] is not None:
            axes = node.attributes.get_ints("axes") or node.outputs[0].shape
            if axes is not None:
                lengths[node.inputs[3]] = len(axes)
    return lengths


def _forget_tracing(model: ir.Model) -> None:
    """Drop stack traces, which hold the user's paths, and the shapes of inner values.

    Those are only as right as the exporter, and runtimes infer their own.
    """
    passes.ClearMetadataAndDocStringPass()(model)
    for graph in model.graphs():
        graph.metadata_props.clear()
        inner = [value for node in graph for value in node.outputs if not value.is_graph_output()]
        for value in inner:
            value.shape = value.type = None
        for value in [*graph.inputs, *graph.outputs]:
            if value.shape is not None:
                value.shape = ir.Shape([s if isinstance(s, int) else None for s in value.shape])
        for value in [*inner, *graph.inputs, *graph.outputs, *graph.initializers.values()]:
            value.metadata_props.clear()
