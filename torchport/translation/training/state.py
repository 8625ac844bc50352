"""Variables that a training op writes without a gradient: kept states, centres, statistics."""

from collections.abc import Container, Iterable, Iterator

from torchport.translation.reach import downstream
from torchport.translation.training.execution import Execution, is_write
from torchport.translation.training.gradients import Gradients
from torchport.translation.training.plan import Change
from torchport_compat.graph import Graph, Node
from torchport_compat.printing import listed

_NO_VALUE = ("Shape", "VariableShape", "ZerosLike")
_HOW = {"Assign": "copy", "AssignAdd": "add", "AssignSub": "sub"}
_HOW_FOR_ROWS = {"ScatterUpdate": "copy", "ScatterAdd": "add", "ScatterSub": "sub"}


def possible_changes(
    graph: Graph, run: Execution, variables: Iterable[str]
) -> Iterator[tuple[str, Change]]:
    """The variables with one plain write, whose value is known before anything is updated."""
    late = _late_readers(graph, run)
    for name in variables:
        (node, *more) = (write.node for write in run.writes[name])
        op = node.op.removeprefix("Resource").removesuffix("VariableOp")
        if more or run.is_guarded(node.name) or any(ref.node in late for ref in node.inputs[1:]):
            continue
        if op in _HOW:
            yield name, Change(_HOW[op], node.inputs[1])
        elif op in _HOW_FOR_ROWS:
            yield name, Change(_HOW_FOR_ROWS[op], node.inputs[2], node.inputs[1])


def _late_readers(graph: Graph, run: Execution) -> set[str]:
    """The nodes whose values come from a variable after this op has written it."""
    variables = {name: name for name in run.writes}
    late: set[str] = set()
    for name, node in graph.nodes.items():
        sources = [ref.node for ref in node.inputs]
        if node.op == "Identity" and sources[0] in variables:
            variables[name] = variables[sources[0]]
        writes = (write for s in sources if s in variables for write in run.writes[variables[s]])
        before = run.writes_before(name)
        if not late.isdisjoint(sources) or any(write.node.name in before for write in writes):
            late.add(name)
    return late


def notes_on_updates_left_out(graph: Graph, run: Execution) -> Iterator[str]:
    """Tell of batch norms that the loss calls several times, where only some calls count."""
    made = {write.node.name for own in run.writes.values() for write in own}
    partly = {
        node.inputs[0].node: None
        for node in map(graph.nodes.get, graph.collections.get("update_ops", ()))
        if node is not None and is_write(node.op) and node.name not in made
        if run.writes.get(node.inputs[0].node) and node.inputs[0].node in graph.variables
    }
    if partly:
        yield (
            f"The training op updates {listed(list(partly), 2)} from only some of the layer's "
            "calls, such as the first tower's. The network does at each call, so they will differ."
        )


def writes_elsewhere(
    graph: Graph, run: Execution, gradients: Gradients, variables: Container[str]
) -> dict[str, Node]:
    """For each of these variables, another op that the program may have run to change it.

    Initializers, savers, setters of fed values and other training ops do not count.
    """
    made = {write.node.name for own in run.writes.values() for write in own}
    computed = downstream(graph, graph.variables, _NO_VALUE)
    trained = downstream(graph, filter(gradients.holds, graph.nodes))
    found: dict[str, Node] = {}
    for name, node in graph.nodes.items():
        if not is_write(node.op) or name in made or name in trained:
            continue
        if name.endswith("/nm_weight_update"):  # SparseML's pruning, which a recipe continues
            continue
        target = graph.nodes[node.inputs[0].node]
        while target.op in ("Switch", "RefSwitch", "Identity"):
            target = graph.nodes[target.inputs[0].node]
        is_computed = any(ref.node in computed for ref in node.inputs[1:])
        if target.name in variables and is_computed and name != f"{target.name}/Assign":
            found.setdefault(target.name, node)
    return found
