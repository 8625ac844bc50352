"""A model's JSON as a tree of layers, in one form for all versions of Keras."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from torchport.translation.ir import MAX_DEPTH
from torchport.translation.keras.version import Version

MODELS = frozenset({"Sequential", "Functional", "Model"})

_STOCK_PACKAGES = frozenset({"keras", "tf_keras", "tensorflow"})
_WITH_OWN_CELL = frozenset(
    {"SimpleRNN", "LSTM", "GRU", "CuDNNLSTM", "CuDNNGRU", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"}
)
# Settings that say how a layer was made or is trained, and not what it computes.
_HARMLESS = frozenset(
    """autocast batch_input_shape batch_shape dtype dynamic name seed trainable""".split()  # noqa: SIM905
)
_HARMLESS_ENDINGS = ("_initializer", "_regularizer", "_constraint")


class Settings:
    """A layer's settings. It notes which are read, so that none is ignored by accident."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._read.add(key)
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        """A setting, or the default if it is absent or None."""
        self._read.add(key)
        return default if self.values.get(key) is None else self.values[key]

    def ignore(self, *keys: str) -> None:
        """Declare that these settings change no result."""
        self._read.update(keys)

    def unread(self) -> list[str]:
        """The settings that are switched on, and that nothing has asked for."""
        return [
            key
            for key, value in self.values.items()
            if key not in self._read | _HARMLESS
            and not key.endswith(_HARMLESS_ENDINGS)
            and value is not None
            and value is not False
        ]


class Link(NamedTuple):
    """A tensor of a functional model: one of the outputs of one of a layer's calls."""

    layer: str
    call: int
    output: int
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None


class Arguments(NamedTuple):
    """What one call of a layer is given. Tensors are `Link`s, or what they stand for."""

    args: list[Any]
    kwargs: dict[str, Any]


@dataclass(eq=False)
class KerasLayer:
    """A layer or a model.

    Attributes:
        kind: Its class. One of Keras 3's operations is "ops.Add", and a user's class "custom.Add".
        parts: What it holds, by the path under which a `.keras` file has that one's weights.
        input_shape: That of its input when it was built, if the file says.
        calls: In a functional model, the arguments of each call of each layer, by its name.
    """

    kind: str
    name: str
    settings: Settings
    parts: dict[str, "KerasLayer"] = field(default_factory=dict)
    input_shape: Any = None
    calls: dict[str, list[Arguments]] = field(default_factory=dict)
    inputs: Any = None
    outputs: Any = None

    @property
    def trainable(self) -> bool:
        return bool(self.settings.values.get("trainable", True))

    def walk(self) -> Iterator["KerasLayer"]:
        """Itself and all that it holds."""
        yield self
        for part in self.parts.values():
            yield from part.walk()

    def join_copies(self, is_one: Callable[["KerasLayer", "KerasLayer"], bool]) -> list[str]:
        """Put the first in place of each later layer that is described alike and `is_one` with it.

        Returns:
            The names of those layers.
        """
        met: dict[str, list[KerasLayer]] = {}
        joined: dict[str, None] = {}

        def visit(model: KerasLayer) -> None:
            for path, layer in model.parts.items() if model.kind in MODELS else ():
                earlier = met.setdefault(layer.name, [])
                if layer in earlier:
                    continue
                alike = (x for x in earlier if x._description() == layer._description())
                if first := next((x for x in alike if is_one(x, layer)), None):
                    model.parts[path], joined[layer.name] = first, None
                else:
                    earlier.append(layer)
                    visit(layer)

        visit(self)
        return list(joined)

    def _description(self) -> str:
        return repr([(x.kind, x.name, x.settings.values, x.calls, x.outputs) for x in self.walk()])


def parse_model(config: Any, version: Version) -> KerasLayer:
    """The tree of a model's layers. It raises one of `MALFORMED` on what Keras never writes."""
    return _Parser(version).layer(config, 0)


def flatten(item: Any) -> list[Any]:
    """The leaves of nested lists and dictionaries, in Keras's order."""
    if isinstance(item, dict):
        item = [item[key] for key in sorted(item)]
    return [x for part in item for x in flatten(part)] if type(item) is list else [item]


def map_links(item: Any, change: Callable[[Link], Any]) -> Any:
    """Copy nested lists and dictionaries, with each link changed."""
    if isinstance(item, dict):
        return {key: map_links(part, change) for key, part in item.items()}
    if type(item) is list:
        return [map_links(part, change) for part in item]
    return change(item) if isinstance(item, Link) else item


class _Parser:
    def __init__(self, version: Version) -> None:
        self._version = version
        self._shared: dict[int, KerasLayer] = {}

    def layer(self, entry: Mapping[str, Any], depth: int) -> KerasLayer:
        if depth > MAX_DEPTH:
            raise ValueError(f"its models are nested deeper than the limit of {MAX_DEPTH}")
        if (number := entry.get("shared_object_id")) in self._shared:
            return self._shared[number]
        config = entry["config"]
        values = {"layers": config} if isinstance(config, list) else dict(config)  # before 2.2.3
        kind = self._kind(entry, values)
        inner: dict[str, Any] = {key: values.pop(key, None) for key in _inner_keys(kind)}
        name = str(entry.get("name") or values.get("name") or kind.lower())
        layer = KerasLayer(kind, name, Settings(_decoded(values)))
        layer.input_shape = _decoded((entry.get("build_config") or {}).get("input_shape"))
        if number is not None:
            self._shared[number] = layer
        if kind in MODELS:
            self._fill_model(layer, inner, depth + 1)
        elif kind == "StackedRNNCells":
            layer.parts = self._numbered("cells", inner["cells"], depth + 1)
        elif kind == "Bidirectional":
            layer.parts = {
                "forward_layer": self.layer(_unshared(inner["layer"]), depth + 1),
                "backward_layer": self.layer(_backward(inner), depth + 1),
            }
        elif kind in _WITH_OWN_CELL:
            layer.parts = {"cell": KerasLayer(f"{kind}Cell", "cell", layer.settings)}
        else:
            layer.parts = {key: self.layer(part, depth + 1) for key, part in inner.items()}
        return layer

    def _kind(self, entry: Mapping[str, Any], values: Mapping[str, Any]) -> str:
        title = _title(entry)
        if {"layers", "input_layers", "output_layers"} <= values.keys():
            return title if title in MODELS else "Functional"  # or a subclass that only builds one
        if str(entry.get("module", "keras")).partition(".")[0] not in _STOCK_PACKAGES:
            return f"custom.{title}"
        is_layer = "trainable" in values or title.startswith(("InputLayer", "SpatialDropout"))
        is_layer = is_layer or title in MODELS or entry.get("module") == "keras.layers"
        return title if is_layer or not self._version.since(3) else f"ops.{title}"

    def _numbered(self, group: str, entries: Any, depth: int) -> dict[str, KerasLayer]:
        """A `.keras` file numbers the members of each class afresh, and leaves out operations."""
        parts, counts = {}, Counter[str]()
        for entry in entries:
            layer = self.layer(entry, depth)
            title = _title(entry).rpartition(">")[2]
            title = layer.kind if layer.kind.startswith("ops.") else title
            parts[f"{group}/{title}_{counts[title] or ''}"] = layer
            counts[title] += 1
        return parts

    def _fill_model(self, model: KerasLayer, inner: Mapping[str, Any], depth: int) -> None:
        model.parts = self._numbered("layers", inner["layers"], depth)
        if model.kind == "Sequential":
            return
        for entry, layer in zip(inner["layers"], model.parts.values(), strict=True):
            model.calls[layer.name] = [_arguments(node) for node in entry["inbound_nodes"]]
        model.inputs, model.outputs = (_linked(inner[f"{x}_layers"]) for x in ("input", "output"))
        self._renumber_calls(model)

    def _renumber_calls(self, model: KerasLayer) -> None:
        """Most versions count the making of an inner model as its first call."""
        inner = {x.name: len(model.calls[x.name]) for x in model.parts.values() if x.kind in MODELS}
        given = [[*call] for calls in model.calls.values() for call in calls]
        groups = [[given], [model.outputs]] if self._version.since(3) else [[given, model.outputs]]
        offsets = [dict.fromkeys(inner, 0) for _ in groups]
        for group, found in zip(groups, offsets, strict=True):
            for link in flatten(group):
                if isinstance(link, Link) and link.layer in inner:
                    found[link.layer] = max(found[link.layer], link.call + 1 - inner[link.layer])
        if self._version.since(3):  # it counts so among a model's outputs only
            functional = (x.name for x in model.parts.values() if x.kind == "Functional")
            offsets[-1] |= {name: 1 for name in functional if inner[name] > 1}

        def moved(item: Any, found: Mapping[str, int]) -> Any:
            return map_links(item, lambda x: x._replace(call=x.call - found.get(x.layer, 0)))

        for calls in model.calls.values():
            calls[:] = [Arguments(*moved([*call], offsets[0])) for call in calls]
        model.outputs = moved(model.outputs, offsets[-1])


def _title(entry: Mapping[str, Any]) -> str:
    return str(entry["class_name"]).replace("GroupQueryAttention", "GroupedQueryAttention")


def _inner_keys(kind: str) -> tuple[str, ...]:
    if kind in MODELS:
        return "layers", "input_layers", "output_layers"
    return {
        "Bidirectional": ("layer", "backward_layer"),
        "TimeDistributed": ("layer",),
        "RNN": ("cell",),
        "StackedRNNCells": ("cells",),
    }.get(kind, ())


def _unshared(entry: Any) -> Any:
    """`Bidirectional` copies the layer that it is given."""
    if not isinstance(entry, dict):
        return [_unshared(part) for part in entry] if isinstance(entry, list) else entry
    return {key: _unshared(part) for key, part in entry.items() if key != "shared_object_id"}


def _backward(inner: Mapping[str, Any]) -> Any:
    if inner["backward_layer"]:
        return _unshared(inner["backward_layer"])
    entry = _unshared(inner["layer"])
    entry["config"]["go_backwards"] = not entry["config"]["go_backwards"]
    return entry


def _arguments(node: Any) -> Arguments:
    if isinstance(node, dict) and node.keys() == {"args", "kwargs"}:  # Keras 3
        return Arguments(_decoded(node["args"]), _decoded(node["kwargs"]))
    kwargs: dict[str, Any] = {}

    def first(item: Any) -> Any:
        """Keras 2 puts the other arguments beside each tensor of the first."""
        if _is_link(item):
            kwargs.update(_linked(_decoded(item[3])) if len(item) > 3 else {})
            return _decoded(item[2]) if item[0] == "_CONSTANT_VALUE" else Link(*item[:3])
        if isinstance(item, dict):
            return {key: first(part) for key, part in item.items()}
        return [first(part) for part in item]

    given = first(node)
    return Arguments([given[0] if type(given) is list and len(given) == 1 else given], kwargs)


def _is_link(item: Any) -> bool:
    is_list = type(item) is list and len(item) in (3, 4)
    return is_list and isinstance(item[0], str) and type(item[1]) is int


def _linked(item: Any) -> Any:
    item = _decoded(item)
    if _is_link(item):
        return Link(*item[:3])
    if isinstance(item, dict):
        return {key: _linked(part) for key, part in item.items()}
    return [_linked(part) for part in item] if type(item) is list else item


def _decoded(item: Any) -> Any:
    """Undo the ways in which Keras spells what JSON lacks. Tuples become lists."""
    if type(item) is list:
        return [_decoded(part) for part in item]
    if not isinstance(item, dict):
        return item
    kind, config = item.get("class_name"), item.get("config")
    if kind == "__tuple__":
        return _decoded(config["value"] if config else item["items"])
    if kind == "__keras_tensor__" and config:
        layer, call, output = config["keras_history"]
        return Link(layer, call, output, tuple(config["shape"]), config["dtype"])
    if kind in ("__numpy__", "__tensor__") and config:
        return np.array(config["value"], config["dtype"])
    if item.get("type") == "ndarray":  # before 2.1
        return item["value"]
    if kind == "TensorShape":
        return item["items"]
    if kind == "__ellipsis__":
        return ...
    values = config if kind == "__slice__" else item
    return {key: _decoded(x) for key, x in (values or {}).items() if key != "shared_object_id"}
