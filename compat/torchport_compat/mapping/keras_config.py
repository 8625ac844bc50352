"""What a Keras model's configuration says of its layers: their order, and their inputs' layout."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torchport_compat.mapping.layers import UNKNOWN_AXIS, moved_axis
from torchport_compat.mapping.names import NameParts

_MOST_NESTED = 64
_MOVES_AXES = ("transpose", "swapaxes", "moveaxis", "permute", "einsum")


@dataclass(eq=False)
class KerasLayer:
    """A layer, or a model with its layers.

    Attributes:
        names: Its own name, after those of the models that hold it.
        key: Its name in a `.keras` file, which numbers each class afresh, less the underscores.
        place: Its place among all the layers, each of which comes after those that feed it.
        entry: Its part of the configuration.
        channel_axis: Where the map that reaches it had its channels when it was flattened: 1, -1,
            `UNKNOWN_AXIS`, or None if no map reaches it.
    """

    names: NameParts
    key: str
    place: int
    entry: Any
    channel_axis: int | None = None
    layers: list["KerasLayer"] = field(default_factory=list)


class KerasModel:
    """The layers of a sequential or functional model. A subclassed one lists none."""

    def __init__(self, config: Any) -> None:
        self.root = KerasLayer((), "", 0, config)
        self._count = 0
        self._by_key: dict[tuple[KerasLayer, str], KerasLayer] = {}
        self._by_name: dict[tuple[KerasLayer, str], KerasLayer] = {}
        self._read(self.root, config, None)

    def find_numbered(self, path: NameParts) -> tuple[KerasLayer, NameParts]:
        """The innermost layer on a path such as `layers/dense_1/vars/0`, and the rest of it."""
        layer = self.root
        while len(path) > 2 and path[0] in ("layers", "_layer_checkpoint_dependencies"):
            if (inner := self._by_key.get((layer, path[1].replace("_", "")))) is None:
                break
            layer, path = inner, path[2:]
        return layer, path

    def find_named(self, path: NameParts) -> KerasLayer:
        """The innermost layer on a path of names, which may leave out the models in between."""
        layer = self.root
        for part in path[:-1]:
            if (inner := self._by_name.get((layer, part))) is not None:
                layer = inner
            elif layer is not self.root:
                deeper = [x for x in _descendants(layer) if x.names[-1] == part]
                layer = deeper[0] if len(deeper) == 1 else layer
        return layer

    def _read(self, model: KerasLayer, config: Any, axis: int | None) -> int | None:
        """Add a model's layers, and return the channels' axis in its output."""
        counts, axes = Counter[str](), dict[str, int | None]()
        first = axis
        for entry in _entries(config) if len(model.names) < _MOST_NESTED else ():
            kind, name = str(entry.get("class_name")), str(settings_of(entry).get("name"))
            if "inbound_nodes" in entry:
                fed = [axes[text] for text in texts_in(entry["inbound_nodes"]) if text in axes]
                axis = next((x for x in fed if x is not None), None) if fed else first
            self._count += 1
            key = f"{kind.lower().replace('_', '')}{counts[kind] or ''}"
            layer = KerasLayer((*model.names, name), key, self._count, entry, axis)
            counts[kind] += 1
            model.layers.append(layer)
            self._by_key[model, key] = self._by_name[model, name] = layer
            axis = self._read(layer, entry, axis) if _entries(entry) else _axis_after(entry, axis)
            axes[name] = axis
        return axis


def settings_of(layer: Any) -> dict[str, Any]:
    """The `config` of a layer's entry, or nothing if it has none."""
    settings = layer.get("config") if isinstance(layer, dict) else None
    return settings if isinstance(settings, dict) else {}


def _entries(model: Any) -> list[dict[str, Any]]:
    config = model.get("config") if isinstance(model, dict) else None
    layers = config.get("layers") if isinstance(config, dict) else config  # a list before Keras 2.2
    return list(filter(settings_of, layers)) if isinstance(layers, list) else []


def _descendants(model: KerasLayer) -> Iterator[KerasLayer]:
    for layer in model.layers:
        yield layer
        yield from _descendants(layer)


def texts_in(value: Any) -> Iterator[str]:
    """Every string in an entry such as `inbound_nodes`, whose form differs between versions."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, dict | list):
            pending += reversed(item.values() if isinstance(item, dict) else item)


def _axis_after(entry: dict[str, Any], axis: int | None) -> int | None:
    kind, settings = str(entry.get("class_name")), settings_of(entry)
    is_first = settings.get("data_format") == "channels_first"
    if "Conv" in kind and "data_format" in settings:
        return 1 if is_first else -1
    if axis is None or kind.startswith("Global") or "units" in settings:
        return None
    if kind == "Flatten" and is_first:  # it moves axis 1 to the end
        return -1 if axis == 1 else UNKNOWN_AXIS
    dims = settings.get("dims")
    order = [0, *dims] if kind == "Permute" and isinstance(dims, list) else settings.get("axes")
    if kind in ("Permute", "Transpose") and isinstance(order, list) and order:
        return moved_axis(axis, order) if all(isinstance(x, int) for x in order) else UNKNOWN_AXIS
    operation = f"{kind} {settings.get('function') if kind == 'TFOpLambda' else ''}".lower()
    is_opaque = kind == "Lambda" or any(word in operation for word in _MOVES_AXES)
    return UNKNOWN_AXIS if is_opaque else axis
