"""Batch normalization written out, for what torch's kernel cannot do.

That is a batch of one value, one with a mask or spread over processes, and Bessel's correction
on XLA.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed

_ALONE = threading.local()


@contextmanager
def without_peers() -> Iterator[None]:
    """Keep batch norms to their own batch, for a trial run that may be on another device."""
    before, _ALONE.is_set = getattr(_ALONE, "is_set", False), True
    try:
        yield
    finally:
        _ALONE.is_set = before


def has_peers() -> bool:
    """Whether this process is one of several in a live process group."""
    return (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
        and not getattr(_ALONE, "is_set", False)
    )


def normalize_batch(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
    *,
    bessel: bool,
    joined: bool,
    mask: Tensor | None = None,
) -> Tensor:
    """Do what `F.batch_norm` does in training.

    Args:
        bessel: Whether the moving variance takes Bessel's correction.
        joined: Whether the batch is those of all processes together. Their sizes may differ.
        mask: Which of the `[batch, *space]` positions count.
    """
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    per_channel = [-1] + [1] * (input.dim() - 2)
    count, mean, variance = _moments(values, joined, mask)
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            rate = (momentum * (count > 0)).to(running_mean.dtype)
            correction = count / (count - 1).clamp(min=1) if bessel else 1
            running_mean.lerp_(mean.to(running_mean.dtype), rate)
            running_var.lerp_((variance * correction).to(running_var.dtype), rate)
    factor = torch.rsqrt(variance + eps)
    if weight is not None:
        factor = factor * weight
    output = (values - mean.view(per_channel)) * factor.view(per_channel)
    return (output if bias is None else output + bias.view(per_channel)).to(input.dtype)


def _moments(values: Tensor, joined: bool, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The count, mean and biased variance of each channel."""
    axes = [0, *range(2, values.dim())]
    if mask is not None:
        counted = mask.unsqueeze(1)
        count = mask.sum().to(values.dtype).expand(values.shape[1])
        centre = values.where(counted, 0).sum(axes, keepdim=True) / count[0].clamp(min=1)
        variance = (values - centre).where(counted, 0).square().sum(axes) / count.clamp(min=1)
        mean = centre.flatten()
    else:
        is_empty = not values.numel()
        variance, mean = (
            [values.sum(axes)] * 2 if is_empty else torch.var_mean(values, axes, correction=0)
        )
        count = torch.full_like(mean, values.numel() // values.shape[1])
    if not joined:
        return count, mean, variance
    # Sums of squares need only one exchange, and in float64 they do not cancel.
    count, mean = count.double(), mean.double()
    sums = torch.stack([count, count * mean, count * (variance + mean.square())])
    count, total, squares = _sum_over_processes(sums)
    mean = total / count.clamp(min=1)
    variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
    return count.to(values.dtype), mean.to(values.dtype), variance.to(values.dtype)


class _SumOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        # Every process's loss depends on this process's share of the sum.
        return _sum_over_processes(gradient)


_sum_over_processes: Callable[[Tensor], Tensor] = _SumOverProcesses.apply
