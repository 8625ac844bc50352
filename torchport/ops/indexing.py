"""Gathering, scattering and grouping by index."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchport.ops.arithmetic import extreme


def gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """Select along one axis, as `tf.gather` does. A negative index is an error.

    Args:
        x: The input.
        indices: Integers, in any shape.
        axis: The axis to select along.
        batch_dims: How many leading axes `x` and `indices` have in common.

    Returns:
        `x` with that axis replaced by the axes of `indices`.

    Example:
        >>> gather(torch.tensor([5, 6, 7]), torch.tensor([[2], [0]])).tolist()
        [[7], [5]]
    """
    axis, batch_dims = axis % x.dim(), batch_dims + indices.dim() * (batch_dims < 0)
    before, picked, after = x.shape[:axis], indices.shape[batch_dims:], x.shape[axis + 1 :]
    if not batch_dims:
        return x.index_select(axis, indices.flatten().long()).reshape([*before, *picked, *after])
    count = math.prod(picked)
    shape = [*x.shape[:batch_dims], *[1] * (axis - batch_dims), count, *[1] * len(after)]
    index = indices.long().reshape(shape).expand([*before, count, *after])
    return x.gather(axis, index).reshape([*before, *picked, *after])


def gather_nd(x: Tensor, indices: Tensor) -> Tensor:
    """Select elements or slices by their coordinates, as `tf.gather_nd` does.

    Args:
        x: The input.
        indices: Coordinates in the leading axes of `x`, along the last axis.

    Returns:
        One slice of `x` for each set of coordinates.

    Example:
        >>> gather_nd(torch.tensor([[1, 2], [3, 4]]), torch.tensor([[1, 0], [0, 1]]))
        tensor([3, 2])
    """
    return gather(_rows(x, indices), _positions(x, indices))


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, accumulate: bool = False) -> Tensor:
    """Write elements or slices at given coordinates, without changing `x`.

    Args:
        x: The input.
        indices: Coordinates in the leading axes of `x`, along the last axis.
        updates: One slice for each set of coordinates.
        accumulate: Whether to add the updates, instead of replacing the values.

    Returns:
        An updated copy of `x`.

    Example:
        >>> scatter_nd(torch.zeros(3), torch.tensor([[2]]), torch.tensor([7.0]))
        tensor([0., 0., 7.])
    """
    rows, positions = _rows(x, indices), _positions(x, indices)
    updates = updates.expand([*positions.shape, *rows.shape[1:]])
    updates = updates.reshape([positions.numel(), *rows.shape[1:]])
    put = rows.index_add if accumulate else rows.index_copy
    return put(0, positions.flatten(), updates).reshape(x.shape)


def sparse_to_dense(
    indices: Tensor, shape: Sequence[int], values: Tensor, default: Tensor
) -> Tensor:
    """Make a dense tensor from a sparse one.

    Args:
        indices: The coordinates of the values.
        shape: The shape of the result.
        values: One value for each set of coordinates, or one for all.
        default: The value everywhere else.

    Returns:
        The dense tensor.

    Example:
        >>> sparse_to_dense(torch.tensor([1]), [3], torch.tensor([7]), torch.tensor(0))
        tensor([0, 7, 0])
    """
    return scatter_nd(default.expand(shape), indices.reshape(-1, len(shape)), values)


def one_hot(
    indices: Tensor, depth: int, axis: int = -1, dtype: torch.dtype = torch.float32
) -> Tensor:
    """One-hot encoding as in TensorFlow, where an index out of range gives all zeros.

    Args:
        indices: The classes.
        depth: The number of classes.
        axis: Where to insert the new axis.
        dtype: The dtype of the result.

    Returns:
        `indices` with a new axis of size `depth`.

    Example:
        >>> one_hot(torch.tensor([1, -1]), 2).tolist()
        [[0.0, 1.0], [0.0, 0.0]]
    """
    matches = indices[..., None] == torch.arange(depth, device=indices.device)
    return matches.movedim(-1, axis).to(dtype)


def unique(x: Tensor, dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor, Tensor]:
    """Find the distinct values in the order in which they first appear, as `tf.unique` does.

    Args:
        x: A vector.
        dtype: The dtype of the indices and the counts.

    Returns:
        The distinct values, each element's index among them, and how often each value occurs.

    Example:
        >>> [part.tolist() for part in unique(torch.tensor([7, 3, 7]))]
        [[7, 3], [0, 1, 0], [2, 1]]
    """
    values, inverse, counts = x.detach().unique(return_inverse=True, return_counts=True)
    places = torch.arange(x.shape[0], device=x.device)
    order = counts.scatter_reduce(0, inverse, places, "amin", include_self=False).argsort()
    return values[order], order.argsort()[inverse].to(dtype), counts[order].to(dtype)


def set_difference(x: Tensor, y: Tensor, dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    """Find the elements of one vector that another lacks, as `tf.setdiff1d` does.

    Args:
        x: The elements.
        y: The values to remove.
        dtype: The dtype of the indices.

    Returns:
        The remaining elements in their order, and their indices in `x`.

    Example:
        >>> set_difference(torch.tensor([4, 5, 6]), torch.tensor([5]))[0]
        tensor([4, 6])
    """
    indices = (x[:, None] != y).all(1).nonzero()[:, 0]
    return x[indices], indices.to(dtype)


def stitch(indices: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Merge several tensors into one by index, as `tf.dynamic_stitch` does.

    Args:
        indices: For each part, where its rows go. If an index repeats, the last row wins.
        parts: The tensors to merge.

    Returns:
        A tensor with `result[indices[m][i]] == parts[m][i]`.

    Example:
        >>> stitch([torch.tensor([1]), torch.tensor([0])], [torch.tensor([7]), torch.tensor([8])])
        tensor([8, 7])
    """
    places = torch.cat([index.flatten() for index in indices]).long()
    rows = [
        part.reshape([index.numel(), *part.shape[index.dim() :]])
        for index, part in zip(indices, parts, strict=True)
    ]
    order = torch.arange(places.shape[0], device=places.device)
    sources = places.new_zeros(_segment_count(places)).scatter_reduce(0, places, order, "amax")
    return torch.cat(rows).index_select(0, sources)


def segment_reduce(x: Tensor, ids: Tensor, how: str, count: int | None = None) -> Tensor:
    """Reduce the rows of `x` that have the same id. Rows with a negative id are dropped.

    Args:
        x: The data, whose shape starts with that of `ids`.
        ids: Each row's segment.
        how: "sum", "mean", "sqrtn" (the sum over the root of the count), "prod", "amax" or "amin".
        count: The number of segments. By default it follows from the largest id, and an empty
            segment's "amax" or "amin" is 0 instead of the type's extreme.

    Returns:
        One row for each segment.

    Example:
        >>> segment_reduce(torch.tensor([1, 2, 4]), torch.tensor([0, 0, 2]), "sum").tolist()
        [3, 0, 4]
    """
    size = _segment_count(ids) if count is None else count
    rows = x.reshape([ids.numel(), *x.shape[ids.dim() :]])
    ids = torch.where(ids < 0, size, ids).long().reshape([ids.numel(), *[1] * (rows.dim() - 1)])
    members = ids.new_zeros([size + 1, *ids.shape[1:]]).scatter_add(0, ids, torch.ones_like(ids))
    shape, index = [size + 1, *rows.shape[1:]], ids.expand_as(rows)
    if how in ("amax", "amin"):
        result = rows.new_full(shape, extreme(x.dtype, how)).scatter_reduce(0, index, rows, how)
        if count is None:
            return torch.where(members > 0, result, 0)[:size]
        if x.is_floating_point():  # TensorFlow starts its search at the last finite number
            last = torch.finfo(x.dtype).min if how == "amax" else torch.finfo(x.dtype).max
            result = torch.where(result == extreme(x.dtype, how), last, result)
        return result[:size]
    if how == "prod":
        return rows.new_ones(shape).scatter_reduce(0, index, rows, how)[:size]
    result = rows.new_zeros(shape).scatter_add(0, index, rows)
    if how != "sum":
        divisor = members.clamp(min=1).to(x.dtype)
        rounding = None if x.is_floating_point() else "trunc"
        result = result.div(divisor if how == "mean" else divisor.sqrt(), rounding_mode=rounding)
    return result[:size]


def bincount(x: Tensor, size: int, weights: Tensor) -> Tensor:
    """Count how often each integer occurs, as `tf.math.bincount` does.

    Args:
        x: The integers.
        size: The number of bins. Larger values are ignored.
        weights: A weight for each element of `x`, or an empty tensor to count each as 1.

    Returns:
        `size` sums, in the dtype of `weights`.

    Example:
        >>> bincount(torch.tensor([0, 2, 2, 7]), 3, torch.empty(0))
        tensor([1., 0., 2.])
    """
    weights = weights if weights.numel() else weights.new_ones(x.shape)
    return segment_reduce(weights, torch.where(x < size, x, -1), "sum", size)


def _segment_count(ids: Tensor) -> int:
    last = torch.cat([ids.flatten(), ids.new_full([1], -1)]).max()
    return last.item() + 1  # type: ignore[return-value]


def _rows(x: Tensor, indices: Tensor) -> Tensor:
    depth = indices.shape[-1]
    return x.reshape([math.prod(x.shape[:depth]), *x.shape[depth:]])


def _positions(x: Tensor, indices: Tensor) -> Tensor:
    """Coordinates as rows. One out of range gives a row past the end, which torch refuses."""
    positions = indices.new_zeros(indices.shape[:-1], dtype=torch.int64)
    inside = torch.ones_like(positions, dtype=torch.bool)
    for axis in range(indices.shape[-1]):
        coordinate, size = indices[..., axis], x.shape[axis]
        positions = positions * size + coordinate
        inside = inside & (coordinate >= 0) & (coordinate < size)
    return torch.where(inside, positions, math.prod(x.shape[: indices.shape[-1]]))
