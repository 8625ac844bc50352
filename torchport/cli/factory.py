"""Building the user's objects from `file.py:factory` or `package.module:factory`."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.paths import as_path

if TYPE_CHECKING:
    from torch import nn

RUN_RECORD = "torchport-fit.json"  # in a run's folder, where it stands in for a factory


def resolve(reference: str) -> Any:
    """Return the object that `file.py:name` or `package.module:name` names."""
    location, _, name = reference.rpartition(":")
    if not location or not name.isidentifier():
        raise ConfigError(f"{reference!r} names no object. Write it as file.py:factory.")
    source = (
        _import_file(as_path(location).resolve()) if location.endswith(".py") else _import(location)
    )
    if not hasattr(source, name):
        raise ConfigError(f"{location} defines no {name!r}.{suggest(name, vars(source))}")
    return getattr(source, name)


def build_model(reference: str) -> "nn.Module":
    """Call the factory that `reference` names, with no arguments, and return its module."""
    from torch import nn

    factory = resolve(reference)
    model = factory() if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(model, nn.Module):
        raise ConfigError(f"{reference} gave a {type(model).__name__}; it must give an nn.Module.")
    return model


def _import(name: str) -> ModuleType:
    if "" not in sys.path:
        sys.path.append("")
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Cannot import {name}: {error}. A file must end in .py.") from error


@cache
def _import_file(path: Path) -> ModuleType:
    # The file keeps its own name where that is free, so that its classes can be pickled.
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = spec_from_file_location(name, path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise ConfigError(f"{path} does not exist. Give the Python file that builds the model.")
    sys.path.insert(0, str(path.parent))  # as `python file.py` would, for its own imports
    source = sys.modules[name] = module_from_spec(spec)
    spec.loader.exec_module(source)
    return source
