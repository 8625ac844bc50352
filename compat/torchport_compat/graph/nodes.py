"""NodeDefs and FunctionDefs as nodes, checked and in the order in which they can run."""

from collections import ChainMap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from torchport_compat.graph.attributes import Attributes, decode, decode_dtype
from torchport_compat.graph.messages import GraphDamage
from torchport_compat.graph.registry import Registry
from torchport_compat.graph.structure import Function, Node, Ref

_BACK_EDGES = ("NextIteration", "RefNextIteration")
_LAST_WITHOUT_SCALAR_PLACEHOLDERS = 21  # up to this version, an empty shape meant an unknown one


def read_nodes(graph_def: Any, registry: Registry, path: Path) -> dict[str, Node]:
    """The nodes of a GraphDef."""
    is_old = graph_def.versions.producer <= _LAST_WITHOUT_SCALAR_PLACEHOLDERS
    nodes = []
    for message in graph_def.node:
        op, inputs, controls = message.op, [], []
        for name in message.input:
            if name.startswith("^"):
                controls.append(name[1:])
            else:
                inputs.append(Ref.parse(name) if ":" in name else Ref(name))
        defaults, kinds, count = registry.declaration(op)
        if count not in (None, len(inputs)):
            raise GraphDamage(f"its {op} {message.name!r} has {len(inputs)} inputs, not {count}")
        attrs: Any = Attributes(message, defaults, kinds, path)
        if is_old and op == "Placeholder" and attrs["shape"] == ():
            # They had no way to declare a shape that is partly known, but the note may hold it.
            noted = attrs.get("_output_shapes") or ()
            attrs = ChainMap({"shape": None, "_output_shapes": noted * all(noted)}, attrs)
        nodes.append(Node(message.name, op, tuple(inputs), tuple(controls), attrs))
    ordered = _in_order(_by_name(nodes))
    for ref in {ref for node in nodes for ref in node.inputs if ref.output}:
        dtypes = registry.output_dtypes(ordered[ref.node])
        if dtypes is not None and ref.output >= len(dtypes):
            raise GraphDamage(f"one of its nodes reads {str(ref)!r}, which is not there")
    return ordered


def read_functions(library: Any, registry: Registry, path: Path) -> dict[str, Function]:
    """The functions of a FunctionDefLibrary."""
    gradients = {entry.function_name: entry.gradient_func for entry in library.gradient}
    functions = (_read_function(message, registry, path) for message in library.function)
    return {f.name: f._replace(gradient=gradients.get(f.name)) for f in functions}


def _read_function(message: Any, registry: Registry, path: Path) -> Function:
    signature = message.signature
    arguments = []
    for index, argument in enumerate(signature.input_arg):
        declared = message.arg_attr[index].attr if index in message.arg_attr else {}
        shapes = decode(declared["_output_shapes"]) if "_output_shapes" in declared else ()
        attrs = {"dtype": decode_dtype(argument.type), "shape": shapes[0] if shapes else None}
        arguments.append(Node(argument.name, "Placeholder", attrs=attrs))
    body = (
        Node(node.name, node.op, attrs=Attributes(node, *registry.declaration(node.op)[:2], path))
        for node in message.node_def
    )
    nodes = _by_name([*arguments, *body])

    def resolve(name: str) -> Ref:
        """Read "argument", or "node:output:index"."""
        ref = Ref.parse(name)
        node, _, output = ref.node.partition(":")
        if node not in nodes:
            raise GraphDamage(f"its function {signature.name!r} reads {name!r}, which is not there")
        return Ref(node, ref.output + (registry.first_output(nodes[node], output) if output else 0))

    for node in message.node_def:
        nodes[node.name] = nodes[node.name]._replace(
            inputs=tuple(resolve(name) for name in node.input if not name.startswith("^")),
            controls=tuple(name[1:] for name in node.input if name.startswith("^")),
        )
    return Function(
        signature.name,
        tuple(argument.name for argument in arguments),
        tuple(resolve(message.ret.get(output.name, "")) for output in signature.output_arg),
        tuple(sorted(message.control_ret.values())),
        _in_order(nodes),
    )


def _by_name(nodes: Iterable[Node]) -> dict[str, Node]:
    named: dict[str, Node] = {}
    for node in nodes:
        if not node.name or not node.op:
            raise GraphDamage("one of its nodes has no name or no op")
        if named.setdefault(node.name, node) is not node:
            raise GraphDamage(f"two of its nodes are called {node.name!r}")
    return named


def _in_order(nodes: dict[str, Node]) -> dict[str, Node]:
    """Keep the stored order, but move each node's sources ahead of it."""
    ordered: dict[str, Node] = {}
    for first in nodes.values():
        if first.name in ordered:
            continue
        path, entered = [(first, _sources(first))], {first.name}
        while path:
            node, sources = path[-1]
            for name in sources:
                if name in ordered:
                    continue
                source = nodes.get(name)
                if source is None:
                    raise GraphDamage(f"its node {node.name!r} reads {name!r}, which is not there")
                if source.op in _BACK_EDGES and node.op in ("Merge", "RefMerge"):
                    continue
                if name in entered:
                    raise GraphDamage(f"its node {name!r} depends on itself, outside any loop")
                entered.add(name)
                path.append((source, _sources(source)))
                break
            else:
                ordered[node.name] = node
                path.pop()
    return ordered


def _sources(node: Node) -> Iterator[str]:
    return iter([ref.node for ref in node.inputs] + list(node.controls))
