"""Regularizers and constraints, and how they fit the parameters that hold a model's variables."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchport.translation.keras_training.entries import NotCarriedError, read_entry
from torchport.translation.training.objectives import Penalty
from torchport_compat import checks
from torchport_compat.mapping.plan import Match
from torchport_compat.mapping.transforms import Shape, layout_only, run_steps

_POWERS = {"l1": 1, "l2": 2}
_NORM_RANGES = {  # the options that hold the least and the greatest norm, with their defaults
    "maxnorm": (("", 0), ("max_value", 2)),
    "unitnorm": (("", 1), ("", 1)),
    "minmaxnorm": (("min_value", 0), ("max_value", 1)),
}


class NormLimit(NamedTuple):
    """After each update, the norms over `axes` move by `rate` of the way into a range."""

    axes: tuple[int, ...]
    low: float
    high: float
    rate: float


def read_regularizer(stored: Any, owner: str) -> list[tuple[float, int]]:
    """The scale and the power of each term."""
    if stored is None:
        return []
    entry = read_entry(stored)
    kind = entry.kind.lower().replace("_", "")
    if entry.is_custom or kind not in ("l1", "l2", "l1l2"):
        raise NotCarriedError(f"the regularizer {entry.kind[:80]!r} of {owner} has no translation")
    scales = entry.options or {key: 0.01 for key in _POWERS if key in kind}
    terms = [(checks.number(key, scales.get(key) or 0), power) for key, power in _POWERS.items()]
    return [(scale, power) for scale, power in terms if scale]


def join_penalties(terms: Mapping[str, Sequence[tuple[float, int]]]) -> tuple[Penalty, ...]:
    """One penalty for each scale and power, over all the variables that have it."""
    owners = defaultdict(list)
    for variable, own in terms.items():
        for term in own:
            owners[term].append(variable)
    return tuple(Penalty(*term, tuple(variables)) for term, variables in owners.items())


def read_constraint(stored: Any, owner: str, rank: int) -> NormLimit | None:
    """A limit on norms, or None for `NonNeg`."""
    entry = read_entry(stored)
    kind, options = entry.kind.lower().replace("_", ""), entry.options
    if entry.is_custom or kind not in ("nonneg", *_NORM_RANGES):
        raise NotCarriedError(f"the constraint {entry.kind[:80]!r} of {owner} has no translation")
    if kind == "nonneg":
        return None
    axis = options.get("axis", 0)
    axes = range(rank) if axis is None else axis if isinstance(axis, list) else [axis]
    if not axes or not all(type(each) is int and -rank <= each < rank for each in axes):
        raise NotCarriedError(f"the constraint of {owner} has the axis {str(axis)[:80]}")
    low, high = (checks.number(key, options.get(key, value)) for key, value in _NORM_RANGES[kind])
    rate = checks.number("A constraint's rate", options.get("rate", 1))
    return NormLimit(tuple(sorted({each % rank for each in axes})), low, high, rate)


def norm_dims(match: Match, axes: Sequence[int]) -> tuple[Shape | None, Shape] | None:
    """Where a variable's `axes` are in its parameter, or None if they are not all there.

    Returns:
        The shape in which to view the parameter, if its layer merged two axes, and the dimensions.
    """
    kept = [1 if axis in axes else size for axis, size in enumerate(match.shape)]
    norms = torch.arange(math.prod(kept)).reshape(kept).expand(match.shape)
    norms = run_steps(norms, layout_only(match.steps))  # which norm each number is a part of
    splits = (
        norms.unflatten(dim, (size, -1))
        for dim, whole in enumerate(norms.shape)
        for size in match.shape
        if 1 < size < whole and whole % size == 0
    )
    for view in (norms, *splits) if match.region is None else ():
        dims = tuple(dim for dim in range(view.ndim) if (view == view.narrow(dim, 0, 1)).all())
        if dims and math.prod(view.shape[d] for d in dims) * math.prod(kept) == math.prod(
            match.shape
        ):
            return None if view is norms else tuple(view.shape), dims
    return None
