"""Running a recipe's pruners: which masks change at which step."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torchport.recipes.magnitude import MagnitudeRanker
from torchport.recipes.run_warnings import warn_of_joined_variables
from torchport.recipes.schedule import Schedule
from torchport.sparsity.layouts import Layout
from torchport.sparsity.masks import Masks
from torchport.sparsity.names import ParameterNames
from torchport_compat.recipes.modifiers import ConstantPruning, MagnitudePruning, Pruning, is_late


class Pruners:
    """Changes `masks` between steps, as the schedule says. Its recipe must hold exact names.

    Args:
        transforms: For each parameter that came from TensorFlow, how it was rearranged.

    Raises:
        ConfigError: A pruner's groups do not fit one of its parameters.
    """

    def __init__(
        self, schedule: Schedule, masks: Masks, names: ParameterNames, transforms: Mapping[str, Any]
    ) -> None:
        self._schedule, self._masks = schedule, masks
        self._pruners = [
            (pruner, *schedule.span(pruner), make_ranker(pruner, names, transforms))
            for pruner in _without_needless_holds(schedule.recipe.pruners)
        ]

    @property
    def drifting(self) -> list[str]:
        """The parameters whose pruned weights may come back."""
        pruners = self._schedule.recipe.of_type(MagnitudePruning)
        return [name for pruner in pruners if pruner.regrow for name in parameter_names(pruner)]

    def update(self, step: int) -> None:
        """Make the changes that follow the completion of `step` steps."""
        for pruner, begin, end, ranker in self._pruners:
            if is_late(pruner) or not begin <= step <= end:
                continue
            if isinstance(pruner, ConstantPruning):
                if step == begin:
                    self._masks.hold_zeros(parameter_names(pruner))
            elif ranker and (due := self._schedule.last_update(pruner, step)) and due.step == step:
                for pool in ranker.pools:
                    self._prune(ranker, pool, due.sparsity)
            if step == end and _lets_go(pruner):
                self._masks.lift(parameter_names(pruner))

    def catch_up(self, step: int, *, is_imported: bool) -> None:
        """Bring masks from a checkpoint, from an earlier recipe or from nowhere up to `step`.

        Masks that are as the schedule would have left them are not touched. TensorFlow writes its
        periodic checkpoints before the step's mask update, so an imported step's is always made.
        """
        takeovers = {
            name: index
            for index, (pruner, begin, *_) in enumerate(self._pruners)
            if begin < step
            for name in parameter_names(pruner)
        }
        for index, (pruner, begin, end, ranker) in enumerate(self._pruners):
            own = [name for name in parameter_names(pruner) if takeovers.get(name, index) <= index]
            if is_late(pruner) or step < begin:
                continue
            if step >= end and _lets_go(pruner):
                self._masks.lift(own)
            elif isinstance(pruner, ConstantPruning):
                self._masks.hold_zeros(name for name in own if name not in self._masks.held)
            elif ranker and (due := self._schedule.last_update(pruner, step)):
                is_owed = is_imported and due.step == step
                for pool in filter(set(own).issuperset, ranker.pools):
                    if is_owed or ranker.is_behind(pool, self._masks.pruned, due.sparsity):
                        self._prune(ranker, pool, due.sparsity)

    def _prune(self, ranker: MagnitudeRanker, pool: list[str], sparsity: float) -> None:
        for name, pruned in ranker.choose(pool, self._masks.stored, sparsity):
            self._masks.replace(name, pruned)


def parameter_names(pruner: Pruning) -> list[str]:
    return [pattern.text for pattern in pruner.params]


def _without_needless_holds(pruners: Iterable[Pruning]) -> Iterator[Pruning]:
    """Leave a mask to the pruner that keeps it on, since a constant one lifts it at its end."""
    is_kept: dict[str, bool] = {}
    for pruner in pruners:
        if isinstance(pruner, ConstantPruning):
            yield replace(pruner, params=tuple(p for p in pruner.params if not is_kept.get(p.text)))
        else:
            is_kept |= dict.fromkeys(parameter_names(pruner), pruner.leave_enabled)
            yield pruner


def _lets_go(pruner: Pruning) -> bool:
    return isinstance(pruner, ConstantPruning) or not pruner.leave_enabled


def make_ranker(
    pruner: Pruning, names: ParameterNames, transforms: Mapping[str, Any]
) -> MagnitudeRanker | None:
    """The ranker for a pruner with exact names, or None if the pruner ranks nothing."""
    if isinstance(pruner, ConstantPruning):
        return None
    layouts = {
        name: Layout.of(name, names.layers[name], pruner.layout, transforms.get(name))
        for name in parameter_names(pruner)
    }
    variables = names.tf_names.values() if pruner.layout == "tensorflow" else ()
    sources = Counter(name for parts in variables for name in parts)
    if joined := [name for name in layouts if sources[name] > 1]:
        warn_of_joined_variables(pruner, joined)
    return MagnitudeRanker(pruner, layouts, variables)
