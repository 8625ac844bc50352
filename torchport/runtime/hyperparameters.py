"""A constructor's arguments as plain data, which a checkpoint can hold without pickling."""

import inspect
import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

import numpy as np
import torch

from torchport_compat.paths import is_local

_SCALARS = (type(None), bool, int, float, str, torch.dtype)


def named_arguments(kind: type, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `kind(*args, **kwargs)` by name. Those that have no name are left out."""
    _, *parameters = inspect.signature(kind.__init__).parameters.values()  # type: ignore[misc]
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def split_plain(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Copies of the arguments that `torch.load(weights_only=True)` reads, and the others' names.

    Example:
        >>> split_plain({"sizes": (8, np.int64(4)), "activation": torch.relu})
        ({'sizes': (8, 4)}, ['activation'])
    """
    plain, others = {}, []
    for name, value in arguments.items():
        try:
            plain[name] = _plain(value)
        except TypeError:
            others.append(name)
    return plain, others


def _plain(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, np.number | np.bool_) and type(value.item()) in _SCALARS:
        return value.item()
    if isinstance(value, os.PathLike):
        return os.fspath(value) if is_local(value) else str(value)
    if isinstance(value, Enum) and isinstance(value, str | int):
        return value.value
    raise TypeError(f"A {type(value).__name__} is not plain data.")
