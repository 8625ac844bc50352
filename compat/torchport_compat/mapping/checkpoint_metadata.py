"""What a checkpoint knows of its variables besides their values."""

import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.roles import VALUE_SUFFIX
from torchport_compat.checkpoint.roles.keras import NUMBERED_VARIABLE
from torchport_compat.errors import CheckpointError, TorchportWarning
from torchport_compat.graph import read_graph
from torchport_compat.mapping.forward_graph import ForwardGraph
from torchport_compat.mapping.keras_config import KerasLayer, KerasModel, settings_of
from torchport_compat.mapping.names import NameParts

MAX_TEXT_GRAPH_BYTES = 32 * 2**20  # text is parsed in Python, at about a megabyte a second

# These reach the same variables as the layers do, but by paths that name no layer.
_LISTS = re.compile(
    r"_?(all_|(non_)?trainable_)?(variables|weights)|keras_api|signatures|.*optimizer.*"
)
_STOCK_MODEL = re.compile(r"(sequential|functional|model)(_\d+)?")
_LISTED_LAYERS = re.compile(r"(.*/)?(layer(_with_weights)?-\d+|_operations/\d+|_layers/\d+)/")


@dataclass
class CheckpointMetadata:
    """Names, order and settings, from whichever records the checkpoint has.

    Attributes:
        graph: The graph, if it lies beside the variables.
        paths: For a variable whose name is only a key, a path that names its layer.
        aliases: Another path of a variable.
        order: Each variable's place in an object graph or a Keras file.
        unordered_in: For a variable, the object inside which nothing records the order of running,
            such as a subclassed model.
        keras_model: The layers in Keras's configuration.
        keras_layers: For a variable, the innermost of those that holds it.
        configs: Keras's settings for each layer, by its name.
        is_tf1: Whether TensorFlow 1's saver wrote it.
        keras_version: The version of Keras that wrote an HDF5 file.
    """

    graph: ForwardGraph | None = None
    paths: dict[str, NameParts] = field(default_factory=dict)
    aliases: dict[str, NameParts] = field(default_factory=dict)
    order: dict[str, int] = field(default_factory=dict)
    unordered_in: dict[str, NameParts] = field(default_factory=dict)
    keras_model: KerasModel | None = None
    keras_layers: dict[str, KerasLayer] = field(default_factory=dict)
    configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    is_tf1: bool = False
    keras_version: str | None = None

    def path(self, variable: str) -> NameParts:
        return self.paths.get(variable) or split_name(variable)

    def config(self, variable: str) -> dict[str, Any]:
        """The settings of the innermost Keras layer that holds a variable."""
        path = self.aliases.get(variable) or self.path(variable)
        found = (self.configs.get(part) for part in reversed(path))
        return next(filter(None, found), {})

    def channel_axis(self, variable: str) -> int | None:
        """Where the channels were in the map that a variable's layer reads, if it reads one."""
        use = self.graph.uses.get(variable) if self.graph else self.keras_layers.get(variable)
        return use.channel_axis if use else None

    @property
    def channels_first(self) -> bool:
        """Whether the model flattens its feature maps channels-first, as an NCHW one does."""
        if self.graph:
            return self.graph.channels_first
        first = [c for c in self.configs.values() if c.get("data_format") == "channels_first"]
        # Keras's Flatten moves the channels last when it is told that they come first.
        return bool(first) and all(config["class_name"] != "Flatten" for config in first)


def read_metadata(checkpoint: Checkpoint) -> CheckpointMetadata:
    metadata = CheckpointMetadata()
    if checkpoint.graph_path:
        metadata.graph = _read_graph(checkpoint.graph_path, checkpoint)
    config = checkpoint.keras_config()
    metadata.configs = dict(layer_configs(config))
    if (objects := checkpoint.object_graph()) is not None:
        _read_objects(metadata, objects.nodes)
        if config and not metadata.graph:
            metadata.keras_model = model = KerasModel(config)
            metadata.keras_layers = {k: model.find_named(x) for k, x in metadata.aliases.items()}
    else:
        metadata.is_tf1 = checkpoint.format not in ("hdf5", "keras")
    if layers := checkpoint.keras_layers():
        metadata.keras_version = checkpoint.keras_version()
        is_numbered = all(NUMBERED_VARIABLE.fullmatch(names[0]) for names in layers.values())
        metadata.keras_model = model = KerasModel(config)
        (_read_numbered if is_numbered else _read_listed)(metadata, checkpoint, model)
    return metadata


def split_name(variable: str) -> NameParts:
    """A variable's name in parts, less what only says how it was stored."""
    name = variable.removesuffix(VALUE_SUFFIX).removesuffix("/ExponentialMovingAverage")
    parts = [part for part in name.removesuffix(":0").replace("\\", "/").split("/") if part] or [
        name
    ]
    if parts[0] == "model_weights" and len(parts) > 2:
        del parts[0]
    if len(parts) > 2 and parts[0] == parts[1] and variable.endswith(":0"):
        del parts[0]  # HDF5 keeps `dense/kernel:0` in a group called `dense`
    return tuple(parts)


def _read_objects(metadata: CheckpointMetadata, nodes: Any) -> None:
    found = list(_walk_objects(nodes))
    # Keras 3 does not track a list of layers. Only its optimizer then has them all in order.
    unnamed = {key for key, path, _ in found if not path}
    trained = _trained_variables(nodes)
    is_untracked = not unnamed.isdisjoint(trained)
    keys = [*(trained if is_untracked else ()), *(key for key, _, _ in found)]
    metadata.order = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    for key, path, full_name in found:
        metadata.paths[key] = path or split_name(full_name or key)
        metadata.aliases[key] = split_name(full_name or key)
        if metadata.graph and key in metadata.graph.uses:
            continue
        if path or is_untracked or not _STOCK_MODEL.fullmatch(metadata.aliases[key][0]):
            metadata.unordered_in[key] = _outermost_custom_object(path)


def _walk_objects(nodes: Any) -> Iterator[tuple[str, NameParts, str]]:
    """Each variable's key, path and own name, in the order in which attributes were set."""
    seen = set()
    pending: list[tuple[int, NameParts]] = [(0, ())] if nodes else []
    postponed: list[int] = []
    while pending or postponed:
        is_named = bool(pending)
        index, path = pending.pop() if is_named else (postponed.pop(), ())
        if index in seen:
            continue
        seen.add(index)
        for value in nodes[index].attributes:
            if value.name == "VARIABLE_VALUE":
                yield value.checkpoint_key, path, value.full_name
        for child in reversed(nodes[index].children):
            # A variable itself may be called `weights`.
            is_list = _LISTS.fullmatch(child.local_name) and nodes[child.node_id].children
            if is_named and not is_list:
                pending.append((child.node_id, (*path, child.local_name)))
            else:
                postponed.append(child.node_id)


def _trained_variables(nodes: Any) -> list[str]:
    return [
        value.checkpoint_key
        for node in nodes
        for child in node.children
        if child.local_name == "_trainable_variables"
        for item in nodes[child.node_id].children
        for value in nodes[item.node_id].attributes
    ]


def layer_configs(config: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """The name and the settings of each layer in a Keras configuration, with its `class_name`."""
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            settings = item.get("config")
            if isinstance(settings, dict) and isinstance(settings.get("name"), str):
                wrapped = settings_of(settings.get("layer")) | settings_of(settings.get("cell"))
                yield settings["name"], wrapped | settings | {"class_name": item.get("class_name")}
            pending += item.values()
        elif isinstance(item, list):
            pending += item


def _read_numbered(metadata: CheckpointMetadata, checkpoint: Checkpoint, model: KerasModel) -> None:
    """Keras 3 stores attributes by the alphabet, so only its configuration and names give order."""
    own_names = checkpoint.keras_names()
    for variable in chain.from_iterable(checkpoint.keras_layers().values()):
        path = split_name(variable)
        layer, rest = model.find_numbered(path)
        start, scope = len(path) - len(rest), path[:-2]
        inner = [
            own_names.get("/".join(scope[: at + 1]), "" if scope[at] == "layers" else scope[at])
            for at in range(start, len(scope))
        ]
        if layer.names or own_names:
            metadata.aliases[variable] = (*layer.names, *filter(None, inner), path[-1])
        if layer.names:
            metadata.order[variable] = layer.place
            metadata.keras_layers[variable] = layer
        else:
            while start + 2 <= len(scope) and _lists_its_layers(scope[: start + 1], own_names):
                start += 2
        metadata.unordered_in[variable] = path[:start]


def _lists_its_layers(path: NameParts, own_names: Mapping[str, str]) -> bool:
    """Whether `path` leads to the layers of a sequential or functional model, as far as is told."""
    model = "/".join(path[:-1])
    is_functional = "/".join([*path, "input_layer"]) in own_names
    names = (*path[-2:-1], own_names.get(model, "model"))
    return path[-1] == "layers" and (is_functional or any(map(_STOCK_MODEL.fullmatch, names)))


def _read_listed(metadata: CheckpointMetadata, checkpoint: Checkpoint, model: KerasModel) -> None:
    """The file lists the outermost layers in order, but a nested model's frozen weights last."""
    places = {}
    for number, (group, variables) in enumerate(checkpoint.keras_layers().items()):
        for variable in variables:
            layer = model.find_named(split_name(variable))
            places[variable] = (number, layer.place)
            metadata.unordered_in[variable] = layer.names or (group,)
            metadata.keras_layers[variable] = layer
    ordered = sorted(places, key=places.__getitem__)
    metadata.order |= {variable: place for place, variable in enumerate(ordered)}


def _outermost_custom_object(path: NameParts) -> NameParts:
    """The start of an object's path, for as long as it leads through lists of a model's layers."""
    found = _LISTED_LAYERS.match("".join(f"{part}/" for part in path))
    return path[: found[0].count("/")] if found else ()


def _read_graph(path: Path, checkpoint: Checkpoint) -> ForwardGraph | None:
    """The graph only adds evidence, so one that cannot be read is passed over with a warning."""
    try:
        if path.suffix == ".pbtxt" and path.stat().st_size > MAX_TEXT_GRAPH_BYTES:
            raise ValueError(f"it is over the limit of {MAX_TEXT_GRAPH_BYTES:,} bytes")
        graph = ForwardGraph(read_graph(path, checkpoint=checkpoint.path))
        return graph if graph.uses or not graph.whole.has_objects else None  # with no signature
    except (OSError, ValueError, RecursionError, CheckpointError) as error:
        warnings.warn(
            f"Cannot read the graph in {path} ({str(error)[:200]}). Variables are matched without "
            "it, and the module's settings are not checked.",
            TorchportWarning,
            stacklevel=2,
        )
        return None
