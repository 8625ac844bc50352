"""How an iteration's winner is chosen."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn

from torchport.adanet.checks import check_reusable_input
from torchport_compat.checks import choice, optional_count


@dataclass(frozen=True)
class Evaluator:
    """Chooses each iteration's winner on data of your choice, not by the training loss.

    Attributes:
        input_fn: Returns the batches to compare the candidates on.
        metric_name: "adanet_loss", "loss", or a metric of the head or of `metric_fn`.
        objective: "minimize" or "maximize".
        steps: How many batches to use. By default, all.

    Example:
        >>> held_out = [(torch.eye(2), torch.tensor([0, 1]))]
        >>> evaluator = Evaluator(held_out, metric_name="accuracy", objective="maximize")
    """

    class Objective(StrEnum):
        MINIMIZE = "minimize"
        MAXIMIZE = "maximize"

    input_fn: Callable[..., Any] | Iterable[Any]
    metric_name: str = "adanet_loss"
    objective: str = Objective.MINIMIZE
    steps: int | None = None

    def __post_init__(self) -> None:
        check_reusable_input(self.input_fn)
        choice("objective", self.objective, self.Objective)
        optional_count("steps", self.steps)


class MovingAverages(nn.Module):
    """One zero-debiased average for each candidate.

        biased = decay * biased + (1 - decay) * loss
        average = biased / (1 - decay ** updates)

    An average that has met a NaN or an infinity never becomes finite again.
    """

    biased: Tensor

    def __init__(self, count: int, decay: float) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("biased", torch.zeros(count))

    def update(self, losses: Tensor) -> None:
        self.biased.mul_(self.decay).add_(losses, alpha=1 - self.decay)

    def correction(self, updates: int) -> float:
        return 1 - self.decay**updates if updates else 1.0


def best_of(scores: Mapping[str, float], *, maximize: bool = False) -> str | None:
    """Return the name with the best finite score, the first in a tie, or None if none is finite."""
    finite = [name for name, score in scores.items() if math.isfinite(score)]
    return (max if maximize else min)(finite, key=scores.__getitem__, default=None)
