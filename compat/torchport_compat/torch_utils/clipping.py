"""Clipping whose gradient is the same in every version of torch."""

import torch
from torch import Tensor

Bound = Tensor | float | None


def clip(x: Tensor, min: Bound = None, max: Bound = None) -> Tensor:
    """`x.clamp(min, max)`, but a value that equals a bound gets all of the gradient.

    That is TensorFlow's rule. It was torch's too, but torch 2.16 gives such a value none, or half.

    Args:
        x: The input.
        min, max: The bounds, as numbers or tensors. None means no bound.

    Returns:
        The clipped tensor.

    Example:
        >>> x = torch.tensor([-1.0, 0.0, 1.0], requires_grad=True)
        >>> torch.autograd.grad(clip(x, min=0).sum(), x)
        (tensor([0., 1., 1.]),)
    """
    clipped = x.clamp(min, max)  # type: ignore[arg-type]
    return torch.where(clipped == x, x, clipped) if clipped.requires_grad else clipped
