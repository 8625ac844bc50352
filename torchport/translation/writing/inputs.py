"""The names of a program's inputs: their nodes' or a signature's, or else what they are used as."""

import re

from torchport.translation.identifiers import Namespace, identifier
from torchport.translation.ir import Program, Request, Value
from torchport_compat.graph import Graph, Ref

_UNTOLD = ("placeholder", "iterator_get_next", "get_next", "dequeue", "queue")
_PASSING = frozenset({"Cast", "ExpandDims", "Reshape", "Squeeze", "Transpose"})
_FARTHEST = 8  # operations that are looked at
# What an input is, if it is an op's input at this index.
_USES = {
    ("GatherV2", 1): "ids",
    ("ReverseSequence", 1): "lengths",
    ("SoftmaxCrossEntropyWithLogits", 1): "labels",
    ("SparseSoftmaxCrossEntropyWithLogits", 1): "labels",
}


def name_inputs(graph: Graph, request: Request, program: Program) -> dict[Ref, str]:
    """A different identifier for each input."""
    wanted = []
    for ref in request.inputs:
        node = graph.nodes[ref.node]
        leaf = identifier(request.names.get(ref) or node.name.rpartition("/")[2], "input")
        is_untold = leaf.startswith(identifier(node.op)) or leaf.rstrip("_0123456789") in _UNTOLD
        is_untold = (is_untold or "dequeue" in leaf) and ref not in request.names
        wanted.append(_use(program.inputs[ref], program) if is_untold else leaf)
    return dict(zip(request.inputs, Namespace().take_all(wanted), strict=True))


def _use(given: Value, program: Program) -> str:
    values = [given]
    for value in values:
        for op in program.users.get(value, ())[:_FARTHEST]:
            if column := re.search(r"(?:input_layer|input_from_feature_columns)/([^/]+)/", op.name):
                return identifier(column[1], "input")
            if found := _USES.get((op.kind, op.inputs.index(value))):
                return found
            if op.kind == "OneHot" and value is op.inputs[0]:
                readers = program.users.get(op.outputs[0], ())
                return "ids" if any(x.kind == "MatMul" for x in readers) else "labels"
            if op.kind == "Mul" and value.is_float and not given.is_float and given.rank == 2:
                return "mask"
            if op.kind in _PASSING and value is op.inputs[0] and len(values) < _FARTHEST:
                values.append(op.outputs[0])
    is_image = given.shape is not None and given.rank == 4 and given.shape[3] in (1, 3)
    return "images" if is_image else "x"
