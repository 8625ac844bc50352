"""Recognizing a mean and a variance of one tensor, and the moving averages that follow them."""

from collections.abc import Iterator
from typing import NamedTuple

from torchport.translation.ir import Value, python_data
from torchport.translation.patterns import AnyOf, P, match
from torchport_compat.graph import Graph, Node, Ref

_PASSING = frozenset(
    {"Identity", "ReadVariableOp", "Switch", "RefSwitch", "Squeeze", "Reshape", "Cast"}
)
_FARTHEST = 40  # nodes between an update and what it reads


def _average(of: object, name: str = "") -> AnyOf:
    # Up to version 1.1, `moments` divided sums by a count.
    summed = P("Mul", P("Sum", of, "axes"), AnyOf(P("Const"), P("Reciprocal|Inv")))
    return AnyOf(P("Mean", of, "axes"), summed, name=name)


def _squared(a: object, b: object) -> AnyOf:
    return AnyOf(P("SquaredDifference", a, b), P("Square", P("Sub", a, b)))


_STOPPED = AnyOf(P("StopGradient", "mean"), "mean")
_MEAN = P("Mean", "x", "axes", name="mean")
# The newest `moments` takes off what rounding has left of the mean.
_CORRECTED = P(
    "Sub",
    P("Mean", _squared("x", _STOPPED), "axes"),
    P("Square", P("Mean", P("Sub", "x", _STOPPED), "axes")),
)
_VARIANCE = AnyOf(
    P("Maximum", _CORRECTED, 0),
    P("Mean", _squared("x", _STOPPED), "axes"),
    P("Mean", P("Pow", P("Sub", "x", _STOPPED), 2), "axes"),
)
# Up to version 1.3, `moments` first took a rough mean off.
_SHIFTED_MEAN = P("Add", _average(P("Sub", "x", "shift"), "rest"), "offset")
_SHIFTED_VARIANCE = P("Sub", _average(_squared("x", "shift")), P("Square", "rest"))


class Update(NamedTuple):
    """`variable = momentum * variable + (1 - momentum) * batch`, and what `batch` may be."""

    variable: str
    momentum: float
    batch: frozenset[Ref]


def unshaped(value: Value) -> Value:
    """A value without the ops that only add or drop axes of size 1."""
    while value.kind in ("Squeeze", "Reshape", "ExpandDims"):
        value = value.op.inputs[0]
    return value


def moment_axes(x: Value, mean: Value, variance: Value) -> set[int] | None:
    """The axes over which these are the mean and the variance of `x`, if they are."""
    mean, variance = unshaped(mean), unshaped(variance)
    if found := match(_MEAN, mean, {"x": x}):
        found = match(_VARIANCE, variance, found)
    elif "moments" in mean.op.name and (found := match(_SHIFTED_MEAN, mean, {"x": x})):
        is_undone = unshaped(found["offset"]) is unshaped(found["shift"])
        found = match(_SHIFTED_VARIANCE, variance, found) if is_undone else None
    if not found or not x.rank or (axes := found["axes"].const) is None:
        return None
    return {int(axis) % x.rank for axis in axes.reshape(-1)}


def moving_updates(graph: Graph) -> list[Update]:
    """The graph's moving averages, whether or not anything runs them."""
    updates = []
    for node in graph.nodes.values():
        if node.op not in ("AssignSub", "AssignSubVariableOp"):
            continue
        target, change = (_origin(graph, ref) for ref in node.inputs)
        if target.name not in graph.variables or change.op != "Mul":
            continue
        for gap, rate in (change.inputs, change.inputs[::-1]):
            difference, rates = _origin(graph, gap), list(_numbers(graph, rate, 0) - {0})
            is_gap = difference.op == "Sub" and _origin(graph, difference.inputs[0]) is target
            if is_gap and len(rates) == 1 and rates[0] is not None:
                batch = frozenset(_aliases(graph, difference.inputs[1]))
                updates.append(Update(target.name, round(1 - rates[0], 7), batch))
    return updates


def _origin(graph: Graph, ref: Ref) -> Node:
    node = graph.nodes[ref.node]
    for _ in range(_FARTHEST):
        if node.op in _PASSING:
            node = graph.nodes[node.inputs[0].node]
    return node


def _aliases(graph: Graph, ref: Ref) -> Iterator[Ref]:
    pending = [ref]
    for _ in range(_FARTHEST):
        if pending:
            yield (ref := pending.pop())
            node = graph.nodes[ref.node]
            pending += node.inputs if node.op == "Merge" else node.inputs[: node.op in _PASSING]


def _numbers(graph: Graph, ref: Ref, depth: int) -> set[float | None]:
    """The values that a scalar can have. None stands for any other."""
    node = _origin(graph, ref)
    if node.op == "Const" and node.attrs["value"].size == 1 and "float" in node.attrs["dtype"]:
        return {python_data(node.attrs["value"].reshape(()))}
    if node.op not in ("Merge", "Sub") or depth > 3 or len(node.inputs) != 2:
        return {None}
    left, right = (_numbers(graph, source, depth + 1) for source in node.inputs)
    if node.op == "Merge":
        return left | right
    return {None if a is None or b is None else round(a - b, 7) for a in left for b in right}
