"""What the finished iterations of a search leave to the next one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from torchport.adanet.architecture import Architecture
from torchport.adanet.ensemble import Ensemble, Member
from torchport.adanet.reports import MaterializedReport
from torchport_compat.errors import ConfigError
from torchport_compat.records import Ragged
from torchport_compat.torch_utils.trees import map_leaves

_RAGGED, _STRINGS = "torchport.ragged", "torchport.strings"
_PLACEHOLDER_TEXT = b"1"
_PLACEHOLDER_ROWS = 2  # one row would hide a stray squeeze or broadcast


class IterationResult(NamedTuple):
    """How an iteration ended."""

    architecture: Architecture
    reports: tuple[MaterializedReport, ...] = ()


@dataclass(frozen=True)
class SearchHistory:
    """Everything that decides the next iteration's candidates and their initial weights.

    Attributes:
        seed: The root of all randomness in building.
        features: What builders see in place of a batch; see `placeholder`.
        verdicts: One for each finished iteration.
        ensembles: Their winners, frozen. Generators are replayed with them after a restart.
    """

    seed: int
    features: Any
    verdicts: tuple[IterationResult, ...] = ()
    ensembles: tuple[Ensemble, ...] = ()

    @property
    def next_number(self) -> int:
        return len(self.ensembles)

    @property
    def last_step(self) -> int:
        return self.verdicts[-1].architecture.global_step if self.verdicts else 0

    @property
    def reports(self) -> list[MaterializedReport]:
        return [report for verdict in self.verdicts for report in verdict.reports]

    @property
    def previous(self) -> Ensemble | None:
        return self.ensembles[-1] if self.ensembles else None

    @property
    def previous_members(self) -> Sequence[Member]:
        return self.ensembles[-1].subnetworks if self.ensembles else ()

    def after(self, verdict: IterationResult, winner: Ensemble) -> Self:
        """Freeze `winner`, and return this history with one more iteration."""
        winner.cpu().eval().mixture.requires_grad_(False)
        for member in winner.needed.values():
            member.freeze(self.features)
        return replace(
            self, verdicts=(*self.verdicts, verdict), ensembles=(*self.ensembles, winner)
        )


def placeholder(features: Any) -> Any:
    """Return ones that are shaped like a batch of `features`.

    Builders see these and not real data, so that they build the same thing wherever a run pauses,
    and so that a checkpoint can rebuild its ensemble without holding anyone's examples.
    """
    if isinstance(features, Tensor):
        rows = (_PLACEHOLDER_ROWS,) if features.ndim else ()
        return torch.ones((*rows, *features.shape[1:]), dtype=features.dtype)
    if isinstance(features, Ragged):
        return Ragged(*map(placeholder, features))
    if isinstance(features, np.ndarray) and features.ndim:
        first = features[0] if features.dtype == object and features.ndim == 1 else None
        if isinstance(first, list):
            return placeholder([first])
        return np.full((_PLACEHOLDER_ROWS, *features.shape[1:]), _PLACEHOLDER_TEXT, object)
    if type(features) is list and features and all(map(_is_plain_list, features)):
        ones = [
            _PLACEHOLDER_TEXT if isinstance(x, str | bytes) else type(x)(1) for x in features[0]
        ]
        return [ones] * _PLACEHOLDER_ROWS  # rows of different lengths
    if isinstance(features, Mapping):
        return {key: placeholder(value) for key, value in features.items()}
    if type(features) in (list, tuple):
        if features and all(isinstance(each, str | bytes) for each in features):
            return [""] * _PLACEHOLDER_ROWS  # a column of text
        return type(features)(map(placeholder, features))
    if features is None or type(features) in (bool, int, float, str):
        return features
    raise ConfigError(
        "Features must be tensors, or plain dictionaries, lists and tuples of them, but they "
        f"hold a {type(features).__name__}."
    )


def stored_placeholder(features: Any) -> Any:
    """The placeholder in the plain types that a checkpoint may hold."""

    def store(leaf: Any) -> Any:
        if isinstance(leaf, Ragged):
            return {_RAGGED: stored_placeholder(list(leaf))}
        return {_STRINGS: list(leaf.shape)} if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(store, features, lambda part: isinstance(part, Ragged))


def loaded_placeholder(stored: Any) -> Any:
    """The inverse of `stored_placeholder`."""

    def is_marked(part: Any) -> bool:
        return isinstance(part, dict) and (_RAGGED in part or _STRINGS in part)

    def load(leaf: Any) -> Any:
        if not is_marked(leaf):
            return leaf
        if _RAGGED in leaf:
            return Ragged(*loaded_placeholder(leaf[_RAGGED]))
        return np.full(leaf[_STRINGS], _PLACEHOLDER_TEXT, object)

    return map_leaves(load, stored, is_marked)


def _is_plain_list(row: Any) -> bool:
    return type(row) is list and all(isinstance(x, str | bytes | int | float) for x in row)
