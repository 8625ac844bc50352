"""Padding, reversing, and moving elements between axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport.nn.sequences import reverse

Pairs = Sequence[Sequence[int]]


def pad(x: Tensor, paddings: Pairs, value: Tensor | float = 0) -> Tensor:
    """Pad with a constant, by a `(before, after)` pair for each axis from the first on."""
    amounts = [amount for pair in reversed(paddings) for amount in pair]
    amounts = [0, 0] * (x.dim() - len(paddings)) + amounts
    if isinstance(value, Tensor):
        inside = F.pad(torch.ones_like(x, dtype=torch.bool), amounts)
        return torch.where(inside, F.pad(x, amounts), value)
    return F.pad(x, amounts, value=value)


def mirror_pad(x: Tensor, paddings: Pairs, repeat_edge: bool = False) -> Tensor:
    """Pad each axis with its mirror image.

    Example:
        >>> mirror_pad(torch.tensor([1, 2, 3]), [(2, 1)]).tolist()
        [3, 2, 1, 2, 3, 2]
    """
    skip = int(not repeat_edge)
    for axis, (before, after) in enumerate(paddings):
        if before or after:
            head, tail = x.narrow(axis, skip, before), x.flip(axis).narrow(axis, skip, after)
            x = torch.cat([head.flip(axis), x, tail], axis)
    return x


def slice_by_size(x: Tensor, begin: Sequence[int], size: Sequence[int]) -> Tensor:
    """Take `size` elements from `begin` along each axis. A size of -1 takes the rest."""
    for axis, (start, length) in enumerate(zip(begin, size, strict=True)):
        rest = x.shape[axis] - start
        if isinstance(length, torch.SymInt):  # an export cannot ask whether it is -1
            length = torch.sym_max(length, 0) - torch.sym_min(length, 0) * rest
            x = x.index_select(axis, start + torch.arange(length, device=x.device))
        else:
            x = x.narrow(axis, start, rest if length == -1 else length)
    return x


def split(x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    """`torch.split`, in which one size may be -1 for the rest."""
    rest = x.shape[dim] - sum(sizes) - 1
    return torch.split(x, [rest if size == -1 else size for size in sizes], dim)


def stack_written(items: Sequence[Tensor | None]) -> Tensor:
    """`torch.stack`, with zeros for the items that are None."""
    written = next(item for item in items if item is not None)
    return torch.stack([torch.zeros_like(written) if item is None else item for item in items])


def reverse_sequence(x: Tensor, lengths: Tensor, time_dim: int = 1, batch_dim: int = 0) -> Tensor:
    """Reverse each sequence within its length. Padding stays at the end."""
    axes = (batch_dim, time_dim)
    return reverse(x.movedim(axes, (0, 1)), lengths.long()).movedim((0, 1), axes)


def depth_to_space(x: Tensor, block: int, channels_first: bool = False) -> Tensor:
    """Spread channels over blocks of pixels. `F.pixel_shuffle` orders the channels otherwise."""
    if channels_first:
        return depth_to_space(x.permute(0, 2, 3, 1), block).permute(0, 3, 1, 2)
    return torch.unflatten(x, 3, (block, block, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def space_to_depth(x: Tensor, block: int, channels_first: bool = False) -> Tensor:
    """The inverse of `depth_to_space`."""
    if channels_first:
        return space_to_depth(x.permute(0, 2, 3, 1), block).permute(0, 3, 1, 2)
    return torch.unflatten(x.unflatten(2, (-1, block)), 1, (-1, block)).transpose(2, 3).flatten(3)


def space_to_batch(x: Tensor, blocks: Sequence[int], paddings: Pairs) -> Tensor:
    """Pad the axes after the batch, and deal each block's elements out to batches of their own."""
    x, count = pad(x, [(0, 0), *paddings]), len(blocks)
    for axis in range(count, 0, -1):
        x = x.unflatten(axis, (-1, blocks[axis - 1]))
    within, across = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    return x.permute(*within, 0, *across, *range(2 * count + 1, x.dim())).flatten(0, count)


def batch_to_space(x: Tensor, blocks: Sequence[int], crops: Pairs) -> Tensor:
    """The inverse of `space_to_batch`."""
    count = len(blocks)
    x = x.unflatten(0, (*blocks, x.shape[0] // math.prod(blocks)))
    pairs = [axis for index in range(count) for axis in (count + 1 + index, index)]
    x = x.permute(count, *pairs, *range(2 * count + 1, x.dim()))
    for axis, (before, after) in enumerate(crops, 1):
        x = x.flatten(axis, axis + 1)
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x


def broadcast_axes(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """For each of two shapes, the axes that its gradient is summed over after broadcasting."""
    if first.equal(second):
        return first[:0], second[:0]
    rank = max(len(first), len(second))
    one, other = (F.pad(shape, (rank - len(shape), 0), value=1) for shape in (first, second))
    axes = torch.arange(rank, dtype=first.dtype, device=first.device)
    return axes[one == 1], axes[other == 1]
