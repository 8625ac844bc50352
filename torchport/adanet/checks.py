"""Checks of arguments and data that several parts of the search share."""

import math
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from torch import Tensor

from torchport_compat.errors import ConfigError, TorchportError, suggest


def check_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_range(name: str, value: object, *, below: float = math.inf) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ConfigError(f"{name} must be a number of at least 0{limit}, not {value!r}.")


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if value not in choices:
        raise ConfigError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggest(value, choices)}"
        )


def check_instance(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be an instance of {kind.__name__}, not {value!r}.")


def check_optimizer_fn(name: str, value: object) -> None:
    if not callable(value):
        raise ConfigError(
            f"{name} must be a function from parameters to an optimizer, since each candidate "
            f"needs its own, not {type(value).__name__}. For example: "
            "lambda parameters: torchport.optim.create('Adam', parameters, learning_rate=0.01)."
        )


def check_reusable_input(value: object) -> None:
    if isinstance(value, Iterator) or not (callable(value) or isinstance(value, Iterable)):
        raise ConfigError(
            "input_fn is read once in each iteration, so it must be a function or a loader, "
            f"not a {type(value).__name__}."
        )


def check_unique(kind: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"Two {kind} are called {name!r}. Give each its own name.")
        seen.add(name)


def check_finite(where: str, data: Any) -> None:
    """Raise if any tensor in `data` holds a NaN or an infinity. This waits for the device."""
    for name, tensor in named_tensors(where, data):
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise TorchportError(f"Found NaN or infinity in {name}. Clean the input data.")


def named_tensors(name: str, data: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(data, Tensor):
        yield name, data
    elif isinstance(data, Mapping | list | tuple):
        for key, value in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from named_tensors(f"{name}[{key!r}]", value)
