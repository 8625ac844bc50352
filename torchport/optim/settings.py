"""The values that each optimizer setting may take."""

import math
from collections.abc import Callable
from typing import Any

from torchport_compat.errors import ConfigError

_Range = tuple[str, Callable[[float], bool]]

_POSITIVE: _Range = ("above 0", lambda value: value > 0)
_NOT_NEGATIVE: _Range = ("of at least 0", lambda value: value >= 0)
_FRACTION: _Range = ("from 0 to 1", lambda value: 0 <= value <= 1)
_BELOW_ONE: _Range = ("of at least 0 and below 1", lambda value: 0 <= value < 1)

_RANGES: dict[str, _Range] = {
    "beta1": _BELOW_ONE,
    "beta2": _BELOW_ONE,
    "decay": _FRACTION,
    "rho": _FRACTION,
    "initial_gradient_squared_accumulator_value": _POSITIVE,
    "learning_rate_power": ("of at most 0", lambda value: value <= 0),
}
_SWITCHES = ("centered", "use_nesterov")


def check_setting(name: str, value: Any, *, positive: bool = False) -> float | bool:
    """Return `value` as a plain float or bool, or raise a ConfigError that gives its range."""
    if name in _SWITCHES:
        if value not in (True, False):
            raise ConfigError(f"{name} must be True or False, not {value!r}.")
        return bool(value)
    wording, holds = _POSITIVE if positive else _RANGES.get(name, _NOT_NEGATIVE)
    try:
        number = math.nan if isinstance(value, str | bool) else float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not (math.isfinite(number) and holds(number)):
        raise ConfigError(f"{name} must be a number {wording}, not {value!r}.")
    return number
