"""A recipe as pure functions of the step, so that resuming needs no replay."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from torchport.recipes.rates import rate_at
from torchport_compat import checks
from torchport_compat.recipes import Recipe
from torchport_compat.recipes.modifiers import (
    ONE_EXTRA_ZERO,
    RATIO_SLACK,
    AlternatingPruning,
    Distillation,
    GradualPruning,
    MagnitudePruning,
    Modifier,
    RankedPruning,
    Rate,
    WeightDecay,
    is_late,
)
from torchport_compat.recipes.quantization import Quantization

_EXPONENTS = {"linear": 1.0, "cubic": 3.0, "inverse_cubic": 1 / 3}
MAX_UPDATES = 1_000_000
_SLACK = 1e-9  # 0.3 / 0.1 is three updates, though floating point makes it 2.9999999999999996

Setting = TypeVar("Setting", Rate, WeightDecay)


class Update(NamedTuple):
    """A mask update: it follows `step` completed steps, and aims at `sparsity`.

    A late pruner makes it in the course of the next step.
    """

    step: int
    sparsity: float


class Schedule:
    r"""What a recipe asks for at each step. A step is the number of updates completed so far.

    Args:
        recipe: The recipe.
        steps_per_epoch: The number of steps in one of its epochs.

    Example:
        >>> text = "- !SetLearningRateModifier\n  learning_rate: 0.05"
        >>> schedule = Schedule(torchport.recipes.load_recipe(text), steps_per_epoch=30)
        >>> schedule.learning_rate(90)
        0.05
    """

    def __init__(self, recipe: Recipe, steps_per_epoch: int) -> None:
        self.recipe = recipe
        self.steps_per_epoch = checks.count("steps_per_epoch", steps_per_epoch)
        self._rates = recipe.of_type(Rate)
        self._decays = recipe.of_type(WeightDecay)
        self._late_updates: dict[tuple[float, ...], Sequence[int]] = {}

    @property
    def last_step(self) -> int | None:
        """The step at which training stops, if the recipe has an epoch range."""
        end = self.recipe.end_epoch
        return None if end is None else self._step(end)

    def learning_rate(self, step: int, group: int = 0) -> float | None:
        """The rate of a parameter group, or None while the recipe leaves it to the optimizer."""
        rate = self._latest(self._rates, step, group)
        if rate is None:
            rates = (r for r in self._rates if r.covers_earlier_steps and _covers(r, group))
            rate = next(rates, None)
        return None if rate is None else rate_at(rate, step, self.steps_per_epoch)

    def weight_decay(self, step: int, group: int = 0) -> float | None:
        """The weight decay of a parameter group, or None while the recipe sets none."""
        decay = self._latest(self._decays, step, group)
        return None if decay is None else decay.weight_decay

    def sparsity(self, pruner: RankedPruning, step: int) -> float:
        """The sparsity at which the latest of `pruner`'s updates aimed."""
        update = self.last_update(pruner, step)
        return 0.0 if update is None else update.sparsity

    def span(self, modifier: Modifier) -> tuple[int, float]:
        """The steps at which `modifier` begins and ends. An open end is infinite."""
        if is_late(modifier):
            return self._reach(modifier.start), self._reach(modifier.end_epoch)
        begin = self._step(modifier.start)
        if isinstance(modifier, MagnitudePruning) and modifier.first_update == "after_one_step":
            begin += 1
        end = math.inf if modifier.end_epoch is None else self._step(modifier.end_epoch)
        return begin, max(begin, end)

    def distillation_steps(self, modifier: Distillation) -> tuple[float, float]:
        """The first step with a teacher, and the first without. `end_epoch`'s first has one."""
        end = math.inf if modifier.end_epoch is None else self._reach(modifier.end_epoch) + 1
        return self._reach(modifier.start), end

    def quantization_steps(self, modifier: Quantization) -> tuple[float, float, float]:
        """The first step that is quantized, that has fixed ranges, and that has frozen norms.

        SparseML makes each change after the forward pass of its epoch's first step.
        """

        def first(epoch: float | None) -> float:
            return math.inf if epoch is None else epoch and self._reach(epoch) + 1

        return (
            first(modifier.start),
            first(modifier.freeze_ranges_epoch),
            first(modifier.freeze_norms_epoch),
        )

    def last_update(self, pruner: RankedPruning, step: int) -> Update | None:
        """The latest mask update that is due by `step`, if there has been one.

        Sparsity is `init + (final - init) * (1 - (1 - progress) ** k)`, where k is 1, 3 or 1/3.
        """
        begin, end = self.span(pruner)
        if step < begin:
            return None
        if step >= end:
            return Update(int(end), pruner.final_sparsity)
        if not isinstance(pruner, MagnitudePruning) or is_late(pruner):
            steps = self._update_steps(pruner)
            step = steps[bisect_right(steps, step) - 1]
            return Update(step, _sparsity_at(pruner, self._epoch(step)))
        if pruner.first_update == "after_one_step":
            step -= (step - begin) % max(1, self._step(pruner.update_frequency))
            return Update(step, _single_precision_sparsity(pruner, step - begin, end - begin))
        # Counted in epochs, so that an epoch ends with the same sparsity whatever its length.
        interval = pruner.update_frequency or 1 / self.steps_per_epoch
        updates = math.floor((step / self.steps_per_epoch - pruner.start) / interval + _SLACK)
        if updates <= 0:
            return Update(begin, pruner.init_sparsity)
        elapsed = updates * interval
        step = min(step, math.ceil((pruner.start + elapsed) * self.steps_per_epoch - 1e-6))
        return Update(step, _sparsity_after(pruner, elapsed))

    def next_update(self, pruner: RankedPruning, step: int) -> int:
        """The step of a late pruner's first update from `step` on, or else of its last."""
        steps = self._update_steps(pruner)
        return steps[min(bisect_left(steps, step), len(steps) - 1)]

    def _update_steps(self, pruner: RankedPruning) -> Sequence[int]:
        """As in SparseML, each update waits `update_frequency` from when the last was made."""
        begin, end = self._reach(pruner.start), self._reach(pruner.end_epoch)
        if pruner.update_frequency * self.steps_per_epoch < 1 - _SLACK:
            return range(begin, end + 1)
        if (pruner.end_epoch - pruner.start) / pruner.update_frequency > MAX_UPDATES:
            pruner.refuse(f"this makes over {MAX_UPDATES:,} updates", "Raise update_frequency.")
        key = (begin, end, pruner.update_frequency)
        if key not in self._late_updates:
            self._late_updates[key] = steps = [begin]
            while steps[-1] < end:
                following = self._reach(self._epoch(steps[-1]) + pruner.update_frequency)
                steps.append(min(end, max(steps[-1] + 1, following)))
        return self._late_updates[key]

    def _step(self, epoch: float) -> int:
        return round(epoch * self.steps_per_epoch)

    def _epoch(self, step: int) -> float:
        """Rounded just as SparseML rounds it, which can move a change by a step."""
        return step // self.steps_per_epoch + step % self.steps_per_epoch / self.steps_per_epoch

    def _reach(self, epoch: float) -> int:
        """The first step that begins at `epoch` or later."""
        step = math.floor(epoch * self.steps_per_epoch)
        return step if self._epoch(step) >= epoch else step + 1

    def _latest(self, settings: Sequence[Setting], step: int, group: int) -> Setting | None:
        for setting in reversed(settings):
            if self._step(setting.start) <= step and _covers(setting, group):
                return setting
        return None


def count_zeros(pruner: RankedPruning, groups: int, sparsity: float) -> int:
    """How many of `groups` become zero at `sparsity`."""
    if (ratio := pruner.group.ratio) is not None and sparsity > ratio - RATIO_SLACK:
        return round(groups * ratio)
    if pruner.zeros != ONE_EXTRA_ZERO or sparsity == 0:
        return round(groups * sparsity)
    return min(groups, round(float(np.float32(groups) * np.float32(sparsity))) + 1)


def _sparsity_at(pruner: RankedPruning, epoch: float) -> float:
    if not isinstance(pruner, AlternatingPruning):
        return _sparsity_after(pruner, epoch - pruner.start)
    is_dense = (epoch - pruner.start) // pruner.update_frequency % 2 == 0
    is_last = epoch >= pruner.end_epoch - pruner.update_frequency
    return 0.0 if is_dense and not is_last else pruner.final_sparsity


def _sparsity_after(pruner: GradualPruning, elapsed: float) -> float:
    remaining = max(0.0, 1 - elapsed / (pruner.end_epoch - pruner.start))
    done = 1 - math.pow(remaining, _EXPONENTS[pruner.inter_func])
    return done * (pruner.final_sparsity - pruner.init_sparsity) + pruner.init_sparsity


def _covers(setting: Rate | WeightDecay, group: int) -> bool:
    return setting.param_groups is None or group in setting.param_groups


def _single_precision_sparsity(pruner: MagnitudePruning, elapsed: int, length: float) -> float:
    """Round as TensorFlow does: in a large layer the last digit decides a weight.

    Its graph optimizer divides by multiplying with a reciprocal, and cubes by multiplying.
    """
    single = np.float32
    remaining = single(1) - single(elapsed) * (single(1) / single(length))
    if pruner.inter_func == "cubic":
        power = remaining * (remaining * remaining)
    else:
        power = single(math.pow(max(float(remaining), 0), single(_EXPONENTS[pruner.inter_func])))
    rise = single(pruner.final_sparsity - pruner.init_sparsity)
    return float(rise * (single(1) - power) + single(pruner.init_sparsity))
