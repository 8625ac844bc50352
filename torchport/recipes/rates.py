"""The value of each kind of learning rate at a step."""

import math

from torchport_compat.recipes.modifiers import (
    ConstantRate,
    CosineRestartsRate,
    CurveRate,
    MilestoneRate,
    Rate,
    StepRate,
)


def rate_at(rate: Rate, step: int, steps_per_epoch: int) -> float:
    """The rate for the update that follows `step` completed ones.

    Before its start a rate has its first value, and after its end it keeps its last.
    """
    start = round(rate.start * steps_per_epoch)
    length = math.inf if rate.end_epoch is None else round(rate.end_epoch * steps_per_epoch) - start
    elapsed = max(0, min(step - start, length - 1))
    match rate:
        case ConstantRate():
            return rate.learning_rate
        case StepRate():
            decays = elapsed // max(1, round(rate.step_size * steps_per_epoch))
            return _decayed(rate, decays)
        case MilestoneRate():
            milestones = (round((m - rate.start) * steps_per_epoch) for m in rate.milestones)
            return _decayed(rate, sum(step - start >= milestone for milestone in milestones))
        case CosineRestartsRate():
            progress = elapsed % (cycle := rate.cycle_epochs * steps_per_epoch) / cycle
            return _between(rate.init_lr, rate.lr_min, _half_cosine(progress))
        case CurveRate():
            progress = _curve(rate, max(0, step - start), length, steps_per_epoch)
            return _between(rate.init_lr, rate.final_lr, progress)
    raise NotImplementedError(type(rate).__name__)


def _curve(rate: CurveRate, elapsed: int, length: float, steps_per_epoch: int) -> float:
    if elapsed >= length:
        return 1.0
    if rate.lr_func == "linear":
        return elapsed / length
    if rate.lr_func == "cosine":
        return _half_cosine(elapsed / length)
    # Each cycle reaches final_lr on its own last step, and so does a shorter one at the end.
    cycle = max(1, round(rate.cycle_epochs * steps_per_epoch))
    position = elapsed % cycle
    return position / max(1, min(cycle, length - (elapsed - position)) - 1)


def _decayed(rate: StepRate | MilestoneRate, times: float) -> float:
    try:
        return rate.init_lr * math.pow(rate.gamma, times)
    except OverflowError:
        rate.refuse(f"a gamma of {rate.gamma:g} makes the rate overflow", "Use one below 1.")


def _half_cosine(progress: float) -> float:
    return (1 - math.cos(math.pi * progress)) / 2


def _between(first: float, last: float, progress: float) -> float:
    return first * (1 - progress) + last * progress
