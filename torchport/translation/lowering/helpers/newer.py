"""Helpers for the ops that came with TensorFlow 2."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport import ops


def with_slice(x: Tensor, index: Any, value: Tensor) -> Tensor:
    """A copy of a tensor with `value` at `index`."""
    x = x.clone()
    x[index] = value
    return x


def scatter_extremes(x: Tensor, indices: Tensor, updates: Tensor, reduce: str) -> Tensor:
    """A copy of `x` with the "amax" or the "amin" of itself and of the updates at `indices`."""
    depth = indices.shape[-1]
    flat = x.flatten(0, depth - 1)
    places = torch.arange(len(flat), device=x.device).reshape(x.shape[:depth])
    rows = places[indices.long().reshape(-1, depth).unbind(1)]
    updates = updates.reshape(len(rows), *flat.shape[1:])
    rows = rows.reshape(-1, *[1] * (flat.dim() - 1)).expand_as(updates)
    return flat.scatter_reduce(0, rows, updates, reduce).reshape(x.shape)


def count_bins(values: Tensor, size: int, weights: Tensor) -> Tensor:
    """How often each number below `size` is in each row. Weights that are not empty are added."""
    weights = weights if weights.numel() else torch.ones_like(values, dtype=weights.dtype)
    counts = weights.new_zeros(*values.shape[:-1], size + 1)
    return counts.scatter_add(-1, values.clamp(max=size).long(), weights)[..., :size]


def with_scores(indices: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The indices, the scores at them, and how many they are."""
    return indices, scores[indices], indices.new_full((), indices.shape[0])


def suppress_by_class(
    boxes: Tensor,
    scores: Tensor,
    per_class: int,
    total: int,
    overlap: float,
    threshold: float,
    pad_per_class: bool = False,
    clip: bool = False,
) -> tuple[Tensor, ...]:
    """Each image's best boxes with their scores and classes, padded with zeros, and their count."""
    classes = scores.shape[2]
    total = min(total, per_class * classes) if pad_per_class else total
    boxes, images, counts = boxes.expand(-1, -1, classes, -1), [], []
    for image in range(len(scores)):
        found = boxes.new_zeros(0, 6)
        for label in range(classes):
            box, score = boxes[image, :, label], scores[image, :, label]
            kept = ops.non_max_suppression(box, score, per_class, overlap, threshold)
            rows = torch.column_stack([box, score, torch.full_like(score, label)])
            found = torch.cat([found, rows[kept]])
        found = found[found[:, 4].argsort(descending=True, stable=True)]
        images.append(F.pad(found, (0, 0, 0, total))[:total])
        counts.append(found.new_full((), min(len(found), total), dtype=torch.int32))
    best = torch.stack(images)
    corners = best[..., :4].clamp(0, 1) if clip else best[..., :4]
    return corners, best[..., 4], best[..., 5], torch.stack(counts)
