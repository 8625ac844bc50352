"""Optimizers by name."""

import difflib
import inspect
import re
from functools import cache, partial
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT

from torchport.optim import adaptive, descent, proximal
from torchport.optim.base import TFOptimizer
from torchport.optim.clock import Clock, rate_at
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
_RATE_KEYS = {"learning_rate", "lr"}
_TENSORFLOW_PREFIX = re.compile(r"^(tf|tensorflow)\.(compat\.v1\.)?train\.")


def optimizer_class(name: str) -> type[Optimizer]:
    """Find the optimizer class that `create` would use.

    Args:
        name: An exact class name means that class: "AdamOptimizer" is TensorFlow's, and "Adam" and
            "AdamW" are torch's. Any other spelling, such as "adam", means TensorFlow's if it has
            one.

    Returns:
        The class.

    Example:
        >>> optimizer_class("adam").__name__, optimizer_class("Adam").__name__
        ('AdamOptimizer', 'Adam')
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
    # A slip for "adam" must not be sent to "Adam", which is torch's.
    alike = difflib.get_close_matches(str(name).lower(), loose, 1)
    hint = f" Did you mean {loose[alike[0]].__name__!r}?" if alike else ""
    raise ConfigError(
        f"There is no optimizer called {name!r}.{hint} TensorFlow's are "
        f"{', '.join(cls.__name__ for cls in _TENSORFLOW)}. Those of torch.optim work too."
    )


def create(name: str, params: ParamsT, /, **kwargs: Any) -> Optimizer:
    """Make one of TensorFlow's optimizers, or one of torch's, by name.

    Args:
        name: Such as "AdamOptimizer" for TensorFlow's or "AdamW" for torch's.
        params: Parameters, or groups of them.
        **kwargs: The optimizer's own arguments. Every optimizer takes its rate as `learning_rate`
            or `lr`: a number, or a function of the step.

    Returns:
        The optimizer.

    Example:
        >>> weight = torch.nn.Parameter(torch.zeros(1))
        >>> create("MomentumOptimizer", [weight], learning_rate=0.1, momentum=0.9).slot_names
        ('momentum',)
    """
    cls = optimizer_class(name)
    is_ours = issubclass(cls, TFOptimizer)
    kwargs = _with_rate_as("learning_rate" if is_ours else "lr", kwargs)
    _check_arguments(cls, kwargs)
    return cls(params, **kwargs) if is_ours else _create_torchs(cls, params, kwargs)


def _with_rate_as(key: str, settings: dict[str, Any]) -> dict[str, Any]:
    if settings.keys() >= _RATE_KEYS:
        raise ConfigError("Both learning_rate and lr were given. Keep one of them.")
    return {key if name in _RATE_KEYS else name: value for name, value in settings.items()}


def _check_arguments(cls: type[Optimizer], kwargs: dict[str, Any]) -> None:
    _, *arguments = inspect.signature(cls).parameters.values()
    names = [argument.name for argument in arguments]
    takes = f"It takes: {', '.join(names)}."
    for key in kwargs:
        if key not in names:
            origin = "" if issubclass(cls, TFOptimizer) else "torch.optim."
            hint, namesake = suggest(key, names), optimizer_class(cls.__name__.lower())
            if key in inspect.signature(namesake).parameters:
                hint = f" TensorFlow's has: ask for {namesake.__name__!r}."
            raise ConfigError(f"{origin}{cls.__name__} has no argument {key!r}.{hint} {takes}")
    for argument in arguments:
        if argument.default is argument.empty and argument.name not in kwargs:
            raise ConfigError(f"{cls.__name__} needs a value for {argument.name}. {takes}")


def _create_torchs(cls: type[Optimizer], params: ParamsT, kwargs: dict[str, Any]) -> Optimizer:
    """Make one of torch's optimizers. For a schedule it gets a clock, as TensorFlow's have."""
    rate = kwargs.get("lr")
    if callable(rate):
        kwargs = {**kwargs, "lr": rate_at(rate, 0)}
    items: Any = params if isinstance(params, torch.Tensor) else list(params)  # torch refuses one
    rates = [rate]
    if isinstance(items, list) and items and isinstance(items[0], dict):
        items = [_with_rate_as("lr", group) for group in items]
        rates = [group.get("lr", rate) for group in items]
    optimizer = cls(items, **kwargs)
    clock = Clock()
    clock.schedules = {index: rate for index, rate in enumerate(rates) if callable(rate)}
    if not clock.schedules:
        return optimizer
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
