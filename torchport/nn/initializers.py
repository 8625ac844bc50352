"""TensorFlow's initializers, by name, as functions that fill a tensor in place."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from torchport_compat.errors import ConfigError, suggest

Initializer = str | Callable[[Tensor], object]

# The standard deviation of a unit normal that is cut off at -2 and 2.
_TRUNCATED_STD = 0.87962566103423978


def initialize(tensor: Tensor | None, initializer: Initializer) -> None:
    """Fill `tensor`, which is laid out as torch's weights are: `[out, in, *window]`."""
    if isinstance(initializer, str) and initializer not in _INITIALIZERS:
        raise ConfigError(
            f"Unknown initializer {initializer!r}.{suggest(initializer, _INITIALIZERS)} "
            f"Give one of {', '.join(_INITIALIZERS)}, or a function that fills a tensor in place."
        )
    fill = _INITIALIZERS[initializer] if isinstance(initializer, str) else initializer
    if tensor is not None and tensor.numel():
        with torch.no_grad():
            fill(tensor)


def _variance_scaling(tensor: Tensor, *, scale: float, average_fans: bool, normal: bool) -> None:
    fan_in = fan_out = tensor.numel()
    if tensor.dim() > 1:
        fan_in, fan_out = fan_in // tensor.shape[0], fan_out // tensor.shape[1]
    std = math.sqrt(scale / ((fan_in + fan_out) / 2 if average_fans else fan_in))
    if normal:
        std /= _TRUNCATED_STD
        nn.init.trunc_normal_(tensor, std=std, a=-2 * std, b=2 * std)
    else:
        tensor.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)


def _orthogonal(tensor: Tensor) -> None:
    # torch's needs contiguous memory and has no half-precision QR.
    tensor.copy_(nn.init.orthogonal_(torch.empty(tensor.shape)))


_INITIALIZERS: dict[str, Callable[[Tensor], object]] = {
    "zeros": nn.init.zeros_,
    "ones": nn.init.ones_,
    "orthogonal": _orthogonal,
    **{
        f"{family}_{shape}": partial(
            _variance_scaling, scale=scale, average_fans=average_fans, normal=shape == "normal"
        )
        for family, scale, average_fans in [
            ("glorot", 1, True),
            ("he", 2, False),
            ("lecun", 1, False),
        ]
        for shape in ("uniform", "normal")
    },
}
