"""Checks of the numbers and switches that users give as settings."""

import math
from typing import Any

from torchport_compat.errors import ConfigError


def count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int. Whole floats such as 1e4 pass; anything else is a ConfigError."""
    is_whole = hasattr(value, "__index__") or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not is_whole or value < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    """`count`, letting None through."""
    return None if value is None else count(name, value, least)


def optional_amount(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"{name} must be a number above 0, not {value!r}.")
    return float(value)


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, not {value!r}.")
    return value
