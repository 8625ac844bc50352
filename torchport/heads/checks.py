"""Checks of arguments."""

import math
from collections.abc import Iterable
from numbers import Integral, Real

from torchport_compat.errors import ConfigError, suggest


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


def check_unique(kind: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"Two {kind} are called {name!r}. Give each its own name.")
        seen.add(name)
