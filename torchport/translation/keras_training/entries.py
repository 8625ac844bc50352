"""The losses, metrics and other objects in a Keras configuration, whichever version wrote it."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchport_compat.errors import ConfigError, printable
from torchport_compat.printing import listed

ALLOW_MISSING = "Pass --allow-missing, which leaves a function for you to write in its place."

_OWN_PACKAGES = ("keras", "tf_keras", "tensorflow", "builtins")
_WRAPPERS = ("MeanMetricWrapper", "LossFunctionWrapper")
_LABELS = ("name", "dtype", "fn")


class NotCarriedError(ConfigError):
    """A part of a compiled model's training has no counterpart."""

    def __init__(self, why: str, remedy: str = "") -> None:
        remedy = remedy or "Translate the network alone, and write that part of training by hand."
        super().__init__(printable(f"Cannot carry training over: {why}. {remedy}"))


class Entry(NamedTuple):
    """A stored function or object.

    Attributes:
        kind: The name of the function or of the class.
        options: Its arguments.
        label: The name that its results have.
        is_custom: Whether the file says that it is the user's own.
    """

    kind: str
    options: Mapping[str, Any]
    label: str
    is_custom: bool = False

    def unknown_options(self, known: Container[str]) -> list[str]:
        """Those that are set, and are not among `known`."""
        return [key for key, value in self.options.items() if value and key not in known]

    def differing(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The options among `defaults` that have other values, which must be numbers."""
        options = {k: v for k, v in self.options.items() if k in defaults and v != defaults[k]}
        for key, value in options.items():
            if not all(isinstance(number, int | float) for number in flattened(value)):
                raise NotCarriedError(f"{self.kind[:80]} has {key}={str(value)[:80]}")
        return options


def read_entry(stored: Any) -> Entry:
    """Read a name, or a `{"class_name", "config"}`."""
    if isinstance(stored, str):
        return Entry(stored, {}, stored)
    if not _is_object(stored):
        raise NotCarriedError(f"{str(stored)[:100]} is no name or class of Keras's")
    kind, config = str(stored["class_name"]), plain(stored.get("config") or {})
    is_custom = str(stored.get("module") or "keras").partition(".")[0] not in _OWN_PACKAGES
    if not isinstance(config, dict):  # a function
        return Entry(str(config), {}, str(config), is_custom)
    options = {key: value for key, value in config.items() if key not in _LABELS}
    if kind in _WRAPPERS and config.get("fn"):
        kind, _, _, is_custom = read_entry(config["fn"])
    return Entry(kind, options, str(config.get("name") or kind), is_custom)


def plain(value: Any) -> Any:
    """A stored value as Python data, with float32's 0.10000000149 as 0.1."""
    if _is_object(value) and value["class_name"] in ("__tuple__", "__numpy__", "__tensor__"):
        config = value.get("config")
        return plain(config.get("value") if isinstance(config, dict) else value.get("items"))
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if isinstance(value, float) and abs(value) < 1e38 and float(np.float32(value)) == value:
        return float(str(np.float32(value)))
    return value


def flattened(stored: Any) -> list[Any]:
    """The entries in any nesting of lists and dictionaries, with None left out."""
    if is_nested(stored):
        parts = stored.values() if isinstance(stored, dict) else stored
        return [entry for part in parts for entry in flattened(part)]
    return [] if stored is None else [stored]


def for_each_output(stored: Any, names: Sequence[str], title: str) -> list[Any]:
    """Each output's part of an argument of `compile`: by name, by position, or the same for all."""
    if not is_nested(stored):
        return [stored] * len(names)
    if not stored:
        return [None] * len(names)
    if isinstance(stored, dict):
        if unknown := [key for key in stored if key not in names]:
            raise NotCarriedError(
                f"{title} names {listed(unknown)}, but the outputs are {listed(names)}"
            )
        return [stored.get(name) for name in names]
    if len(stored) != len(names):
        raise NotCarriedError(f"{title} has {len(stored)} entries for the outputs {listed(names)}")
    return list(stored)


def is_nested(stored: Any) -> bool:
    return isinstance(stored, list | dict) and not _is_object(stored)


def _is_object(stored: Any) -> bool:
    return isinstance(stored, dict) and "class_name" in stored
