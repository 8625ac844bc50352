"""Following a graph's edges."""

from collections.abc import Container, Iterable

from torchport_compat.graph import Graph, Ref


def downstream(
    graph: Graph, sources: Iterable[str], stop: Container[str] = (), given: Container[str] = ()
) -> set[str]:
    """`sources` and the nodes that their values reach, short of `stop` ops and `given` nodes."""
    seen = set(sources)
    pending = list(seen)
    while pending:
        for node in graph.consumers[pending.pop()]:
            if node.name not in seen and node.op not in stop and node.name not in given:
                seen.add(node.name)
                pending.append(node.name)
    return seen


def skip_identities(graph: Graph, ref: Ref) -> Ref:
    """The tensor that `ref` is a plain copy of."""
    while (node := graph.nodes[ref.node]).op in ("Identity", "CheckNumerics"):
        ref = node.inputs[0]
    return ref
