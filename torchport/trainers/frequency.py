"""`FrequencyTrainer`: the optimizers take turns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchport.trainers.base import BaseTrainer
from torchport.trainers.losses import check_known
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError

Frequency = Mapping[str, int] | Sequence[str | Sequence[str]]


class FrequencyTrainer(BaseTrainer):
    """Runs turn `step % len(turns)` of `opt_frequency` at each step.

    `{"generator": 1, "critic": 2}` means `["generator", "critic", "critic"]`. Step 0 updates
    nothing, so the critic goes first. The keys of a nested list share a turn, as in
    `[["encoder", "decoder"], "critic"]`. Without the attribute, the config's key counts.
    """

    opt_frequency: Frequency

    def _plan_turns(self) -> None:
        self._turns = expand_turns(self._option("opt_frequency"))
        for turn in self._turns:
            check_known(turn, self._rate_factors, "opt_frequency")

    def _turn_at(self, step: int) -> Sequence[str]:
        return self._turns[step % len(self._turns)]


def expand_turns(frequency: Any) -> list[list[str]]:
    """The keys of each turn."""
    turns: list[list[str]] = []
    if isinstance(frequency, Mapping):
        for key, times in frequency.items():
            turns += [[key]] * count(f"opt_frequency[{key!r}]", times, least=0)
    elif isinstance(frequency, list | tuple):
        turns = [list(turn) if isinstance(turn, list | tuple) else [turn] for turn in frequency]
    if not any(turns):
        raise ConfigError(
            "A FrequencyTrainer needs an opt_frequency that gives some loss a turn, such as "
            f'{{"generator": 1, "critic": 2}} or ["generator", "critic"]. It is {frequency!r}.'
        )
    return turns
