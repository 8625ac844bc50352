"""Padding, reversing, and moving elements between axes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport.nn.replacing import replaceable
from torchport.nn.sequences import reverse

Pairs = Sequence[Sequence[int]]


def pad(x: Tensor, paddings: Pairs, value: Tensor | float = 0) -> Tensor:
    """Pad with a constant, as `tf.pad` does.

    Args:
        x: The input.
        paddings: A `(before, after)` pair for each axis, starting with the first.
        value: The constant.

    Returns:
        The padded tensor.

    Example:
        >>> pad(torch.tensor([1, 2]), [(1, 2)])
        tensor([0, 1, 2, 0, 0])
    """
    amounts = [amount for pair in reversed(paddings) for amount in pair]
    amounts = [0, 0] * (x.dim() - len(paddings)) + amounts
    if isinstance(value, Tensor):
        inside = F.pad(torch.ones_like(x, dtype=torch.bool), amounts)
        return torch.where(inside, F.pad(x, amounts), value)
    return F.pad(x, amounts, value=value)


@replaceable
def mirror_pad(x: Tensor, paddings: Pairs, repeat_edge: bool = False) -> Tensor:
    """Pad each axis with its mirror image.

    Args:
        x: The input.
        paddings: A `(before, after)` pair for each axis.
        repeat_edge: Whether the mirror image includes the edge, as in TensorFlow's SYMMETRIC mode.

    Returns:
        The padded tensor.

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
    """Take a slice given by its start and its size, as `tf.slice` does.

    Args:
        x: The input.
        begin: The first index along each axis.
        size: The number of elements along each axis. -1 takes all the rest.

    Returns:
        The slice.

    Example:
        >>> slice_by_size(torch.arange(5), [3], [-1])
        tensor([3, 4])
    """
    for axis, (start, length) in enumerate(zip(begin, size, strict=True)):
        rest = x.shape[axis] - start
        if isinstance(length, torch.SymInt):  # an export cannot ask whether it is -1
            length = torch.sym_max(length, 0) - torch.sym_min(length, 0) * rest
            x = x.index_select(axis, start + torch.arange(length, device=x.device))
        else:
            x = x.narrow(axis, start, rest if length == -1 else length)
    return x


@replaceable
def split(x: Tensor, sizes: Sequence[int], dim: int) -> Sequence[Tensor]:
    """Like `torch.split`, but one of the sizes may be -1.

    Args:
        x: The input.
        sizes: The size of each part. -1 stands for whatever remains.
        dim: The axis to work along.

    Returns:
        The parts.

    Example:
        >>> split(torch.arange(3), [1, -1], 0)
        (tensor([0]), tensor([1, 2]))
    """
    rest = x.shape[dim] - sum(sizes) - 1
    return torch.split(x, [rest if size == -1 else size for size in sizes], dim)


def stack_written(items: Sequence[Tensor | None]) -> Tensor:
    """Stack the items of a `TensorArray`, some of which may never have been written.

    Args:
        items: Tensors of one shape, or None. At least one must be a tensor.

    Returns:
        The stack, with zeros in place of each None.

    Example:
        >>> stack_written([None, torch.tensor(5)])
        tensor([0, 5])
    """
    written = next(item for item in items if item is not None)
    return torch.stack([torch.zeros_like(written) if item is None else item for item in items])


def reverse_sequence(x: Tensor, lengths: Tensor, time_dim: int = 1, batch_dim: int = 0) -> Tensor:
    """Reverse each sequence within its own length, so that padding stays at the end.

    Args:
        x: The input.
        lengths: The length of each sequence.
        time_dim, batch_dim: The axes of time and of the batch.

    Returns:
        A tensor with the shape of `x`.

    Example:
        >>> reverse_sequence(torch.tensor([[1, 2, 0]]), torch.tensor([2]))
        tensor([[2, 1, 0]])
    """
    axes = (batch_dim, time_dim)
    return reverse(x.movedim(axes, (0, 1)), lengths.long()).movedim((0, 1), axes)


@replaceable
def depth_to_space(x: Tensor, block: int, channels_first: bool = False) -> Tensor:
    """Move channels into blocks of pixels. `F.pixel_shuffle` uses another channel order.

    Args:
        x: A batch of images.
        block: The height and width of a block.
        channels_first: Whether the channels are on axis 1. By default they are last.

    Returns:
        Images that are `block` times as high and wide, with fewer channels.

    Example:
        >>> depth_to_space(torch.zeros(1, 3, 3, 8), 2).shape
        torch.Size([1, 6, 6, 2])
    """
    if channels_first:
        return depth_to_space(x.permute(0, 2, 3, 1), block).permute(0, 3, 1, 2)
    return torch.unflatten(x, 3, (block, block, -1)).transpose(2, 3).flatten(3, 4).flatten(1, 2)


def space_to_depth(x: Tensor, block: int, channels_first: bool = False) -> Tensor:
    """The inverse of `depth_to_space`.

    Args:
        x: A batch of images.
        block: The height and width of a block.
        channels_first: Whether the channels are on axis 1. By default they are last.

    Returns:
        Smaller images, with `block**2` times as many channels.

    Example:
        >>> space_to_depth(torch.zeros(1, 6, 6, 2), 2).shape
        torch.Size([1, 3, 3, 8])
    """
    if channels_first:
        return space_to_depth(x.permute(0, 2, 3, 1), block).permute(0, 3, 1, 2)
    return torch.unflatten(x.unflatten(2, (-1, block)), 1, (-1, block)).transpose(2, 3).flatten(3)


@replaceable
def space_to_batch(x: Tensor, blocks: Sequence[int], paddings: Pairs) -> Tensor:
    """Split the spatial axes into blocks, and make each position in a block a batch of its own.

    Args:
        x: The input.
        blocks: The block size along each axis after the batch.
        paddings: The zeros to add first, as a `(before, after)` pair for each of those axes.

    Returns:
        A tensor whose batch is larger by the product of `blocks`.

    Example:
        >>> space_to_batch(torch.tensor([[1, 2, 3, 4]]), [2], [(0, 0)]).tolist()
        [[1, 3], [2, 4]]
    """
    x, count = pad(x, [(0, 0), *paddings]), len(blocks)
    for axis in range(count, 0, -1):
        x = x.unflatten(axis, (-1, blocks[axis - 1]))
    within, across = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    return x.permute(*within, 0, *across, *range(2 * count + 1, x.dim())).flatten(0, count)


@replaceable
def batch_to_space(x: Tensor, blocks: Sequence[int], crops: Pairs) -> Tensor:
    """The inverse of `space_to_batch`.

    Args:
        x: The input.
        blocks: The block size along each axis after the batch.
        crops: How much to cut from the start and the end of each of those axes.

    Returns:
        A tensor whose batch is smaller by the product of `blocks`.

    Example:
        >>> batch_to_space(torch.tensor([[1, 3], [2, 4]]), [2], [(0, 0)])
        tensor([[1, 2, 3, 4]])
    """
    count = len(blocks)
    x = x.unflatten(0, (*blocks, x.shape[0] // math.prod(blocks)))
    pairs = [axis for index in range(count) for axis in (count + 1 + index, index)]
    x = x.permute(count, *pairs, *range(2 * count + 1, x.dim()))
    for axis, (before, after) in enumerate(crops, 1):
        x = x.flatten(axis, axis + 1)
        x = x.narrow(axis, before, x.shape[axis] - before - after)
    return x


def broadcast_axes(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Find the axes along which two shapes are broadcast, as `BroadcastGradientArgs` does.

    Args:
        first, second: The shapes, as integer vectors.

    Returns:
        For each shape, the axes that its gradient must be summed over.

    Example:
        >>> broadcast_axes(torch.tensor([4, 1]), torch.tensor([3]))
        (tensor([1]), tensor([0]))
    """
    rank = max(len(first), len(second))
    one, other = (F.pad(shape, (rank - len(shape), 0), value=1) for shape in (first, second))
    axes = torch.arange(rank, dtype=first.dtype, device=first.device)
    differ = (one != other).any() | (len(first) != len(second))
    return axes[differ & (one == 1)], axes[differ & (other == 1)]
