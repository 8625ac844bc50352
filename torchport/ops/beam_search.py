"""CTC's beam search, which prunes in the order that TensorFlow's does."""

import heapq
import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchport.nn.replacing import replaceable

Labels = tuple[int, ...]


class _Odds(NamedTuple):
    """The log probability of some labels, and the parts of it that end in a blank and in none."""

    total: float
    blank: float = -math.inf
    label: float = -math.inf


@replaceable
def ctc_beam_decode(
    logits: Tensor, lengths: Tensor, width: int = 100, paths: int = 1, merge_repeated: bool = True
) -> tuple[Tensor, ...]:
    """Find the most likely label sequences by CTC beam search.

    Args:
        logits: `[time, batch, classes]`. The last class is the blank.
        lengths: The number of steps in each sequence.
        width: The beam width.
        paths: How many of the best sequences to return.
        merge_repeated: Whether a label that repeats in consecutive steps is kept only once.

    Returns:
        The sparse indices of every path, then the values of every path, then the dense shape of
        every path. The last item is the `[batch, paths]` log probabilities.

    Example:
        >>> logits = 9 * torch.eye(3)[[1, 2, 0], None]
        >>> indices, labels, shape, scores = ctc_beam_decode(logits, torch.tensor([3]))
        >>> labels
        tensor([1, 0])
    """
    rows = logits.detach().transpose(0, 1).log_softmax(-1).tolist()
    found = [_search(row[:n], width)[:paths] for row, n in zip(rows, lengths.tolist(), strict=True)]
    if any(len(best) < paths for best in found):
        raise ValueError(f"A sequence is too short to have {paths} paths.")
    sparse = [
        _sparse(
            [[k for k, _ in groupby(x)] if merge_repeated else x for x, _ in path], logits.device
        )
        for path in zip(*found, strict=True)
    ]
    scores = logits.new_tensor([[score for _, score in best] for best in found])
    return *(part for kind in zip(*sparse, strict=True) for part in kind), scores


def _search(steps: Sequence[Sequence[float]], width: int) -> list[tuple[Labels, float]]:
    beams: dict[Labels, _Odds] = {(): _Odds(0.0, blank=0.0)}
    for scores in steps:
        old = beams
        beams = {labels: _kept(labels, old, scores) for labels in old}
        _extend(old, beams, scores, width)
        beams = dict(sorted(beams.items(), key=lambda item: -item[1].total))
    return [(labels, odds.total) for labels, odds in beams.items()]


def _kept(labels: Labels, old: dict[Labels, _Odds], scores: Sequence[float]) -> _Odds:
    """The odds of a beam after a step that adds nothing to it, or that completes it."""
    label, blank = old[labels].label, old[labels].total + scores[-1]
    if labels:
        if labels[:-1] in old:
            label = np.logaddexp(label, _before(labels, old[labels[:-1]]))
        label += scores[labels[-1]]
    return _Odds(np.logaddexp(blank, label), blank, label)


def _extend(
    old: dict[Labels, _Odds], beams: dict[Labels, _Odds], scores: Sequence[float], width: int
) -> None:
    """Add each beam with one more label, in place of the worst while there are too many."""
    worst = sorted((odds.total, labels) for labels, odds in beams.items())
    dropped = set()
    for start, odds in old.items():
        if start in dropped or (len(worst) == width and odds.total <= worst[0][0]):
            continue
        for label, score in enumerate(scores[:-1]):
            if (labels := (*start, label)) in beams:
                continue
            total = _before(labels, odds) + score
            if total <= (worst[0][0] if len(worst) == width else -math.inf):
                dropped.add(labels)
                continue
            if len(worst) == width:
                del beams[heapq.heappop(worst)[1]]
            heapq.heappush(worst, (total, labels))
            beams[labels] = _Odds(total, label=total)


def _before(labels: Labels, start: _Odds) -> float:
    """A label that repeats the one before it needs a blank between them."""
    return start.blank if labels[-2:-1] == labels[-1:] else start.total


def _sparse(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, ...]:
    places = [(row, column) for row, labels in enumerate(rows) for column in range(len(labels))]
    values, shape = [label for row in rows for label in row], [len(rows), max(map(len, rows))]
    indices, *others = (
        torch.tensor(x, dtype=torch.int64, device=device) for x in (places, values, shape)
    )
    return indices.reshape(-1, 2), *others
