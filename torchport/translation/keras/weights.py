"""Finding each layer's weights. Files list them by position, so each layer says which it has."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from torchport.translation.ir import MALFORMED
from torchport.translation.keras.config import KerasLayer
from torchport.translation.keras.table import entry_for
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.roles.keras import NUMBERED_VARIABLE

_STATISTICS = frozenset({"moving_mean", "moving_variance", "mean", "variance", "count"})
_TELLING_NAMES = ("kernel", "bias", "gamma", "beta", "mean", "variance", "embeddings")

Keys = dict[KerasLayer, dict[str, str]]  # each layer's own weights, and their keys in the file
Groups = Mapping[str, list[str]]  # the keys in each of a file's groups


class Slot(NamedTuple):
    """One of a layer's own weights."""

    layer: KerasLayer
    name: str


def find_weights(model: KerasLayer, checkpoint: Checkpoint) -> tuple[Keys, set[KerasLayer]]:
    """Where the weights are, and the layers whose weights are not those of their class.

    Where the file shows that layers of `model` are copies of one, it joins them.
    """
    groups = checkpoint.keras_layers()
    is_numbered = any(NUMBERED_VARIABLE.fullmatch(names[0]) for names in groups.values())
    finder = _Finder()
    if not is_numbered:
        for layer in model.parts.values():
            finder.listed(layer, groups.get(layer.name, []))
        return finder.keys, finder.unusual

    def is_stored(layer: KerasLayer) -> bool:
        return any(map(finder.keys.get, layer.walk()))

    under = _by_ancestor({_plain(path): names for path, names in groups.items()})
    finder.numbered(model, "", under)
    # A layer that inner models share is described in each, but its weights are stored once.
    if model.join_copies(lambda first, second: is_stored(first) != is_stored(second)):
        finder = _Finder()
        finder.numbered(model, "", under)
    return finder.keys, finder.unusual


def in_order(layer: KerasLayer, keys: Keys) -> tuple[list[Slot], list[Slot]]:
    """A layer's trainable weights and its others, each in the order in which Keras lists them."""
    own = [Slot(layer, name) for name in keys.get(layer, ())]
    others = [slot for slot in own if slot.name.rpartition("/")[2] in _STATISTICS]
    trained = [slot for slot in own if slot not in others]
    for part in layer.parts.values():
        more = in_order(part, keys)
        trained += more[0]
        others += more[1]
    if not layer.trainable:
        trained, others = [], trained + others
    return list(dict.fromkeys(trained)), list(dict.fromkeys(others))


class _Finder:
    def __init__(self) -> None:
        self.keys: Keys = {}
        self.unusual: set[KerasLayer] = set()

    def numbered(self, layer: KerasLayer, path: str, under: Mapping[str, Groups]) -> None:
        """A `.keras` file has a group for each object, and a shared one where it is first met."""
        if self.keys.get(layer):
            return
        self.unusual.discard(layer)
        groups = under.get(path, {})
        inside = dict(groups)
        found: dict[str, str] = {}
        for group, names in _by_group(_names(layer) or ()).items():
            keys = inside.pop(f"{path}{_plain(group)}".rstrip("/"), [])
            found.update(zip(names, keys, strict=False))
            if len(keys) != len(names):
                self.unusual.add(layer)
        for attribute, part in layer.parts.items():
            self.numbered(part, f"{path}{_plain(attribute)}/", under)
        if _names(layer) is None or layer in self.unusual or (inside and not layer.parts):
            rest = (key for keys in groups.values() for key in keys)
            found = {f"weight{number}": key for number, key in enumerate(rest, 1)}
            self.unusual.update([layer] if found else [])
        self.keys[layer] = found

    def listed(self, layer: KerasLayer, keys: Sequence[str]) -> None:
        """An `.h5` file has one list for each of the outermost layers."""
        rest = list(keys)
        names = {x: dict.fromkeys(_names(x) or (), "") for x in layer.walk()}
        for custom in (x for x in layer.walk() if _names(x) is None and x is not layer):
            own = [key for key in rest if custom.name in key.split("/")[2:-1]]
            self.keys.setdefault(custom, _named(own))
            rest = [key for key in rest if key not in own]
        if sum(map(len, in_order(layer, names))) > len(rest):  # it lists a shared layer once
            layer.join_copies(lambda first, second: True)
            names = {x: names[x] for x in layer.walk()}
        slots = [slot for some in in_order(layer, names) for slot in some]
        if len(slots) != len(rest) or not all(map(_may_be, slots, rest)):
            self.unusual.add(layer)
            self.keys[layer] = _named(rest)
            return
        found = dict(zip(slots, rest, strict=True))
        for owner, own_names in names.items():
            self.keys.setdefault(owner, {name: found[Slot(owner, name)] for name in own_names})


def _names(layer: KerasLayer) -> list[str] | None:
    """The names of a layer's own weights, or None if its class is not known."""
    entry = entry_for(layer.kind)
    try:
        return [name for name in entry.weights(layer.settings) if name] if entry else None
    except MALFORMED:
        return None


def _by_group(names: Sequence[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[name.rpartition("/")[0]].append(name)
    return groups


def _by_ancestor(groups: Groups) -> Mapping[str, Groups]:
    """For each path, such as "" or "layers/dense/", the groups at it and below it."""
    under: dict[str, dict[str, list[str]]] = defaultdict(dict)
    for path, keys in groups.items():
        for ancestor in accumulate((f"{part}/" for part in path.split("/")), initial=""):
            under[ancestor][path] = keys
    return under


def _plain(path: str) -> str:
    """Versions differ in the underscores of these paths, and Windows in their slashes."""
    path = path.replace("_layer_checkpoint_dependencies", "layers").replace("\\", "/")
    return path.replace("_", "").lower()


def _leaf(key: str) -> str:
    return re.sub(r"(_\d+)?(:\d+)?$", "", key.rpartition("/")[2])


def _may_be(slot: Slot, key: str) -> bool:
    """A position is trusted, unless the name in the file is plainly that of another weight."""
    told = [word for word in _TELLING_NAMES if _leaf(key).endswith(word)]
    return not told or slot.name.endswith(told[0])


def _named(keys: Sequence[str]) -> dict[str, str]:
    def names() -> Iterator[str]:
        leaves = [_leaf(key) for key in keys]
        for number, leaf in enumerate(leaves, 1):
            yield leaf if leaves.count(leaf) == 1 else f"{leaf}{number}"

    return dict(zip(names(), keys, strict=True))
