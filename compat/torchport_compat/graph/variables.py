"""Each variable's place in the checkpoint, which the graph's restore ops give."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.tensor_info import tensor_name
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.graph.graph import Graph
from torchport_compat.graph.messages import GraphDamage
from torchport_compat.graph.structure import Function, Node, Partition, Ref, Variable

VARIABLE_OPS = frozenset({"Variable", "VariableV2", "VarHandleOp"})

_RESTORES = ("Restore", "RestoreSlice", "RestoreV2")
_SLICE = re.compile(r"((?:\d{1,18} )+)((?:-|\d{1,18},\d{1,18})(?::(?:-|\d{1,18},\d{1,18}))*)")


class _Place(NamedTuple):
    key: str
    partition: Partition | None = None


def find_variables(
    graph: Graph, restore_op: str, checkpoint: Checkpoint | None
) -> dict[str, Variable]:
    """Describe the variables of `graph`, whose own saver restores by running `restore_op`."""
    own = graph.needed([restore_op]) if restore_op in graph.nodes else set()
    places: dict[str, list[tuple[int, _Place]]] = defaultdict(list)
    for assignment, name, place in _restored(graph.nodes, graph.functions):
        # Other savers may warm-start a variable, or load its moving average in its place.
        is_namesake = re.sub(r"/part_\d+(?=/|$)", "", name) == place.key
        places[name].append((0 if assignment in own else 1 if is_namesake else 3, place))

    trainable = set(graph.collections.get("trainable_variables", ()))
    variables = {}
    for node in graph.nodes.values():
        if node.op in VARIABLE_OPS:
            is_trainable = node.name in trainable if trainable else None
            variable = Variable(
                node.name, None, node.attrs["dtype"], node.attrs["shape"], is_trainable
            )
            ranked = sorted([*places[node.name], (2, _Place(node.name))], key=lambda pair: pair[0])
            variables[node.name] = _placed(variable, (place for _, place in ranked), checkpoint)
    return variables


def _placed(
    variable: Variable, places: Iterable[_Place], checkpoint: Checkpoint | None
) -> Variable:
    place = next((place for place in places if place.key in (checkpoint or ())), None)
    if checkpoint is None or place is None:
        return variable
    saved = checkpoint.info(place.key).shape
    expected = place.partition.full_shape if place.partition else variable.shape
    # An old graph gives an empty shape to a variable whose shape is open.
    if expected and None not in expected and expected != saved:
        raise CheckpointError(
            printable(
                f"{checkpoint.path} holds {place.key!r} with the shape {list(saved)}, and the "
                f"graph needs {list(expected)}. Give the graph and the checkpoint of one run."
            )
        )
    shape = variable.shape if place.partition else saved
    return variable._replace(key=place.key, shape=shape, partition=place.partition)


def _restored(
    nodes: Mapping[str, Node], functions: Mapping[str, Function]
) -> Iterator[tuple[str, str, _Place]]:
    """Each node that restores a variable, with the variable and the place that it reads."""
    for node in nodes.values():
        if node.op in ("Assign", "AssignVariableOp") and len(node.inputs) == 2:
            if place := _place_read(nodes, node.inputs[1]):
                yield node.name, node.inputs[0].node, place
        elif node.op == "StatefulPartitionedCall" and node.attrs["f"].name in functions:
            function = functions[node.attrs["f"].name]  # TensorFlow 2 restores in a function
            passed = dict(zip(function.inputs, node.inputs, strict=False))
            for _, argument, place in _restored(function.nodes, {}):
                if argument in passed:
                    yield node.name, passed[argument].node, place


def _place_read(nodes: Mapping[str, Node], ref: Ref) -> _Place | None:
    while (node := nodes[ref.node]).op in ("Identity", "Reshape") and node.inputs:
        ref = node.inputs[0]
    if node.op not in _RESTORES:
        return None
    texts = []
    for source in (nodes[argument.node] for argument in node.inputs[1:3]):
        if source.op != "Const" or source.attrs["dtype"] != "string":
            return None
        values = source.attrs["value"].reshape(-1)
        if ref.output >= len(values):
            raise GraphDamage(f"its node {node.name!r} restores fewer tensors than are read")
        texts.append(tensor_name(values[ref.output]))
    if not texts:
        return None
    return _Place(texts[0], _partition(texts[1]) if len(texts) > 1 and texts[1] else None)


def _partition(text: str) -> Partition:
    """Read "10 4 5,5:-": the whole's shape, then each axis's start and length."""
    found = _SLICE.fullmatch(text)
    if found is None or len(found[1].split()) != len(found[2].split(":")):
        raise GraphDamage(f"it describes a part of a variable as {text[:80]!r}")
    shape = tuple(map(int, found[1].split()))
    region = []
    for size, extent in zip(shape, found[2].split(":"), strict=True):
        start, length = (0, size) if extent == "-" else map(int, extent.split(","))
        region.append(slice(start, start + length))
    return Partition(shape, tuple(region))
