"""The results of `tf.gradients` in a graph, and the losses that they are the gradients of."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from torchport.translation.reach import downstream, skip_identities
from torchport.translation.training.objectives import Part
from torchport.translation.training.plan import TrainingError
from torchport_compat.graph import FunctionRef, Graph, Node, Ref

_SEED = re.compile(r"(.+/)(?:Fill(?:_\d+)?|grad_ys_\d+)", re.DOTALL)
_USUAL_SCOPE = re.compile(r"((?:.*?/)??gradients(?:_\d+)?/).+_grad(?:_\d+)?/", re.DOTALL)
_OF_AN_OP = re.compile(r"_grad(?:_\d+)?/")
# These may hand their gradient on as it is, and so leave no trace among the gradient's ops.
_SUMS = ("Add", "AddV2", "AddN", "Sub", "Identity", "BiasAdd")
_NO_GRADIENT = ("StopGradient", "Shape", "ShapeN", "Size", "Rank", "ZerosLike", "ArgMax")


class Gradients:
    """The calls of `tf.gradients`. Each has a scope, and starts from ones in the loss's shape."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._seeds: dict[str, list[Node]] = defaultdict(list)
        scopes = set()
        for name, node in graph.nodes.items():
            if node.op == "Fill" and (seed := _SEED.fullmatch(name)):
                if any(self._receivers(node, seed[1])):
                    self._seeds[seed[1]].append(node)
            elif "_grad" in name and (usual := _USUAL_SCOPE.match(name)):
                scopes.add(usual[1])
        # Keras has a scope of this name around the true one, and clips in it.
        scopes = {s for s in scopes if not any(seeded.startswith(s) for seeded in self._seeds)}
        self._scopes = tuple(sorted(scopes | self._seeds.keys(), key=len, reverse=True))

    def holds(self, name: str) -> bool:
        """Whether a node is part of a gradient."""
        return name.startswith(self._scopes)

    def scope_of(self, name: str) -> str:
        return next(scope for scope in self._scopes if name.startswith(scope))

    def losses(self, scope: str, variables: Collection[str]) -> list[Part]:
        """The tensors whose sum was differentiated by `variables` under a scope."""
        nodes = self._graph.nodes
        own = self._under(scope)
        given = [n for n in own if n.op == "Identity" and n.name.startswith(f"{scope}grad_ys_")]
        if not (given or self._seeds[scope]):
            why = "starts a gradient from given values, and not from a loss"
            raise TrainingError(own[0], why)
        trained = downstream(self._graph, variables, _NO_GRADIENT)
        losses = [Part(1.0, self._loss(seed, scope, trained)) for seed in self._seeds[scope]]
        losses += [Part(1.0, self._loss(seed, scope, trained), seed.inputs[0]) for seed in given]
        reached = self._graph.needed([part.tensor.node for part in losses], controls=False)
        for node in nodes.values():
            if node.name in reached and node.name in trained and self._has_own_gradient(node):
                raise TrainingError(
                    node,
                    "has a custom gradient, which autograd would replace",
                    "Translate the network alone, and give it a torch.autograd.Function there.",
                )
        return losses

    def _loss(self, seed: Node, scope: str, trained: Collection[str]) -> Ref:
        graph = self._graph
        shape = graph.nodes[seed.inputs[0].node]
        if seed.op == "Fill" and shape.op == "Shape":
            return skip_identities(graph, shape.inputs[0])
        # No edge leads to a loss of known shape. It is a sum of the ops that receive the seed.
        receivers = set(self._receivers(seed, scope))
        pending, sums = list(receivers), set(receivers)
        while pending:
            users = [n.name for n in graph.consumers[pending.pop()] if n.op in _SUMS]
            pending += (new := [name for name in users if name not in sums])
            sums.update(new)
        terms: dict[str, set[str] | None] = {}  # the receivers in each; None if it has more
        found = None
        for name, node in graph.nodes.items():
            if name == seed.name:
                break
            if name in sums or node.op in _SUMS:
                terms[name] = _summands(node, receivers, terms, trained)
                found = name if terms[name] == receivers else found
        outputs = graph.output_dtypes(graph.nodes[found]) or () if found else ()
        if found is None or (len(outputs) > 1 and "CrossEntropy" not in graph.nodes[found].op):
            raise TrainingError(seed, "starts a gradient whose loss is not in the graph")
        return skip_identities(graph, Ref(found))

    def _receivers(self, seed: Node, scope: str) -> Iterator[str]:
        """The ops of the forward pass whose gradient functions read the seed."""
        pending, seen = [seed], set()
        while pending:
            for node in self._graph.consumers[pending.pop().name]:
                if node.name.startswith(scope) and node.name not in seen:
                    seen.add(node.name)
                    yield from (found := self._differentiated(node.name, scope))
                    pending += [node] if not found and node.op == "AddN" else []

    def _differentiated(self, name: str, scope: str) -> list[str]:
        rest, parts = name.removeprefix(scope), scope.split("/")[:-1]
        # An imported graph has one more scope before both names.
        prefixes = ["".join(f"{part}/" for part in parts[:n]) for n in range(len(parts))]
        names = [p + rest[: end.start()] for end in _OF_AN_OP.finditer(rest) for p in prefixes]
        return [name for name in names if name in self._graph.nodes][:1]

    def _has_own_gradient(self, node: Node) -> bool:
        if node.attrs.get("_gradient_op_type", node.op) != node.op:
            return not node.attrs["_gradient_op_type"].startswith("PartitionedCall")
        called = node.attrs.get("f")
        function = self._graph.functions.get(
            called.name if isinstance(called, FunctionRef) else node.op
        )
        if function is None:
            return False
        # A gradient function in Python is not saved, but what it built is. That of swish is true.
        built = [n for scope in self._scopes for n in self._under(f"{scope}{node.name}_grad/")]
        is_derived = not built or any(n.op.endswith(("SymbolicGradient", "Call")) for n in built)
        return bool(function.gradient or not is_derived) and not function.name.startswith("swish_")

    def _under(self, scope: str) -> list[Node]:
        return [node for name, node in self._graph.nodes.items() if name.startswith(scope)]


def _summands(
    node: Node, receivers: set[str], terms: dict[str, set[str] | None], trained: Collection[str]
) -> set[str] | None:
    sources: Iterable[Ref] = node.inputs if node.op in _SUMS else ()
    parts = [terms.get(ref.node, None if ref.node in trained else set()) for ref in sources]
    if node.op == "Sub":
        parts[1] = None if node.inputs[1].node in trained else set()
    if node.name in receivers:
        return {node.name}.union(*filter(None, parts))
    return None if None in parts else set().union(*filter(None, parts))


def reduction(graph: Graph, loss: Ref, data: Collection[str], sizes: Collection[int]) -> str:
    """Say "sum" if a loss adds over the batch, and "mean" otherwise.

    `data` holds the nodes that depend on the batch, and `sizes` the batch's declared size.
    """
    pending, seen = [graph.nodes[loss.node]], {loss.node}
    while pending:
        node = pending.pop()
        if node.op in ("Sum", "Mean"):
            axes = graph.nodes[node.inputs[1].node]
            values = axes.attrs["value"].reshape(-1) if axes.op == "Const" else [0]
            if node.op == "Mean" and 0 in values:
                return "mean"
        if node.op in ("RealDiv", "Div", "DivNoNan") and _is_count(graph, node.inputs[1], sizes):
            return "mean"
        if "MatMul" not in node.op and not node.op.startswith(("Conv", "BiasAdd", "Exit")):
            new = {ref.node for ref in node.inputs if ref.node in data} - seen
            pending += [graph.nodes[name] for name in new if graph.nodes[name].op != "Shape"]
            seen |= new
    return "sum"


def _is_count(graph: Graph, ref: Ref, sizes: Collection[int]) -> bool:
    """Whether a divisor is the batch's size, or the sum of its weights."""
    node = graph.nodes[ref.node]
    if node.op == "Const" and node.attrs["value"].size == 1:
        return any(size > 1 and node.attrs["value"].item() % size == 0 for size in sizes)
    for _ in range(8):
        if node.op in ("Shape", "Size"):
            return True
        if node.op == "Sum":
            axes = graph.nodes[node.inputs[1].node]
            return axes.op != "Const" or 0 in axes.attrs["value"].reshape(-1)
        sources = [graph.nodes[ref.node] for ref in node.inputs]
        sources = [source for source in sources if source.op != "Const"]
        if not sources:
            break
        node = sources[-1]
    return False
