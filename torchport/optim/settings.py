"""The values that each optimizer setting may take."""

from typing import Any

from torchport_compat import checks

_BOUNDS: dict[str, dict[str, float]] = {
    "beta1": {"least": 0, "below": 1},
    "beta2": {"least": 0, "below": 1},
    "beta_1": {"least": 0, "below": 1},
    "beta_2": {"least": 0, "below": 1},
    "decay": {"least": 0, "most": 1},
    "rho": {"least": 0, "most": 1},
    "initial_gradient_squared_accumulator_value": {"above": 0},
    "learning_rate_power": {"most": 0},
}
_SWITCHES = ("amsgrad", "centered", "epsilon_in_root", "nesterov", "use_nesterov")


def check_setting(name: str, value: Any, *, positive: bool = False) -> float | bool:
    """Return `value` as a plain float or bool, or raise a ConfigError that gives its range."""
    if name in _SWITCHES:  # TensorFlow took 0 and 1 as well
        return checks.switch(name, bool(value) if value in (0, 1) else value)
    bounds = {"above": 0} if positive else _BOUNDS.get(name, {"least": 0})
    return checks.number(name, value, **bounds)
