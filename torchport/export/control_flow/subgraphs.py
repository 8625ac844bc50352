"""Moving what lies between a trace's markers into the subgraphs of ONNX's If and Loop."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir
from onnx_ir.passes import common as passes

from torchport.export.errors import ExportError

DOMAIN = "torchport"


def nest_subgraphs(model: ir.Model) -> None:
    """Replace all markers, in place."""
    graph = model.graph
    passes.RemoveUnusedNodesPass()(model)
    for node in list(graph):  # an inner one ends before the one around it
        if (node.domain, node.op_type) == (DOMAIN, "IfEnd"):
            _nest_branches(graph, node)
        elif (node.domain, node.op_type) == (DOMAIN, "LoopEnd"):
            _nest_loop(graph, node)
    model.opset_imports.pop(DOMAIN, None)
    if any(node.domain == DOMAIN for node in graph.all_nodes()):
        raise ExportError("A value from inside a loop is used after it.")


def _nest_branches(graph: ir.Graph, end: ir.Node) -> None:
    token, *results = _inputs(end)
    start, count = _producer(token), len(end.outputs)
    between = _between(graph, start, end)
    halves = {"then_branch": results[:count], "else_branch": results[count:]}
    outputs = {name: _copies(values, end) for name, values in halves.items()}
    end.resize_inputs(0)
    readers = defaultdict(set)
    for node in graph:
        for value in _reads(node):
            readers[value.producer()].add(node)
    branches = {}
    for name, copies in outputs.items():
        inside = {_producer(copy): None for copy in copies}
        for node in reversed(between):
            is_output = any(value.is_graph_output() for value in node.outputs)
            if readers[node] and not is_output and readers[node] <= inside.keys():
                inside[node] = None
        branches[name] = _subgraph(graph, name, [], copies, inside)
    _replace(graph, start, end, ir.node("If", start.inputs, branches, num_outputs=count))


def _nest_loop(graph: ir.Graph, end: ir.Node) -> None:
    turn, *results = _inputs(end)
    start = _producer(turn)
    between, outputs = _between(graph, start, end), _copies(results, end)
    end.resize_inputs(0)
    inside = {start: None}
    for node in between:
        if any(value.producer() in inside for value in _reads(node)):
            inside[node] = None
    inside |= {_producer(copy): None for copy in outputs}
    del inside[start]
    number, *states = (ir.Value(type=old.type, shape=_known(old)) for old in start.outputs)
    ir.convenience.replace_all_uses_with(start.outputs, [number, *states])
    going = ir.Value(type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
    body = _subgraph(graph, "body", [number, going, *states], outputs, inside)
    loop = ir.node("Loop", start.inputs, {"body": body}, num_outputs=len(end.outputs))
    _replace(graph, start, end, loop)


def _subgraph(
    graph: ir.Graph,
    name: str,
    inputs: Sequence[ir.Value],
    outputs: Sequence[ir.Value],
    inside: Collection[ir.Node],
) -> ir.Graph:
    nodes = [node for node in graph if node in inside]
    graph.remove(nodes)
    return ir.Graph(inputs, outputs, nodes=nodes, name=name)


def _replace(graph: ir.Graph, start: ir.Node, end: ir.Node, new: ir.Node) -> None:
    ir.convenience.replace_nodes_and_values(graph, end, [end], [new], end.outputs, new.outputs)
    graph.remove(start, safe=True)


def _copies(values: Iterable[ir.Value], before: ir.Node) -> list[ir.Value]:
    """A subgraph's outputs must be its own."""
    copies: list[ir.Value] = []
    for value in values:
        node = ir.node("Identity", [value])
        node.outputs[0].type, node.outputs[0].shape = value.type, _known(value)
        before.prepend(node)
        copies += node.outputs
    return copies


def _known(value: ir.Value) -> ir.Shape | None:
    if value.shape is None:
        return None
    return ir.Shape([size if isinstance(size, int) else None for size in value.shape])


def _between(graph: ir.Graph, start: ir.Node, end: ir.Node) -> list[ir.Node]:
    nodes = list(graph)
    return nodes[nodes.index(start) + 1 : nodes.index(end)]


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    """A node's inputs, and all that its subgraphs read."""
    yield from _inputs(node)
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            for inner in attribute.as_graph():
                yield from _reads(inner)


def _inputs(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def _producer(value: ir.Value) -> ir.Node:
    node = value.producer()
    assert node is not None
    return node
