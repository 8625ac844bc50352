"""Roots and reciprocals that pass on a gradient of 0 as 0, even where their slope is infinite.

torch gives NaN there. Models rely on TensorFlow's rule, as when a loss masks a distance of 0.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Unary = Callable[[Tensor], Tensor]


def sqrt(x: Tensor) -> Tensor:
    """Like `torch.sqrt`, but an element that the loss does not depend on has the gradient 0.

    Args:
        x: Real numbers.

    Returns:
        The square root of each.

    Example:
        >>> x = torch.tensor([0.0, 4.0], requires_grad=True)
        >>> torch.autograd.grad(sqrt(x)[1], x)
        (tensor([0.0000, 0.2500]),)
    """
    return _apply(x, torch.sqrt, lambda y: 0.5 / y)


def rsqrt(x: Tensor) -> Tensor:
    """Like `torch.rsqrt`, but an element that the loss does not depend on has the gradient 0.

    Args:
        x: Real numbers.

    Returns:
        One over the square root of each.

    Example:
        >>> rsqrt(torch.tensor([4.0]))
        tensor([0.5000])
    """
    return _apply(x, torch.rsqrt, lambda y: -0.5 * y**3)


def reciprocal(x: Tensor) -> Tensor:
    """Like `1 / x`, but an element that the loss does not depend on has the gradient 0.

    Args:
        x: Real numbers.

    Returns:
        One over each.

    Example:
        >>> reciprocal(torch.tensor([4.0]))
        tensor([0.2500])
    """
    return _apply(x, torch.reciprocal, lambda y: -y * y)


def _apply(x: Tensor, function: Unary, slope: Unary) -> Tensor:
    if torch.compiler.is_exporting() or not (x.requires_grad and torch.is_grad_enabled()):
        return function(x)
    result: Tensor = _KeepingZeros.apply(x, function, slope)  # type: ignore[no-untyped-call]
    return result


class _KeepingZeros(torch.autograd.Function):
    """A function whose slope is given in terms of its result."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, function: Unary, slope: Unary) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        context.slope = inputs[2]
        context.save_for_backward(output)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (y,) = context.saved_tensors
        # Only these are replaced, so that second derivatives stay right at all other elements.
        is_undefined = (gradient == 0) & ~context.slope(y.detach()).isfinite()
        return gradient * context.slope(torch.where(is_undefined, 1, y)), None, None
