"""One function of a SavedModel as a flat graph, in which any tensor can be named."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchport.translation.ir import MAX_DEPTH
from torchport.translation.normalize.writes import Writes, called_function
from torchport.translation.saved_model.scopes import Scopes, unused
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.graph import Graph, Node, Ref, Signature, TensorSpec, Variable
from torchport_compat.graph.limits import MAX_NODES
from torchport_compat.graph.object_info import Trace


def open_signature(graph: Graph, scopes: Scopes, key: str) -> Graph:
    """The graph of one signature, whose inputs and outputs are called by their keys."""
    signature = graph.signatures[key]
    flat = _Inliner(graph, scopes, [*signature.inputs, *signature.outputs])
    known = {spec.ref: flat.placeholder(name, spec) for name, spec in signature.inputs.items()}
    results = [spec.ref for spec in signature.outputs.values()]
    needed = graph.needed(ref.node for ref in results)
    nodes = {name: node for name, node in graph.nodes.items() if name in needed}
    known |= {Ref(name): flat.stored(name) for name in nodes if name in graph.variables}
    return flat.graph(key, signature.outputs, flat.body(nodes, known, results))


def open_trace(graph: Graph, scopes: Scopes, key: str, trace: Trace, scope: str = "") -> Graph:
    """The same for a traced function, which becomes the signature `key`."""
    flat = _Inliner(graph, scopes, [*(spec.ref.node for spec in trace.inputs), *trace.outputs])
    inputs = [flat.placeholder(spec.ref.node, spec) for spec in trace.inputs]
    results = flat.call(trace.function, [*inputs, *map(flat.stored, trace.captured)], scope, 0)
    outputs = {name: TensorSpec(Ref(name), None, None) for name in trace.outputs}
    return flat.graph(key, outputs, results)


class _Inliner:
    """Collects nodes in the order in which they run, which makes control edges needless.

    Loops and branches keep their functions.
    """

    def __init__(self, graph: Graph, scopes: Scopes, keys: Sequence[str]) -> None:
        self._graph, self._scopes = graph, scopes
        self._nodes: dict[str, Node] = {}
        self._taken = set(keys)
        self._inputs: dict[str, TensorSpec] = {}
        self._stored: dict[str, Ref] = {}
        self._variables: dict[str, Variable] = {}
        self._calls = 0

    def placeholder(self, key: str, spec: TensorSpec) -> Ref:
        name = unused(key, self._nodes)
        attrs = {"dtype": spec.dtype, "shape": spec.shape}
        self._nodes[name] = Node(name, "Placeholder", attrs=attrs)
        self._inputs[name] = spec._replace(ref=Ref(name))
        self._taken.add(name)
        return Ref(name)

    def stored(self, name: str | None) -> Ref:
        """A variable or a constant. None is a resource such as a table, which no op can read."""
        if name is None:
            return self._add(Node("table", "HashTableV2"))
        if name not in self._stored:
            node, variable = self._graph.nodes[name], self._graph.variables.get(name)
            wanted = self._scopes.of_variable(name) if variable else name
            self._stored[name] = ref = self._add(node._replace(name=wanted))
            if variable:
                self._variables[ref.node] = variable._replace(name=ref.node)
        return self._stored[name]

    def body(
        self,
        nodes: Mapping[str, Node],
        known: dict[Ref, Ref],
        results: Sequence[Ref],
        scope: str = "",
        depth: int = 0,
    ) -> list[Ref]:
        """Add nodes under a scope, and return their results. `known` has their arguments."""

        def moved(ref: Ref) -> Ref:
            if ref in known:
                return known[ref]
            if ref.node not in added:
                raise self._refusal(f"it reads {ref}, which that node does not give")
            return Ref(added[ref.node], ref.output)

        added: dict[str, str] = {}
        for node in (node for name, node in nodes.items() if Ref(name) not in known):
            inputs, own = [*map(moved, node.inputs)], self._scopes.of_node(node.name, scope)
            function = called_function(self._graph, node)
            if function is not None and not function.gradient:
                outputs = self.call(function.name, inputs, own, depth + 1)
                known |= {Ref(node.name, index): ref for index, ref in enumerate(outputs)}
            else:
                name = f"{own}/{node.name.rpartition('/')[2]}".lstrip("/")
                added[node.name] = self._add(Node(name, node.op, (*inputs,), (), node.attrs)).node
        return [*map(moved, results)]

    def call(self, name: str, inputs: Sequence[Ref], scope: str, depth: int) -> list[Ref]:
        function = self._graph.functions[name]
        self._calls += 1
        if len(function.inputs) != len(inputs):
            raise self._refusal(f"its function {name!r} is called with the wrong arguments")
        if depth > MAX_DEPTH:
            raise self._refusal(f"its calls are nested deeper than the limit of {MAX_DEPTH}")
        if len(self._nodes) + self._calls > MAX_NODES:
            raise self._refusal(f"its functions unfold to more than {MAX_NODES:,} nodes")
        known = dict(zip(map(Ref, function.inputs), inputs, strict=True))
        variables = {ref.node: None for ref in inputs if ref.node in self._variables}
        if len(variables) < len(self._variables):
            scope = self._scopes.of_call([*variables], scope)
        return self.body(function.nodes, known, function.outputs, scope, depth)

    def graph(self, key: str, declared: Mapping[str, TensorSpec], results: Sequence[Ref]) -> Graph:
        """The graph of all that the results need, and of all that changes a variable."""
        whole = replace(self._graph, nodes=self._nodes, variables=self._variables)
        outputs = {}
        for (label, spec), ref in zip(declared.items(), results, strict=True):
            found = whole.spec(ref)
            dtype = spec.dtype or found.dtype or "float32"
            shape = found.shape if spec.shape is None else spec.shape
            name = unused(label, self._nodes)
            attrs = {"T": dtype, "_output_shapes": (shape,)}
            self._nodes[name] = Node(name, "Identity", (ref,), (), attrs)
            outputs[label] = TensorSpec(Ref(name), dtype, shape)
        writes = Writes(whole)
        roots = [node.name for node in self._nodes.values() if writes.of(node)]
        kept = whole.needed([*self._inputs, *roots, *(x.ref.node for x in outputs.values())])
        return replace(
            whole,
            nodes={name: node for name, node in self._nodes.items() if name in kept},
            variables={name: x for name, x in self._variables.items() if name in kept},
            signatures={key: Signature(self._inputs, outputs)},
            collections={},
        )

    def _add(self, node: Node) -> Ref:
        name = unused(node.name, self._taken, len(self._taken) if node.inputs else 1)
        self._taken.add(name)
        self._nodes[name] = node._replace(name=name)
        return Ref(name)

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(printable(f"Cannot translate {self._graph.path}: {reason}."))
