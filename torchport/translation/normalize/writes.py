"""Which variables a TensorFlow 2 node changes, itself or through the functions that it runs."""

import re
from collections.abc import Iterator

from torchport.translation.ir import MAX_DEPTH
from torchport_compat.graph import Function, Graph, Node

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
_WRITE = re.compile(
    r"Assign(Add|Sub)?VariableOp|Resource(Scatter.*|StridedSliceAssign|CountUpTo|(Sparse)?Apply.*)"
    r"|Rng(ReadAnd)?Skip"
)
_BRANCHES = {"If": ("then_branch", "else_branch"), "While": ("cond", "body")}


def is_write(op: str) -> bool:
    """Whether an op changes the variable that is its first input."""
    return _WRITE.fullmatch(op) is not None


def called_function(graph: Graph, node: Node) -> Function | None:
    """The function that a node calls, if it is a plain call."""
    return graph.functions.get(node.attrs["f"].name if node.op in CALLS else node.op)


def run_functions(graph: Graph, node: Node) -> list[Function]:
    """The functions of a call, a loop or a choice. Each takes the node's last inputs."""
    if function := called_function(graph, node):
        return [function]
    op = node.op.removeprefix("Stateless")
    named = node.attrs["branches"] if op == "Case" else map(node.attrs.get, _BRANCHES.get(op, ()))
    return [graph.functions[x.name] for x in named if x and x.name in graph.functions]


def nodes_within(graph: Graph, node: Node) -> Iterator[Node]:
    """A node, and those of all the functions that it may run."""
    pending, seen = [node], set()
    while pending:
        yield (node := pending.pop())
        for function in run_functions(graph, node):
            pending += () if function.name in seen else function.nodes.values()
            seen.add(function.name)


class Writes:
    """Looks through each of a graph's functions once."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._written: dict[str, set[int]] = {}

    def of(self, node: Node, depth: int = 0) -> list[int]:
        """The indices of those of a node's inputs that are variables which it may change."""
        if is_write(node.op):
            return [0] if node.inputs else []
        found = {
            len(node.inputs) - len(function.inputs) + index
            for function in run_functions(self._graph, node)
            for index in self._arguments(function, depth)
        }
        return sorted(index for index in found if index >= 0)

    def _arguments(self, function: Function, depth: int) -> set[int]:
        if function.name not in self._written and depth <= MAX_DEPTH:  # deeper ones are refused
            self._written[function.name] = written = set()
            for node in function.nodes.values():
                for index in self.of(node, depth + 1):
                    written.update(self._argument_behind(function, node, index))
        return self._written.get(function.name, set())

    def _argument_behind(self, function: Function, node: Node, index: int) -> list[int]:
        ref = node.inputs[index]
        while (source := function.nodes[ref.node]).op in ("Identity", "While") and source.inputs:
            ref = source.inputs[min(ref.output, len(source.inputs) - 1)]
        return [function.inputs.index(ref.node)] if ref.node in function.inputs else []
