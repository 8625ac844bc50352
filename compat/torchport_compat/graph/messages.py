"""From a file to its MetaGraphDef. The content decides the format, since suffixes often mislead."""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import meta_graph_pb2

from torchport_compat.checkpoint.damage import Damage, Unsupported
from torchport_compat.errors import ConfigError, printable
from torchport_compat.files import read_text
from torchport_compat.graph import limits

_MESSAGES = {
    "savedmodel": "tensorflow.SavedModel",
    "meta": "tensorboard.MetaGraphDef",
    "graphdef": "tensorboard.GraphDef",
}
_FIRST_FIELD = re.compile(r"^\s*(\w+)\s*[:{<]", re.MULTILINE)
_TEXT_FORMATS = {
    **dict.fromkeys(["saved_model_schema_version", "meta_graphs"], "savedmodel"),
    **dict.fromkeys(["meta_info_def", "graph_def"], "meta"),
    **dict.fromkeys(["node", "versions", "version", "library"], "graphdef"),
}


class GraphDamage(Damage):
    """What is wrong with a graph's file."""

    remedy = "Copy, download or export it again."


def read_meta_graph(path: Path, tags: Collection[str] | None = None) -> tuple[str, Any, Any]:
    """Return the file's format, its GraphDef, and the MetaGraphDef around that, maybe empty."""
    size = path.stat().st_size
    if size > limits.MAX_BINARY_BYTES:
        raise Unsupported(f"it is over the limit of {limits.MAX_BINARY_BYTES:,} bytes")
    format, message = _parse_binary(path.read_bytes()) or _parse_text(path, size)
    if format == "graphdef":
        return format, message, _message_class("meta")()
    meta = _tagged(message.meta_graphs, tags, path) if format == "savedmodel" else message
    return format, meta.graph_def, meta


def _parse_binary(data: bytes) -> tuple[str, Any] | None:
    for format in ("graphdef", "meta", "savedmodel"):
        try:
            message = _message_class(format).FromString(data)
        except (DecodeError, UnicodeDecodeError):
            continue
        if _holds_graph(format, message):
            return format, message
    return None


def _parse_text(path: Path, size: int) -> tuple[str, Any]:
    not_a_graph = GraphDamage("it is cut short or damaged, or is not a TensorFlow graph")
    if size > limits.MAX_TEXT_BYTES:
        raise GraphDamage(
            "it is not a complete binary graph, and is over the limit of "
            f"{limits.MAX_TEXT_BYTES:,} bytes for one in text"
        )
    try:
        text = read_text(path, max_bytes=limits.MAX_TEXT_BYTES)
    except ConfigError:
        raise not_a_graph from None
    first = _FIRST_FIELD.search(text[:10_000])
    format = _TEXT_FORMATS.get(first[1]) if first else None
    if format is None:
        raise not_a_graph
    if text.count("{") > text.count("}") and not text.rstrip().endswith("}"):
        raise GraphDamage("it is cut short")  # parsing up to the cut can take a minute
    message = _message_class(format)()
    try:
        text_format.Parse(text, message, allow_unknown_field=True, descriptor_pool=_pool())
    except (text_format.ParseError, RecursionError, ValueError) as error:
        raise GraphDamage(f"its text is cut short or malformed ({str(error)[:200]})") from error
    if not _holds_graph(format, message):
        raise not_a_graph
    return format, message


def _holds_graph(format: str, message: Any) -> bool:
    """Whether it has nodes. The bytes of one message often parse as another, to no sense."""
    if format == "savedmodel":
        return any(_holds_graph("meta", meta) for meta in message.meta_graphs)
    nodes = (message.graph_def if format == "meta" else message).node
    return bool(nodes and nodes[0].name and nodes[0].op.isprintable() and nodes[0].op)


def _tagged(metas: Any, tags: Collection[str] | None, path: Path) -> Any:
    tag_sets = [set(meta.meta_info_def.tags) for meta in metas]
    if tags is None:
        ranks = [(found != {"serve"}, "serve" not in found) for found in tag_sets]
        return metas[ranks.index(min(ranks))]
    if set(tags) not in tag_sets:
        present = " and ".join(str(sorted(found)) for found in tag_sets)
        raise ConfigError(printable(f"{path} has no graph tagged {sorted(tags)}, only {present}."))
    return metas[tag_sets.index(set(tags))]


def _message_class(format: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(_MESSAGES[format]))


@cache
def _pool() -> Any:
    """TensorBoard's messages and the two that it lacks, in a pool that clashes with nobody's."""
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(file: Any) -> None:
        if file.name not in added:
            added.add(file.name)
            for dependency in file.dependencies:
                add(dependency)
            pool.AddSerializedFile(file.serialized_pb)

    add(meta_graph_pb2.DESCRIPTOR)
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="saved_model.proto", package="tensorflow")
    file.dependency.append(meta_graph_pb2.DESCRIPTOR.name)
    file.message_type.add(name="SavedModel").field.add(
        name="meta_graphs",
        number=2,
        label=field.LABEL_REPEATED,
        type=field.TYPE_MESSAGE,
        type_name=f".{_MESSAGES['meta']}",
    )
    file.message_type.add(name="AssetFileDef")  # a SavedModel in text spells this type out
    pool.Add(file)
    return pool
