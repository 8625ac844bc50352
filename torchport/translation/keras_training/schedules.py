"""Keras's learning rate schedules, as expressions of `step`."""

from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.keras_training.entries import Entry
from torchport_compat import checks

# Each one's function in `torchport.optim`, with the options that it needs and those that it takes.
_SCHEDULES = {
    "ExponentialDecay": ("exponential_decay", ("decay_steps", "decay_rate"), ("staircase",)),
    "InverseTimeDecay": ("inverse_time_decay", ("decay_steps", "decay_rate"), ("staircase",)),
    "PolynomialDecay": (
        "polynomial_decay",
        ("decay_steps",),
        ("end_learning_rate", "power", "cycle"),
    ),
    "CosineDecay": ("cosine_decay", ("decay_steps",), ("alpha",)),
    "CosineDecayRestarts": (
        "cosine_decay_restarts",
        ("first_decay_steps",),
        ("t_mul", "m_mul", "alpha"),
    ),
    "LinearCosineDecay": (
        "linear_cosine_decay",
        ("decay_steps",),
        ("num_periods", "alpha", "beta"),
    ),
}
_STEP = code("step")


def schedule_code(schedule: Entry) -> Code | None:
    """The rate at `step`, or None if the schedule is not one of Keras's."""
    options = schedule.options
    if schedule.kind == "PiecewiseConstantDecay" and not schedule.is_custom:
        lists = [
            [_number(key, x) for x in options.get(key) or ()] for key in ("boundaries", "values")
        ]
        return call("optim.piecewise_constant", _STEP, *lists)
    if schedule.is_custom or schedule.kind not in _SCHEDULES:
        return None
    function, needed, optional = _SCHEDULES[schedule.kind]
    warm_up = ("warmup_target", "warmup_steps") * (schedule.kind == "CosineDecay")
    if schedule.unknown_options({"initial_learning_rate", *needed, *optional, *warm_up}):
        return None
    first, *rest = (_number(key, options.get(key)) for key in ("initial_learning_rate", *needed))
    keywords = {key: _number(key, options[key]) for key in optional if key in options}
    if options.get("warmup_target") is None:
        return call(f"optim.{function}", first, _STEP, *rest, **keywords)
    peak, steps = (_number(key, options.get(key)) for key in warm_up)
    later = call(f"optim.{function}", peak, code("step - {}", steps), *rest, **keywords)
    return code("{0} + ({1} - {0}) * step / {2} if step < {2} else {3}", first, peak, steps, later)


def _number(name: str, value: Any) -> Any:
    return value if isinstance(value, int) else checks.number(f"The schedule's {name}", value)
