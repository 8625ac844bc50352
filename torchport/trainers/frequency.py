"""`FrequencyTrainer`: the optimizers take turns."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchport.trainers.base import BaseTrainer
from torchport.trainers.losses import check_known
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError

Frequency = Mapping[str, int] | Sequence[str | Sequence[str]]


class FrequencyTrainer(BaseTrainer):
    """A trainer whose losses take turns. It takes the arguments of `BaseTrainer`.

    Attributes:
        opt_frequency: The order of the turns. Step `s` runs turn `s % len(turns)`.
            `{"generator": 1, "critic": 2}` means `["generator", "critic", "critic"]`, and the
            critic goes first because step 0 updates nothing. The keys in a nested list share a
            turn, as in `[["encoder", "decoder"], "critic"]`. If the class does not set it, it is
            read from the config.

    Example:
        >>> class Gan(FrequencyTrainer):
        ...     opt_frequency = {"generator": 1, "critic": 2}
        ...
        ...     def make_losses(self, batch):
        ...         real = self.model.critic(batch)
        ...         fake = self.model.critic(self.model.generator(torch.randn_like(batch)))
        ...         return {"generator": -fake.mean(), "critic": (fake - real).mean()}
        >>> model = nn.ModuleDict({"generator": nn.Linear(2, 2), "critic": nn.Linear(2, 1)})
        >>> trainer = Gan({"lr": 1e-3, "num_steps": 4}, model)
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
