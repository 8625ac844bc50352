"""What `torchport inspect --graph` prints."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from textwrap import indent

from torchport.translation import edges
from torchport.translation.choosing import choose, describe
from torchport.translation.normalize.modes import mode_placeholders
from torchport.translation.reach import downstream
from torchport.translation.saved_model import flatten, saved_functions
from torchport.translation.training.analysis import analyse, training_ops
from torchport.translation.training.gradients import Gradients
from torchport.translation.training.summary import summarize
from torchport_compat.errors import ConfigError, TorchportError, printable
from torchport_compat.graph import Graph, Node, Ref, TensorSpec
from torchport_compat.printing import counted, first_lines, listed, shape_text, table

_MOST_LAYERS, _MOST_OPS = 200, 8
_ROLES = {"keep_prob": "a dropout's keep_prob", "rate": "a dropout's rate"}


def overview(graph: Graph, is_shown: Callable[[str], bool]) -> str:
    """A graph's inputs, outputs, layers and training ops. `is_shown` filters the layers."""
    heading = f"format: {graph.format}, {counted(len(graph.nodes), 'node')}"
    return "\n\n".join([f"{printable(str(graph.path))}\n{heading}", *_sections(graph, is_shown)])


def _sections(graph: Graph, is_shown: Callable[[str], bool]) -> Iterator[str]:
    for key, signature in graph.signatures.items():
        for side, specs in zip(("takes", "gives"), signature, strict=True):
            names = {spec.ref: name for name, spec in specs.items()}
            text = _by_key(specs) if graph.has_objects else describe(graph, names, names)
            yield printable(f"Signature {key!r} {side}:") + f"\n{text}"
    if graph.objects is not None:
        if functions := [key for key in saved_functions(graph.objects) if "." not in key]:
            yield printable(f"Functions, which --signature also takes: {listed(functions, 20)}.")
        try:
            graph = flatten(graph)
        except ConfigError as error:
            yield str(error)
            return
    modes = mode_placeholders(graph)
    try:
        choice = choose(graph, modes=modes)
        for side, refs in (("inputs", choice.inputs), ("outputs", choice.outputs)):
            heading = printable(f"{side.capitalize()} ({choice.reasons[side]}):")
            yield f"{heading}\n{describe(graph, refs, choice.names)}"
    except TorchportError as error:
        yield str(error)
    if modes:
        roles = {Ref(name): _ROLES.get(role, f"true in {role}") for name, role in modes.items()}
        yield f"Switches, which follow train() and eval():\n{describe(graph, roles, roles)}"
    rows = [row for row in (_keras_layers if graph.keras else _layers)(graph) if is_shown(row[0])]
    if rows:
        lines = first_lines(table(rows).splitlines(), _MOST_LAYERS, "... and {} more; use --filter")
        yield "Layers:\n" + indent("\n".join(lines), "  ")
    ops = training_ops(graph)
    for op in ops[:_MOST_OPS]:
        try:
            text = table(list(summarize(analyse(graph, op))))
        except TorchportError as error:
            text = str(error)
        yield printable(f"Training op {op}:") + "\n" + indent(text, "  ")
    if len(ops) > _MOST_OPS or not ops:
        yield f"It has {len(ops):,} training ops in all." if ops else "It has no training op."


def _by_key(specs: Mapping[str, TensorSpec]) -> str:
    rows = [[key, spec.dtype or "", shape_text(spec.shape)] for key, spec in specs.items()]
    return indent(table(rows), "  ") if rows else "  nothing"


def _keras_layers(graph: Graph) -> list[list[str]]:
    """Each call of a layer, by the name that --input and --output take, with its weights."""
    weights = defaultdict(list)
    for name, variable in graph.variables.items():
        weights[name.rpartition("/")[0]].append(
            f"{name.rpartition('/')[2]} {shape_text(variable.shape)}"
        )
    named = (x for x in graph.nodes.values() if x.op == "Identity" or "label" in x.attrs)
    return [
        [node.name, shape_text(graph.spec(Ref(node.name)).shape), ", ".join(weights[node.name])]
        for node in named
    ]


def _layers(graph: Graph) -> list[list[str]]:
    """Each scope of weights, with the ops in which data first meets them."""
    gradients = Gradients(graph)
    data = downstream(graph, [name for name, node in graph.nodes.items() if edges.is_source(node)])
    forward = graph.nodes.keys() - downstream(graph, filter(gradients.holds, graph.nodes))
    scopes: dict[str, dict[str, tuple[str, str]]] = defaultdict(dict)
    for node in graph.nodes.values():
        if node.name in data and node.name in forward and node.op not in ("Switch", "RefSwitch"):
            for weight in filter(None, (_weight(graph, ref) for ref in node.inputs)):
                scope, _, leaf = weight.name.rpartition("/")
                held = graph.variables.get(weight.name) or graph.spec(Ref(weight.name))
                shape = shape_text(held.shape)
                scopes[scope or leaf].setdefault(weight.name, (node.op, f"{leaf} {shape}"))
    return [
        [
            scope,
            ", ".join(dict.fromkeys(op for op, _ in own.values())),
            ", ".join(t for _, t in own.values()),
        ]
        for scope, own in scopes.items()
    ]


def _weight(graph: Graph, ref: Ref) -> Node | None:
    """The variable that a tensor is a reading or a masking of, also once it has been frozen."""
    node, reader = graph.nodes[ref.node], None
    while node.op in (
        "Identity",
        "ReadVariableOp",
        "Enter",
        "Switch",
        "ExpandDims",
        "Reshape",
        "Transpose",
        "Mul",
    ):
        sources = [graph.nodes[source.node] for source in node.inputs]
        if node.op == "Mul":
            sources = [source for source in sources if source.name.endswith("/read")]
            sources.sort(key=lambda source: "mask" in source.name)
        if not sources:
            return None
        node, reader = sources[0], node
    variable = graph.variables.get(node.name)
    if variable is not None:
        return (
            node
            if (variable.trainable is not False or graph.has_objects) and "float" in variable.dtype
            else None
        )
    is_frozen = node.op == "Const" and reader is not None and reader.name == f"{node.name}/read"
    return node if is_frozen else None
