"""TensorFlow's graph files as plain data: `.meta`, SavedModel, and GraphDef in binary or text."""

from torchport_compat.graph.graph import Graph
from torchport_compat.graph.reader import read_graph
from torchport_compat.graph.structure import (
    Function,
    FunctionRef,
    Node,
    Partition,
    Ref,
    Shape,
    Signature,
    TensorSpec,
    Variable,
)

__all__ = [
    "Function",
    "FunctionRef",
    "Graph",
    "Node",
    "Partition",
    "Ref",
    "Shape",
    "Signature",
    "TensorSpec",
    "Variable",
    "read_graph",
]
