"""Optimizers by name."""

import inspect
import re
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from torchport.optim import adaptive, descent, proximal
from torchport.optim.base import TFOptimizer
from torchport.optim.clock import Clock, Schedule, rate_at
from torchport_compat.errors import ConfigError, suggest

_TENSORFLOW = (
    descent.GradientDescentOptimizer,
    descent.MomentumOptimizer,
    adaptive.AdamOptimizer,
    adaptive.RMSPropOptimizer,
    adaptive.AdagradOptimizer,
    adaptive.AdadeltaOptimizer,
    proximal.AdagradDAOptimizer,
    proximal.FtrlOptimizer,
    proximal.ProximalGradientDescentOptimizer,
    proximal.ProximalAdagradOptimizer,
)
_TENSORFLOW_PREFIX = re.compile(r"^(tf|tensorflow)\.(compat\.v1\.)?train\.")


def optimizer_class(name: str) -> type[Optimizer]:
    """Find the optimizer that `create` would make.

    An exact class name is that class: "AdamOptimizer" is TensorFlow's, "Adam" and "AdamW" are
    torch's. In any other spelling, such as "adam", TensorFlow's comes first.
    """
    exact, loose = _classes()
    if isinstance(name, str):
        bare = _TENSORFLOW_PREFIX.sub("", name)
        if bare != name:
            found = loose.get(bare.lower())
        else:
            found = exact.get(name.removeprefix("torch.optim.")) or loose.get(name.lower())
        if found:
            return found
    raise ConfigError(
        f"There is no optimizer called {name!r}.{suggest(name, exact)} TensorFlow's are "
        f"{', '.join(cls.__name__ for cls in _TENSORFLOW)}. Those of torch.optim work too."
    )


def create(name: str, params: ParamsT, /, **kwargs: Any) -> Optimizer:
    """Make one of TensorFlow's optimizers, or one of torch's, by name.

    Args:
        name: Such as "AdamOptimizer" for TensorFlow's or "AdamW" for torch's.
        params: Parameters, or groups of them.
        **kwargs: The optimizer's own arguments. Every optimizer takes its rate as `learning_rate`
            or `lr`: a number, or a function of the step.

    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(1))
        >>> create("MomentumOptimizer", [weight], learning_rate=0.1, momentum=0.9).slot_names
        ('momentum',)
    """
    cls = optimizer_class(name)
    is_ours = issubclass(cls, TFOptimizer)
    ours, other = ("learning_rate", "lr") if is_ours else ("lr", "learning_rate")
    if other in kwargs:
        if ours in kwargs:
            raise ConfigError("Both learning_rate and lr were given. Keep one of them.")
        kwargs[ours] = kwargs.pop(other)
    _check_arguments(cls, kwargs)
    if not is_ours and callable(schedule := kwargs.get("lr")):
        return _with_schedule(cls, params, schedule, kwargs)
    return cls(params, **kwargs)


def _check_arguments(cls: type[Optimizer], kwargs: dict[str, Any]) -> None:
    _, *arguments = inspect.signature(cls).parameters.values()
    names = [argument.name for argument in arguments]
    takes = f"It takes: {', '.join(names)}."
    for key in kwargs:
        if key not in names:
            origin = "" if issubclass(cls, TFOptimizer) else "torch.optim."
            raise ConfigError(
                f"{origin}{cls.__name__} has no argument {key!r}.{suggest(key, names)} {takes}"
            )
    for argument in arguments:
        if argument.default is argument.empty and argument.name not in kwargs:
            raise ConfigError(f"{cls.__name__} needs a value for {argument.name}. {takes}")


def _with_schedule(
    cls: type[Optimizer], params: ParamsT, schedule: Schedule, kwargs: dict[str, Any]
) -> Optimizer:
    """Make one of torch's optimizers, with a clock like the one that TensorFlow's have."""
    items: list[Any] = list(params)
    groups = items if items and isinstance(items[0], dict) else [{"params": items}]
    clock = Clock()
    clock.schedules = {index: schedule for index, group in enumerate(groups) if "lr" not in group}
    optimizer = cls(items, **{**kwargs, "lr": rate_at(schedule, 0)})
    clock.set(optimizer, 0)
    optimizer.register_step_post_hook(clock.advance)
    optimizer.set_global_step = partial(clock.set, optimizer)  # type: ignore[attr-defined]
    return optimizer


@cache
def _classes() -> tuple[dict[str, type[Optimizer]], dict[str, type[Optimizer]]]:
    """Every optimizer by its exact name, and by its lower-case ones."""
    exact: dict[str, type[Optimizer]] = {
        name: cls
        for name, cls in vars(torch.optim).items()
        if isinstance(cls, type) and issubclass(cls, Optimizer) and cls is not Optimizer
    }
    exact |= {cls.__name__: cls for cls in _TENSORFLOW}
    loose = {name.lower(): cls for name, cls in exact.items()}
    loose |= {cls.__name__.lower().removesuffix("optimizer"): cls for cls in _TENSORFLOW}
    return exact, loose
