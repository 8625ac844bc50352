"""Gathering, scattering and grouping by index."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchport.ops.arithmetic import extreme


def gather(x: Tensor, indices: Tensor, axis: int = 0, batch_dims: int = 0) -> Tensor:
    """Take `indices`, of any shape, along an axis. A negative index is an error, as in TensorFlow.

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
    """Take the slices of `x` whose coordinates lie along the last axis of `indices`."""
    return gather(_rows(x, indices), _positions(x, indices))


def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, accumulate: bool = False) -> Tensor:
    """A copy of `x` with `updates` put at, or added to, the coordinates in `indices`."""
    rows, positions = _rows(x, indices), _positions(x, indices)
    updates = updates.expand([*positions.shape, *rows.shape[1:]])
    updates = updates.reshape([positions.numel(), *rows.shape[1:]])
    put = rows.index_add if accumulate else rows.index_copy
    return put(0, positions.flatten(), updates).reshape(x.shape)


def sparse_to_dense(
    indices: Tensor, shape: Sequence[int], values: Tensor, default: Tensor
) -> Tensor:
    """A tensor that holds `values` at `indices`, and `default` elsewhere."""
    return scatter_nd(default.expand(shape), indices.reshape(-1, len(shape)), values)


def one_hot(
    indices: Tensor, depth: int, axis: int = -1, dtype: torch.dtype = torch.float32
) -> Tensor:
    """`F.one_hot` along any axis, in which an index out of range gives all zeros."""
    matches = indices[..., None] == torch.arange(depth, device=indices.device)
    return matches.movedim(-1, axis).to(dtype)


def unique(x: Tensor, dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct values in the order of their coming, each element's index, and the counts."""
    values, inverse, counts = x.detach().unique(return_inverse=True, return_counts=True)
    places = torch.arange(x.shape[0], device=x.device)
    order = counts.scatter_reduce(0, inverse, places, "amin", include_self=False).argsort()
    return values[order], order.argsort()[inverse].to(dtype), counts[order].to(dtype)


def set_difference(x: Tensor, y: Tensor, dtype: torch.dtype = torch.int32) -> tuple[Tensor, Tensor]:
    """The elements of `x` that `y` lacks, and their indices."""
    indices = (x[:, None] != y).all(1).nonzero()[:, 0]
    return x[indices], indices.to(dtype)


def stitch(indices: Sequence[Tensor], parts: Sequence[Tensor]) -> Tensor:
    """Interleave the parts, so that `result[indices[m][i]] = parts[m][i]`. The last one wins."""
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
        empty = 0
        if count is not None:
            limits = torch.finfo(x.dtype) if x.is_floating_point() else torch.iinfo(x.dtype)
            empty = limits.min if how == "amax" else limits.max  # type: ignore[assignment]
        return torch.where(members > 0, result, empty)[:size]
    if how == "prod":
        return rows.new_ones(shape).scatter_reduce(0, index, rows, how)[:size]
    result = rows.new_zeros(shape).scatter_add(0, index, rows)
    if how != "sum":
        divisor = members.clamp(min=1).to(x.dtype)
        rounding = None if x.is_floating_point() else "trunc"
        result = result.div(divisor if how == "mean" else divisor.sqrt(), rounding_mode=rounding)
    return result[:size]


def bincount(x: Tensor, size: int, weights: Tensor) -> Tensor:
    """Count the values below `size`, or sum their weights if there are any."""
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
