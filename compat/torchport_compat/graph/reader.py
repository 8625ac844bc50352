"""Reading a graph with all that belongs to it."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto.variable_pb2 import VariableDef

from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.checkpoint.damage import Unsupported, reading
from torchport_compat.files import StrPath
from torchport_compat.graph import limits
from torchport_compat.graph.attributes import decode_dtype, decode_shape
from torchport_compat.graph.graph import Graph
from torchport_compat.graph.locate import checkpoint_beside, locate_graph
from torchport_compat.graph.messages import read_meta_graph
from torchport_compat.graph.nodes import read_functions, read_nodes
from torchport_compat.graph.objects import with_objects
from torchport_compat.graph.registry import Registry
from torchport_compat.graph.structure import Node, Ref, Signature, TensorSpec
from torchport_compat.graph.variables import VARIABLE_OPS, find_variables


def read_graph(
    path: StrPath, *, checkpoint: StrPath | None = None, tags: Collection[str] | None = None
) -> Graph:
    """Read a TensorFlow graph. Constants and variables are decoded when they are asked for.

    Args:
        path: A model directory, a checkpoint, a `.meta` file, a SavedModel, or a GraphDef in binary
            or text, frozen or not.
        checkpoint: Where the variables are, if not beside the graph.
        tags: Which of a SavedModel's graphs to read. By default, the one for serving.

    Returns:
        The graph.

    Raises:
        CheckpointError: If there is no graph, or it is damaged or past a limit.

    Example:
        >>> from torchport.demo import copy_run
        >>> read_graph(copy_run("tf_run")).nodes["net/logits/MatMul"].op
        'MatMul'
    """
    file, named = locate_graph(path)
    with reading(file):
        format, graph_def, meta = read_meta_graph(file, tags)
        library = graph_def.library
        count = len(graph_def.node) + sum(len(function.node_def) for function in library.function)
        if count > limits.MAX_NODES:
            raise Unsupported(f"its {count:,} nodes are over the limit of {limits.MAX_NODES:,}")
        declared = [*meta.meta_info_def.stripped_op_list.op]
        registry = Registry(declared + [function.signature for function in library.function])
        nodes = read_nodes(graph_def, registry, file)
        graph = Graph(
            file,
            format,
            nodes,
            registry.output_dtypes,
            functions=read_functions(library, registry, file),
            collections=_collections(meta, nodes),
            signatures=_signatures(meta, nodes),
            producer=graph_def.versions.producer,
        )
        if any(node.op in VARIABLE_OPS for node in nodes.values()):
            source = checkpoint or named
            saved = open_checkpoint(source) if source else checkpoint_beside(file)
            variables = find_variables(graph, Ref.parse(meta.saver_def.restore_op_name).node, saved)
            graph = replace(graph, variables=variables, checkpoint=saved)
        has_objects = meta.HasField("object_graph_def")
        return with_objects(graph, meta.object_graph_def) if has_objects else graph


def _collections(meta: Any, nodes: dict[str, Node]) -> dict[str, tuple[str, ...]]:
    collections = {}
    for key, collection in sorted(meta.collection_def.items()):
        names = [*collection.node_list.value, *map(_variable_name, collection.bytes_list.value)]
        if present := tuple(name for name in names if Ref.parse(name).node in nodes):
            is_variable = (nodes[Ref.parse(name).node].op in VARIABLE_OPS for name in present)
            if collection.node_list.value or all(is_variable):
                collections[key] = present
    return collections


def _variable_name(data: bytes) -> str:
    """The node that a VariableDef names. Collections also hold other messages, and pickles."""
    try:
        return Ref.parse(VariableDef.FromString(data).variable_name).node
    except (DecodeError, UnicodeDecodeError):
        return ""


def _signatures(meta: Any, nodes: dict[str, Node]) -> dict[str, Signature]:
    def specs(infos: Any) -> dict[str, TensorSpec]:
        return {
            key: TensorSpec(ref, decode_dtype(info.dtype), decode_shape(info.tensor_shape))
            for key, info in sorted(infos.items())
            if (ref := Ref.parse(info.name)).node in nodes
        }

    return {
        key: Signature(specs(signature.inputs), specs(signature.outputs))
        for key, signature in sorted(meta.signature_def.items())
        if not key.startswith("__saved_model")  # the ops that initialize or train
    }
