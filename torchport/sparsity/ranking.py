"""Choosing the weights with the smallest magnitude. Tensors here are [kernel, inputs, outputs]."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchport_compat.recipes.modifiers import Group, Side


def group_scores(weight: Tensor, group: Group, layout: Side) -> Tensor:
    """The mean magnitude of each group, flat, in the order in which ties are lost.

    An N:M mask has a score for each weight instead, which is infinite for those that it keeps.
    """
    scores = weight.abs().to(torch.promote_types(weight.dtype, torch.float32))
    if group.keep is not None:
        runs = scores.unflatten(1, (-1, _sizes(weight.shape, group)[1]))
        largest = runs.sort(dim=2, stable=True).indices[:, :, -group.keep :]
        scores, group = runs.scatter(2, largest, torch.inf).flatten(1, 2), Group()
    if group != Group():
        sizes = _sizes(weight.shape, group)
        members = _sum_groups(torch.ones_like(scores), sizes) if group.partial else math.prod(sizes)
        scores = _sum_groups(scores, sizes) / members
    return scores.permute(_order(group, layout)).reshape(-1)


def spread(chosen: Tensor, shape: torch.Size, group: Group, layout: Side) -> Tensor:
    """Give each weight its group's entry in `chosen`, which is ordered as by `group_scores`."""
    group = group if group.keep is None else Group()
    sizes, order = _sizes(shape, group), _order(group, layout)
    counts = _counts(shape, sizes)
    grid = chosen.reshape([counts[axis] for axis in order]).permute(np.argsort(order).tolist())
    if group == Group():
        return grid
    blocks = grid[:, None, :, None, :, None].expand(-1, sizes[0], -1, sizes[1], -1, sizes[2])
    whole = blocks.reshape([count * size for count, size in zip(counts, sizes, strict=True)])
    return whole[:, : shape[1], : shape[2]]


def lowest(scores: Tensor, count: int) -> Tensor:
    """Mark the `count` lowest of flat `scores`. Among equals the first are taken."""
    return _lowest_by_selection(scores, count) if scores.is_cpu else lowest_by_sort(scores, count)


def lowest_by_sort(scores: Tensor, count: int) -> Tensor:
    """`lowest` for accelerators: nothing is read back, and every count runs the same graph."""
    order = scores.sort(stable=True).indices
    limit = torch.tensor([count]).to(scores.device)
    is_low = torch.arange(len(scores), device=scores.device) < limit
    return torch.zeros_like(is_low).scatter(0, order, is_low)


def _lowest_by_selection(scores: Tensor, count: int) -> Tensor:
    if count == 0:
        return torch.zeros_like(scores, dtype=torch.bool)
    values = scores.numpy()
    threshold = np.partition(values, count - 1)[count - 1]  # linear time, unlike a sort
    is_low = values < threshold
    ties = np.flatnonzero(values == threshold)
    is_low[ties[: count - np.count_nonzero(is_low)]] = True
    return torch.from_numpy(is_low)


def _sizes(shape: torch.Size, group: Group) -> list[int]:
    extents = (group.kernel, group.inputs, group.outputs)
    return [n if extent == "all" else extent for n, extent in zip(shape, extents, strict=True)]


def _counts(shape: torch.Size, sizes: list[int]) -> list[int]:
    return [-(-n // size) for n, size in zip(shape, sizes, strict=True)]


def _sum_groups(values: Tensor, sizes: list[int]) -> Tensor:
    kernel, inputs, outputs = _counts(values.shape, sizes)
    short = [0, -values.shape[2] % sizes[2], 0, -values.shape[1] % sizes[1]]
    padded = pad(values, short) if any(short) else values
    return padded.reshape(kernel, sizes[0], inputs, sizes[1], outputs, sizes[2]).sum((1, 3, 5))


def _order(group: Group, layout: Side) -> tuple[int, int, int]:
    if layout == "pytorch":
        return (2, 1, 0)
    # SparseML moves the kernel's axes to the back before it cuts blocks.
    return (0, 1, 2) if group == Group() else (1, 2, 0)
