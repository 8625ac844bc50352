"""Penalties on weights, which every front end adds to the loss."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from torchport_compat import checks
from torchport_compat.errors import ConfigError, suggest

Regularizer = Callable[[Tensor], Tensor]

_ATTRIBUTE = "_torchport_regularizers"


@dataclass(frozen=True)
class L1:
    """The penalty `scale * sum(|w|)`.

    Args:
        scale: The weight of the penalty in the loss.

    Example:
        >>> L1(0.5)(torch.tensor([1.0, -3.0]))
        tensor(2.)
    """

    scale: float = 0.01

    def __post_init__(self) -> None:
        checks.number("A regularizer's scale", self.scale, least=0)

    def __call__(self, weight: Tensor) -> Tensor:
        return self.scale * weight.abs().sum()


@dataclass(frozen=True)
class L2:
    """The penalty `scale * sum(w ** 2)`, as in Keras.

    Args:
        scale: The weight of the penalty in the loss.
        halved: Divide by two, as `tf.contrib.layers.l2_regularizer`, slim and `tf.nn.l2_loss` do.

    Example:
        >>> L2(0.5)(torch.tensor([1.0, -3.0]))
        tensor(5.)
    """

    scale: float = 0.01
    halved: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        checks.number("A regularizer's scale", self.scale, least=0)

    def __call__(self, weight: Tensor) -> Tensor:
        return (self.scale / 2 if self.halved else self.scale) * weight.square().sum()


def add_regularizers(layer: nn.Module, **regularizers: Regularizer | None) -> None:
    """Add penalties on the parameters of any layer, including torch's own.

    Args:
        layer: The layer. Penalties that it already has are kept.
        **regularizers: A penalty for each parameter, by the parameter's name.

    Example:
        >>> add_regularizers(nn.Embedding(100, 8), weight=L2(1e-4))
    """
    added = [(name, penalty) for name, penalty in regularizers.items() if penalty is not None]
    for name, penalty in added:
        if not hasattr(layer, name) or not isinstance(getattr(layer, name), Tensor | None):
            names = dict(layer.named_parameters(recurse=False))
            raise ConfigError(
                f"{type(layer).__name__} has no parameter {name!r} of its own to regularize."
                f"{suggest(name, names)}"
            )
        if not callable(penalty):
            raise ConfigError(
                f"The regularizer of {name!r} must be L1(scale), L2(scale) or a function of the "
                f"weight, not {penalty!r}."
            )
    if added:
        setattr(layer, _ATTRIBUTE, [*vars(layer).get(_ATTRIBUTE, ()), *added])


def regularization_loss(module: nn.Module) -> Tensor | None:
    """Add up the penalties of all regularizers in a module.

    Args:
        module: Any module. Its submodules are included.

    Returns:
        The sum, or None if there are no regularizers.

    Example:
        >>> layer = torchport.nn.Dense(4, 1, kernel_initializer="ones", kernel_regularizer=L2(0.5))
        >>> regularization_loss(layer).item()
        2.0
    """
    penalties = [
        penalty(weight)
        for layer in module.modules()
        for name, penalty in vars(layer).get(_ATTRIBUTE, ())
        if (weight := getattr(layer, name)) is not None and not nn.parameter.is_lazy(weight)
    ]
    return torch.stack(penalties).sum() if penalties else None
