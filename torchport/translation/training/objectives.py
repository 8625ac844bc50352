"""A loss as a weighted sum, with the penalties on weights apart from what depends on the batch."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from torchport.translation.reach import skip_identities
from torchport.translation.training.terms import const
from torchport_compat.graph import Graph, Node, Ref

_MOST_PARTS = 4  # more of them read better as the graph has them
_SUMS = ("Add", "AddV2", "AddN")


class Part(NamedTuple):
    """`factor * sum(tensor)`, or with `grad_ys`, `factor * sum(tensor * direction)`."""

    factor: float
    tensor: Ref
    direction: Ref | None = None

    def __str__(self) -> str:
        text = f"{self.tensor}" + (f" along {self.direction}" if self.direction else "")
        return text if self.factor == 1 else f"{self.factor:g} * {text}"


class Penalty(NamedTuple):
    """`scale * sum(abs(variable) ** power)`, added up over some variables."""

    scale: float
    power: int
    variables: tuple[str, ...]


@dataclass(frozen=True)
class Objective:
    """What is minimized: the sum of `parts` and `penalties`. `whole` is the graph's own form."""

    parts: tuple[Part, ...] = ()
    penalties: tuple[Penalty, ...] = ()
    whole: tuple[Part, ...] = field(default=(), compare=False)

    @classmethod
    def unsplit(cls, parts: Iterable[Part]) -> Self:
        own = tuple(parts)
        return cls(own, (), own)

    def scaled(self, factor: float) -> "Objective":
        def parts(own: Iterable[Part]) -> tuple[Part, ...]:
            return tuple(p._replace(factor=const(p.factor * factor).value) for p in own)

        penalties = (p._replace(scale=const(p.scale * factor).value) for p in self.penalties)
        return Objective(parts(self.parts), tuple(penalties), parts(self.whole))

    def __str__(self) -> str:
        return " + ".join(map(str, self.whole))


def split_objective(graph: Graph, whole: Iterable[Part], given: Collection[Ref]) -> Objective:
    """Take the penalties out of a loss, unless that would gain nothing. `given` is not opened."""
    unsplit = Objective.unsplit(whole)
    parts: list[Part] = []
    scales: dict[tuple[str, int], float] = defaultdict(float)
    for part in unsplit.parts:
        if part.direction or graph.spec(part.tensor).shape != ():
            return unsplit
        leaves, penalties = _split(graph, part, given)
        parts += leaves
        for scale, power, variable in penalties:
            scales[variable, power] += scale
    read = graph.needed([part.tensor.node for part in parts], given, controls=False)
    is_readable = len(parts) <= max(_MOST_PARTS, len(unsplit.parts))
    if not (scales and is_readable and all(variable in read for variable, _ in scales)):
        return unsplit
    alike = defaultdict(list)
    for (variable, power), scale in scales.items():
        alike[const(scale).value, power].append(variable)
    kept = tuple(Penalty(*key, tuple(sorted(own))) for key, own in sorted(alike.items()) if key[0])
    return Objective(tuple(sorted(parts, key=lambda part: part.tensor)), kept, unsplit.whole)


def _split(
    graph: Graph, root: Part, given: Collection[Ref]
) -> tuple[list[Part], list[tuple[float, int, str]]]:
    """The largest terms of a sum that hold no penalty, and the penalties."""
    tree = [(root, -1)]  # each term, after the one that it is a term of
    found = []
    opened: set[int] = set()
    for index, (part, _) in enumerate(tree):
        if part.tensor in given or len(tree) > len(graph.nodes):  # a sum may repeat its terms
            continue
        node = graph.nodes[part.tensor.node]
        if penalty := _penalty(graph, node, given):
            found.append((part.factor * penalty[0], *penalty[1:]))
            while index >= 0 and index not in opened:
                opened.add(index)
                index = tree[index][1]
        else:
            terms = _terms(graph, node, given)
            tree += [(Part(const(part.factor * f).value, ref), index) for f, ref in terms]
    leaves = [
        part
        for index, (part, parent) in enumerate(tree)
        if index not in opened and (parent < 0 or parent in opened)
    ]
    return [part for part in leaves if _number(graph, part.tensor, given) != 0], found


def _terms(graph: Graph, node: Node, given: Collection[Ref]) -> list[tuple[float, Ref]]:
    if node.op in (*_SUMS, "Identity"):
        return [(1.0, ref) for ref in node.inputs]
    if node.op == "Sum" and (stack := graph.nodes[node.inputs[0].node]).op == "Pack":
        is_flat = all(graph.spec(ref).shape == () for ref in stack.inputs)
        return [(1.0, ref) for ref in stack.inputs] if is_flat else []
    if node.op not in ("Mul", "RealDiv"):
        return []
    a, b = (_number(graph, ref, given) for ref in node.inputs)
    if b:
        return [(b if node.op == "Mul" else 1 / b, node.inputs[0])]
    return [(a, node.inputs[1])] if a and node.op == "Mul" else []


def _penalty(graph: Graph, node: Node, given: Collection[Ref]) -> tuple[float, int, str] | None:
    """The scale, the power and the variable of a node that is known to give one number."""
    if node.op not in ("L2Loss", "Sum"):
        return None
    scale, power = 0.5, 2
    if node.op == "Sum":
        scale, node = 1.0, graph.nodes[node.inputs[0].node]
        if node.op == "Mul" and (terms := _terms(graph, node, given)):  # as Keras 2 has it
            scale, node = terms[0][0], graph.nodes[terms[0][1].node]
        if node.op not in ("Square", "Abs"):
            return None
        power = 2 if node.op == "Square" else 1
    node = graph.nodes[skip_identities(graph, node.inputs[0]).node]
    name = node.inputs[0].node if node.op == "ReadVariableOp" else node.name
    is_weight = name in graph.variables and graph.variables[name].trainable is not False
    return (scale, power, name) if is_weight else None


def _number(graph: Graph, ref: Ref, given: Collection[Ref]) -> float | None:
    node = graph.nodes[ref.node]
    if ref in given or node.op != "Const" or node.attrs["value"].shape != ():
        return None
    return float(const(node.attrs["value"].item()).value)
