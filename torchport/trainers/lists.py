"""`ListTrainer`: dictionaries of losses take turns, each with optimizers of its own."""

from collections.abc import Sequence
from typing import Any

from torchport.optim.settings import check_setting
from torchport.trainers.base import BaseTrainer
from torchport.trainers.losses import Objective, check_losses
from torchport_compat.errors import ConfigError


class ListTrainer(BaseTrainer):
    """`make_losses` returns a list of dictionaries, and each step runs entry `step % len(list)`.

    A key that is in several entries gets an optimizer for each, named as in "1/decoder".
    """

    def get_learning_rate_multiplier(self, i: int) -> float:
        """The factor on the rate of the list's entry `i`."""
        return 1.0

    def _read_objectives(self, losses: Any) -> dict[str, Objective]:
        if not isinstance(losses, list | tuple):
            raise ConfigError(
                "A ListTrainer's make_losses must return a list of dictionaries of losses, not "
                f"{type(losses).__name__}."
            )
        self._turns: list[list[str]] = [[] for _ in losses]
        objectives = {}
        for turn, entry in enumerate(losses):
            for key, loss in check_losses(entry, f"Entry {turn} of make_losses").items():
                objectives[f"{turn}/{key}"] = Objective(key, loss, turn)
                self._turns[turn].append(f"{turn}/{key}")
        return objectives

    def _rate_factor(self, objective: Objective) -> float:
        multiplier = self.get_learning_rate_multiplier(objective.turn)
        what = f"get_learning_rate_multiplier({objective.turn})"
        return super()._rate_factor(objective) * check_setting(what, multiplier)

    def _turn_at(self, step: int) -> Sequence[str]:
        return self._turns[step % len(self._turns)]
