"""The optimizer that a Model is compiled with."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchport import optim
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.optimizers import parameters_of

_KERAS_RATES: dict[type, float] = {torch.optim.SGD: 0.01, optim.GradientDescentOptimizer: 0.01}


class OptimizerChoice:
    """What `compile` was told about the optimizer, checked now and made when it is needed."""

    def __init__(self, optimizer: object, arguments: Mapping[str, Any]) -> None:
        if isinstance(optimizer, type) and _is_named(optimizer):
            optimizer = optimizer.__name__
        self._optimizer, self._arguments = optimizer, dict(arguments)
        if isinstance(optimizer, str):
            if not arguments.keys() & {"learning_rate", "lr"}:
                rate = _KERAS_RATES.get(optim.optimizer_class(optimizer), 0.001)
                self._arguments["learning_rate"] = rate
            optim.create(optimizer, [nn.Parameter(torch.zeros(1))], **self._arguments)
        elif not (optimizer is None or isinstance(optimizer, Optimizer) or callable(optimizer)):
            raise ConfigError(
                "optimizer must be a name, an Optimizer, or a function from parameters to one, "
                f"not {optimizer!r}."
            )
        elif arguments and not callable(optimizer):
            raise ConfigError(f"{', '.join(arguments)} needs an optimizer that is given by name.")

    @property
    def is_given(self) -> bool:
        return self._optimizer is not None

    def make(self, module: nn.Module) -> Optimizer:
        optimizer: str | Optimizer | Callable[..., Optimizer] = self._optimizer  # type: ignore[assignment]
        if isinstance(optimizer, str):
            return optim.create(optimizer, module.parameters(), **self._arguments)
        if not isinstance(optimizer, Optimizer):
            return optimizer(module.parameters(), **self._arguments)
        held = set(parameters_of(optimizer))
        if held.isdisjoint(module.parameters()):
            raise ConfigError(
                "The optimizer holds none of this model's parameters. Make one that does."
            )
        return optimizer


def _is_named(kind: type) -> bool:
    """Whether `optim.create` knows this class, and so takes its rate under either name."""
    return kind in (getattr(torch.optim, kind.__name__, None), getattr(optim, kind.__name__, None))
