"""A graph's nodes with its calls opened up, as TensorFlow 2 hides a whole model in one call."""

from collections.abc import Mapping, Sequence

from torchport_compat.graph import Graph, Node, Ref
from torchport_compat.graph.limits import MAX_NODES
from torchport_compat.graph.variables import VARIABLE_OPS

# The attributes that name an op's functions, and how many of its inputs are not passed on.
_CALLS = {
    "PartitionedCall": (("f",), 0),
    "While": (("body",), 0),
    "If": (("then_branch", "else_branch"), 1),
    "Case": (("branches",), 1),
}


def inlined_nodes(graph: Graph) -> list[Node]:
    """The nodes, each after its inputs. They show what feeds what, and are not meant to run.

    A loop's body stands once for the loop, and a `Merge` joins the results of branches.

    Raises:
        ValueError: If there would be more nodes than a graph may have.
    """
    inliner, kept = _Inliner(graph), _served(graph) if graph.has_objects else graph.nodes
    inliner.add({name: node for name, node in graph.nodes.items() if name in kept}, "", {})
    return inliner.nodes


def _served(graph: Graph) -> set[str]:
    """What the signatures need. One that reads no further variable only repeats another."""
    kept: set[str] = set()
    for key in sorted(graph.signatures, key=lambda key: key != "serving_default"):
        needed = graph.needed(spec.ref.node for spec in graph.signatures[key].outputs.values())
        if any(graph.nodes[name].op in VARIABLE_OPS for name in needed - kept):
            kept |= needed
    return kept


class _Inliner:
    def __init__(self, graph: Graph) -> None:
        self._functions = graph.functions
        self.nodes: list[Node] = []

    def add(
        self, nodes: Mapping[str, Node], scope: str, known: dict[Ref, Ref], *results: Ref
    ) -> list[Ref]:
        """Add `nodes` under `scope`, and return their `results`. `known` gives arguments."""

        def moved(refs: Sequence[Ref]) -> tuple[Ref, ...]:
            return tuple(known.get(ref) or Ref(scope + ref.node, ref.output) for ref in refs)

        for name, node in nodes.items():
            if Ref(name) in known:
                continue
            if scope or known:
                node = Node(scope + name, node.op, moved(node.inputs), attrs=node.attrs)
            if (outputs := self._call(node)) is None:
                self.nodes.append(node)
            else:
                known |= {Ref(name, index): ref for index, ref in enumerate(outputs)}
        if len(self.nodes) > MAX_NODES:
            raise ValueError(f"its calls come to over {MAX_NODES:,} nodes")
        return list(moved(results))

    def _call(self, node: Node) -> list[Ref] | None:
        """Add the bodies of the functions that `node` runs, if any, and return its outputs."""
        keys, skipped = _CALLS.get(
            node.op.removeprefix("Stateful").removeprefix("Stateless"), ((), 0)
        )
        named = [node.attrs[key] for key in keys]
        names = [f.name for f in (named[0] if keys == ("branches",) else named)] or [node.op]
        if not all(name in self._functions for name in names):
            return None
        results = []
        for index, function in enumerate(self._functions[name] for name in names):
            arguments = dict(zip(map(Ref, function.inputs), node.inputs[skipped:], strict=False))
            scope = f"{node.name}/{index}/" if len(names) > 1 else f"{node.name}/"
            results.append(self.add(function.nodes, scope, arguments, *function.outputs))
        if len(results) == 1:
            return results[0]
        joined = enumerate(zip(*results, strict=False))
        merges = [Node(f"{node.name}/Merge_{index}", "Merge", refs) for index, refs in joined]
        self.nodes += merges
        return [Ref(merge.name) for merge in merges]
