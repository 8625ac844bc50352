"""Finding the tensors in nested arguments and results, and giving each a name."""

import copy
import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torchport_compat.errors import ConfigError, suggest

# The way to a value: a root name, then keys and field names as text and positions as numbers.
Trail = tuple[str | int, ...]
Names = Sequence[str] | Mapping[str, str]


def map_leaves(function: Callable[[Trail, Any], Any], value: Any, trail: Trail = ()) -> Any:
    """Rebuild nested dictionaries, lists, tuples and dataclasses with each leaf replaced."""

    def visit(step: str | int, child: Any) -> Any:
        return map_leaves(function, child, (*trail, step))

    if isinstance(value, Mapping):
        return {key: visit(str(key), child) for key, child in value.items()}
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
        return type(value)(*map(visit, fields, value))
    if isinstance(value, tuple | list):
        children = [visit(position, child) for position, child in enumerate(value, 1)]
        return tuple(children) if isinstance(value, tuple) else children
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        rebuilt = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(rebuilt, field.name, visit(field.name, getattr(value, field.name)))
        return rebuilt
    return function(trail, value)


def named_tensors(value: Any, trail: Trail = ()) -> dict[str, Tensor]:
    """The tensors in `value`, in order, under the shortest names that tell them apart.

    Example:
        >>> list(named_tensors({"x": [a, b], "features": {"image": c}}))
        ['x_1', 'x_2', 'image']
    """
    leaves: list[tuple[Trail, Any]] = []
    map_leaves(lambda *leaf: leaves.append(leaf), value, trail)
    found = [(trail, leaf) for trail, leaf in leaves if isinstance(leaf, Tensor)]
    short = [_join(_from_first_key(trail)) for trail, _ in found]
    uses = Counter(short)
    tensors: dict[str, Tensor] = {}
    for name, (trail, tensor) in zip(short, found, strict=True):
        tensors[unused_name(name if uses[name] == 1 else _join(trail), tensors)] = tensor
    return tensors


def unused_name(name: str, taken: Mapping[str, object] | Sequence[str], suffix: str = "_") -> str:
    """Add `suffix` to `name` until it is free."""
    while not name or name in taken:
        name += suffix
    return name


def renamed(names: Sequence[str], wanted: Names | None, argument: str) -> list[str]:
    """Apply the user's names: one for each tensor in order, or a mapping from old to new."""
    if wanted is None:
        return list(names)
    if isinstance(wanted, Mapping):
        check_known(wanted, names, argument)
        wanted = [wanted.get(name, name) for name in names]
    result = [wanted] if isinstance(wanted, str) else list(wanted)
    if len(set(result)) != len(result) or len(result) != len(names) or not all(result):
        raise ConfigError(
            f"{argument} must give a different name to each of {list(names)}, but is {result}."
        )
    return result


def check_known(given: Names | Mapping[str, object], known: Sequence[str], argument: str) -> None:
    """Refuse a name that is not one of `known`."""
    for name in given:
        if name not in known:
            raise ConfigError(
                f"{argument} names {name!r}, which is not one of {list(known)}."
                f"{suggest(name, known)}"
            )


def _from_first_key(trail: Trail) -> Trail:
    keys = [index for index, step in enumerate(trail) if index and isinstance(step, str)]
    return trail[keys[0] :] if keys else trail


def _join(trail: Trail) -> str:
    return "_".join(map(str, trail))
