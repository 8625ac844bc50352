"""Stateful RNNs, which need one batch size throughout."""

from torch import nn

from torchport.nn import RNN
from torchport_compat.errors import ConfigError


def stateful_layers(module: nn.Module) -> list[RNN]:
    return [layer for layer in module.modules() if isinstance(layer, RNN) and layer.stateful]


def check_batch_sizes(module: nn.Module, sizes: set[int]) -> None:
    """Refuse data that would stop a stateful RNN part of the way through."""
    if len(sizes) > 1 and stateful_layers(module):
        raise ConfigError(
            f"A stateful RNN needs one batch size, but the data gives {sorted(sizes)}. Use one "
            "batch size throughout, and a number of examples that is a multiple of it."
        )
