"""Looking upstream in a graph."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from torchport_compat.graph import Graph, Node, Ref

SELECTS = ("Select", "SelectV2")
ADDS = ("Add", "AddV2")


class Unclear(Exception):
    """The graph is not as TensorFlow's feature columns and heads make it."""


def source(graph: Graph, node: Node, index: int = 0) -> Node:
    """The node that gives one of a node's inputs."""
    if index >= len(node.inputs):
        raise Unclear
    return graph.nodes[node.inputs[index].node]


def nearest(graph: Graph, start: Node, wanted: Callable[[Node], bool], scope: str = "") -> Node:
    """The closest node that `start` needs, or itself, that is wanted; within `scope` if given."""
    seen, waiting = {start.name}, deque([start])
    while waiting:
        if wanted(node := waiting.popleft()):
            return node
        names = [*(ref.node for ref in node.inputs), *node.controls]
        fresh = [name for name in names if name not in seen and name.startswith(scope)]
        seen.update(fresh)
        waiting.extend(graph.nodes[name] for name in fresh)
    raise Unclear


def find(graph: Graph, start: Node, scope: str, *ops: str) -> Node | None:
    """The closest node of one of these ops within `scope`, if there is one."""
    try:
        return nearest(graph, start, lambda node: node.op in ops, scope)
    except Unclear:
        return None


def constant(graph: Graph, node: Node, index: int) -> Any:
    """One of a node's inputs as plain numbers, or as `bytes`."""
    node = source(graph, node, index)
    while node.op in ("Cast", "Identity"):
        node = source(graph, node)
    if node.op != "Const":
        raise Unclear
    value = node.attrs["value"]
    return shortest(value) if value.dtype == np.float32 else value.tolist()


def shortest(values: Any) -> Any:
    """Floats with the fewest digits that give the same float32."""
    return np.asarray(values, np.float32).astype(str).astype(float).tolist()


def model_input(graph: Graph, ref: Ref) -> tuple[Ref, list[Node]]:
    """The tensor of `input_fn` that `ref` is made from, and the nodes from that one to this."""
    steps: list[Node] = []
    while (node := graph.nodes[ref.node]).name.startswith(("dnn/", "linear/", "head/")):
        if not node.inputs or node.op == "Merge":  # only a loop could lead back here
            break
        steps.append(node)
        is_fixed = len(node.inputs) == 2 and source(graph, node).op == "Const"
        ref = node.inputs[is_fixed]
    return ref, steps[::-1]
