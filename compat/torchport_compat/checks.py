"""Checks of the numbers, switches and choices that users give as settings."""

import math
import operator
from collections.abc import Iterable
from typing import Any

from torchport_compat.errors import ConfigError, suggest


def count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int. Whole floats such as 1e4 pass; anything else is a ConfigError."""
    try:
        is_whole = not isinstance(value, bool) and value == int(value) >= least
    except (TypeError, ValueError, OverflowError):
        is_whole = False
    if not is_whole:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    """`count`, letting None through."""
    return None if value is None else count(name, value, least)


def number(
    name: str,
    value: Any,
    *,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    below: float | None = None,
) -> float:
    """Return `value` as a finite float within the given bounds, or raise a ConfigError.

    Example:
        >>> number("rho", 1, least=0, below=1)
        Traceback (most recent call last):
        torchport_compat.errors.ConfigError: rho must be a number of at least 0 and below 1, not 1.
    """
    try:
        result = math.nan if isinstance(value, str | bytes | bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    bounds = [
        (words, bound, holds)
        for words, bound, holds in (
            ("of at least", least, operator.ge),
            ("above", above, operator.gt),
            ("of at most", most, operator.le),
            ("below", below, operator.lt),
        )
        if bound is not None
    ]
    if math.isfinite(result) and all(holds(result, bound) for _, bound, holds in bounds):
        return result
    limits = " and".join(f" {words} {bound:g}" for words, bound, _ in bounds)
    if least is not None and most is not None:
        limits = f" from {least:g} to {most:g}"
    raise ConfigError(f"{name} must be a number{limits}, not {value!r}.")


def optional_amount(name: str, value: Any) -> float | None:
    """A number above 0, or None."""
    return None if value is None else number(name, value, above=0)


def switch(name: str, value: Any) -> bool:
    """Return `value` if it is True or False."""
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}.")
    return value


def choice(name: str, value: Any, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`. The error suggests the closest."""
    choices = list(choices)
    if value not in choices:
        raise ConfigError(
            f"{name} must be one of {', '.join(choices)}, not {value!r}.{suggest(value, choices)}"
        )
    return choices[choices.index(value)]


def check_instance(name: str, value: object, kind: type) -> None:
    """Refuse a `value` that is not a `kind`."""
    if not isinstance(value, kind):
        raise ConfigError(f"{name} must be an instance of {kind.__name__}, not {value!r}.")


def check_unique(kind: str, names: Iterable[str]) -> None:
    """Refuse a name that occurs twice. `kind` says what the names are of, in the plural."""
    seen = set()
    for name in names:
        if name in seen:
            raise ConfigError(f"Two {kind} are called {name!r}. Give each its own name.")
        seen.add(name)
