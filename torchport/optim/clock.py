"""The global step of an optimizer, and the rates that follow it."""

from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from torchport.optim.settings import check_setting

Schedule = Callable[[int], float]
LearningRate = float | Schedule


class Clock:
    """Keeps `group["lr"]` at the rate of the step that comes next.

    The step lives in the parameter groups, so that it is saved with them. The schedules stay
    here, so that a state dictionary holds no code.
    """

    def __init__(self) -> None:
        self.schedules: dict[int, Schedule] = {}

    def set(self, optimizer: Optimizer, step: int) -> None:
        groups = optimizer.param_groups
        for index, schedule in self.schedules.items():
            groups[index]["lr"] = rate_at(schedule, step)
        for group in groups:
            group["global_step"] = step

    def advance(self, optimizer: Optimizer, *_hook_arguments: Any) -> None:
        self.set(optimizer, optimizer.param_groups[0]["global_step"] + 1)


def rate_at(learning_rate: LearningRate, step: int) -> float:
    """The value of a constant or scheduled rate at `step`."""
    if not callable(learning_rate):
        return float(check_setting("learning_rate", learning_rate))
    # Not checked for its sign: `noisy_linear_cosine_decay` goes below zero by design.
    return float(learning_rate(step))
