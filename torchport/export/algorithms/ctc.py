"""CTC's loss and beam search, as loops over time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchport import ops
from torchport.export.algorithms.basics import repeat, repeat_while, take
from torchport.export.control_flow.markers import Spec, as_tensor, operator
from torchport.nn.replacing import Replacements
from torchport.ops.sequences import sparse_rows

_NEVER = -math.inf


class _Beams(NamedTuple):
    """The state of a search, best beam first. An unused beam has a `total` of minus infinity."""

    total: Tensor  # [batch, width] log probabilities
    blank: Tensor  # the part of `total` whose last step was a blank
    label: Tensor  # the rest
    size: Tensor  # how many labels each beam has
    last: Tensor  # the last of them, or the blank
    labels: Tensor  # [batch, width, 1 + time]: a blank, the labels, and then -1
    begins: Tensor  # [batch, width, width]: whether the row's labels begin with the column's


def _loss(logits: Tensor, indices: Tensor, labels: Tensor, lengths: Tensor) -> Tensor:
    """The forward recursion, over each example's labels with a blank before and after each."""
    batch, blank = logits.shape[1], logits.shape[2] - 1
    rows, columns = indices[:, 0], 2 * indices[:, 1] + 1
    is_own = rows == torch.arange(batch)[:, None]
    counts = (is_own & (labels < blank)).long().sum(1, keepdim=True)
    bounds = [as_tensor(0), 2 * is_own.long().sum(1).max() + 1, as_tensor(1)]
    (places,) = operator("Range", bounds, [Spec(torch.int64, [None])])
    unlabelled = ((1 - places % 2) * blank).expand(batch, -1)
    targets = unlabelled.index_put((rows, columns), labels.long().minimum(as_tensor(blank)))
    may_skip = targets != _delayed(targets, 2, -1)
    scores = _scores(logits, lengths)

    def step(time: Tensor, odds: Tensor) -> list[Tensor]:
        skipping = torch.where(may_skip, _delayed(odds, 2, _NEVER), _NEVER)
        arriving = _log_add(_log_add(odds, _delayed(odds, 1, _NEVER)), skipping)
        return [arriving + take(scores, 0, time)[0].gather(1, targets)]

    start = torch.where(places == 0, 0.0, _NEVER).double().expand(batch, -1)
    (odds,) = repeat(step, [start], _steps(logits, lengths))
    ending = _log_add(odds, _delayed(odds, 1, _NEVER))
    return -ending.gather(1, 2 * counts)[:, 0].to(logits.dtype)


def _beam_decode(
    logits: Tensor, lengths: Tensor, width: int = 100, paths: int = 1, merge_repeated: bool = True
) -> tuple[Tensor, ...]:
    time, batch, classes = logits.shape
    scores = _scores(logits, lengths)
    sure = torch.where(torch.arange(width) == 0, 0.0, _NEVER).double().expand(batch, width)
    size = torch.zeros(batch, width, dtype=torch.int64)
    empty = torch.where(torch.arange(time + 1) == 0, as_tensor(classes - 1), -1).int()
    start = _Beams(
        total=sure,
        blank=sure,
        label=sure + _NEVER,
        size=size,
        last=size + (classes - 1),
        labels=empty.expand(batch, width, time + 1),
        begins=(sure == 0)[:, None].expand(batch, width, width),
    )

    def step(index: Tensor, *beams: Tensor) -> _Beams:
        return _advance(_Beams(*beams), take(scores, 0, index)[0])

    found = _Beams(*repeat(step, start, _steps(logits, lengths)))
    labels = found.labels[:, :paths].long()
    kept = (torch.arange(time + 1) > 0) & (labels >= 0) & (found.total[:, :paths, None] > _NEVER)
    if merge_repeated:
        kept = kept & (labels != _delayed(labels, 1, -1))
    sparse = [sparse_rows(labels[:, path], kept[:, path]) for path in range(paths)]
    parts = (part for kind in zip(*sparse, strict=True) for part in kind)
    return *parts, found.total[:, :paths].to(logits.dtype)


def _advance(old: _Beams, scores: Tensor) -> _Beams:
    """One step: the best of the beams as they are, and of the beams with one more label."""
    width, classes = old.total.shape[1], scores.shape[1]
    numbers = torch.arange(width)
    is_parent = old.begins & (old.size[:, :, None] == old.size[:, None] + 1)
    # A beam's parent lacks its last label. The number `width` stands for none.
    parent = torch.where(is_parent & (old.total[:, :, None] > _NEVER), numbers, width).amin(2)

    # A label that repeats the one before it needs a blank between them.
    repeats = old.last[:, :, None] == torch.arange(classes)
    longer = torch.where(repeats, old.blank[:, :, None], old.total[:, :, None]) + scores[:, None]
    longer = F.pad(longer, [0, 0, 0, 1], value=_NEVER)
    places = parent * classes + old.last
    from_parent = longer.flatten(1).gather(1, places)
    label = _log_add(old.label + scores.gather(1, old.last), from_parent)
    blank = old.total + scores[:, -1:]
    kept = _log_add(blank, label)

    never = torch.full_like(kept, _NEVER)
    longer = longer.flatten(1).scatter(1, places, never).view_as(longer)
    longer = torch.where(torch.arange(classes) < classes - 1, longer, _NEVER)
    count = torch.sym_min(width, classes)
    best, added = _top(longer[:, :width], count)
    from_siblings = torch.where(
        torch.arange(classes) < old.last[:, :, None], _rows(longer, parent), _NEVER
    )
    dropped = _dropped(kept, parent, best, from_siblings)
    best = torch.where(dropped[:, :, None], _NEVER, best)

    total, chosen = _top(torch.cat([kept, best.flatten(1)], 1), width)
    is_new = chosen >= width
    source = torch.where(is_new, (chosen - width) // as_tensor(count), chosen)
    size = old.size.gather(1, source) + is_new.long()
    last = torch.cat([old.last, added.flatten(1)], 1).gather(1, chosen)
    labels = _rows(old.labels, source).scatter(2, size[:, :, None], last[:, :, None].int())
    sources, sizes = (x[:, None].expand(-1, width, -1) for x in (source, size))
    continues = (labels.gather(2, sizes) == last[:, None].int()) & (total[:, None] > _NEVER)
    return _Beams(
        total=total,
        blank=torch.where(is_new, _NEVER, blank.gather(1, source)),
        label=torch.where(is_new, total, label.gather(1, source)),
        size=size,
        last=last,
        labels=labels,
        begins=_rows(old.begins, source).gather(2, sources) & continues,
    )


def _dropped(kept: Tensor, parent: Tensor, longer: Tensor, siblings: Tensor) -> Tensor:
    """The beams that TensorFlow does not extend.

    It extends the beams in order, each by the labels in order, and holds only the best so far. If
    a beam has been pushed out by the time that its parent reaches it, it loses its own turn.

    Args:
        kept: The log probability of each beam after this step.
        parent: The number of each beam's parent.
        longer: The log probabilities of each beam's best extensions.
        siblings: For each beam, those of the extensions that its parent makes before reaching it.
    """
    width = kept.shape[1]
    numbers, own = torch.arange(width), kept[:, :, None]
    ahead = _count(kept[:, None] > own) + _count(siblings > own)
    # [batch, beam, other]: how many of the other beam's extensions come first and are better.
    rivals = _count(longer[:, None] > own[..., None]) * (numbers < parent[:, :, None]).float()

    def settle(_: Tensor, dropped: Tensor) -> Sequence[Tensor]:
        # Only earlier beams matter to a beam, so each round settles at least one more.
        is_reached = (parent < numbers) & ~dropped.gather(1, parent.clamp(max=width - 1))
        better = ahead + (rivals * (~dropped)[:, None].float()).sum(2)
        now = is_reached & (better >= width)
        return now ^ dropped, now

    return repeat_while(settle, [parent < 0], width)[0]


def _scores(logits: Tensor, lengths: Tensor) -> Tensor:
    """Log probabilities. Past a sequence's end the blank is certain, which changes no total."""
    time, _, classes = logits.shape
    is_running = torch.arange(time)[:, None, None] < lengths[:, None]
    only_blank = torch.where(torch.arange(classes) == classes - 1, 0.0, _NEVER).double()
    return torch.where(is_running, logits.double().log_softmax(2), only_blank)


def _steps(logits: Tensor, lengths: Tensor) -> Tensor:
    return lengths.long().max().minimum(as_tensor(logits.shape[0]))


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    high = a.maximum(b)
    return torch.where(high == _NEVER, high, high + (1 + (a.minimum(b) - high).exp()).log())


def _delayed(x: Tensor, steps: int, fill: float) -> Tensor:
    """`x` moved along its last axis, whose size the trace need not know."""
    places = torch.arange(x.shape[-1]) - steps
    return torch.where(places < 0, fill, x.index_select(-1, places.clamp(min=0)))


def _top(x: Tensor, count: int) -> list[Tensor]:
    """The largest along the last axis, and their places. Of equal ones, the first comes first."""
    specs = [Spec(dtype, [*x.shape[:-1], count]) for dtype in (x.dtype, torch.int64)]
    return operator("TopK", [x, as_tensor(count).reshape(1)], specs)


def _rows(x: Tensor, numbers: Tensor) -> Tensor:
    """Each example's own choice of rows. This copies whole rows, unlike `gather`."""
    spec = Spec(x.dtype, [*numbers.shape, x.shape[2]])
    return operator("GatherND", [x, numbers[:, :, None]], [spec], batch_dims=1)[0]


def _count(mask: Tensor) -> Tensor:
    return mask.float().sum(-1)


CTC: Replacements = {ops.ctc_loss: _loss, ops.ctc_beam_decode: _beam_decode}
