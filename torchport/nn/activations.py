"""The activations that recurrent cells know by name."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.torch_utils.clipping import clip

Activation = Callable[[Tensor], Tensor]


def hard_sigmoid(input: Tensor) -> Tensor:
    """`clip(0.2 * x + 0.5, 0, 1)`, as in Keras before version 3. torch's has a slope of 1/6."""
    return clip(0.2 * input + 0.5, 0, 1)


def linear(input: Tensor) -> Tensor:
    """No activation."""
    return input


_ACTIVATIONS: dict[str, Activation] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "hard_sigmoid": hard_sigmoid,
    "linear": linear,
}


def find_activation(activation: str | Activation | None) -> Activation:
    """Return the function for a name, None (linear) or a function."""
    if callable(activation):
        return activation
    if activation is not None and activation not in _ACTIVATIONS:
        raise ConfigError(
            f"Unknown activation {activation!r}.{suggest(activation, _ACTIVATIONS)} "
            f"Give one of {', '.join(_ACTIVATIONS)}, or a function."
        )
    return _ACTIVATIONS[activation or "linear"]
