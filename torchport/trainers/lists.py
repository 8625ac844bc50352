"""`ListTrainer`: dictionaries of losses take turns, each with optimizers of its own."""

from collections.abc import Sequence
from typing import Any

from torchport.optim.settings import check_setting
from torchport.trainers.base import BaseTrainer
from torchport.trainers.losses import KeyedLoss, check_losses
from torchport_compat.errors import ConfigError


class ListTrainer(BaseTrainer):
    """A trainer that cycles through sets of losses. It takes the arguments of `BaseTrainer`.

    `make_losses` returns a list of dictionaries, and step `s` runs entry `s % len(list)`. A key
    that is in several entries gets an optimizer for each, with a name such as "1/decoder".

    Example:
        >>> class Alternating(ListTrainer):
        ...     def make_losses(self, batch):
        ...         error = self.model(batch) - batch
        ...         return [{"model": error.square().mean()}, {"model": error.abs().mean()}]
        >>> trainer = Alternating({"lr": 1e-3, "num_steps": 4}, nn.Linear(2, 2))
    """

    def get_learning_rate_multiplier(self, i: int) -> float:
        """The factor on the rate of the list's entry `i`."""
        return 1.0

    def _read_losses(self, losses: Any) -> dict[str, KeyedLoss]:
        if not isinstance(losses, list | tuple):
            raise ConfigError(
                "A ListTrainer's make_losses must return a list of dictionaries of losses, not "
                f"{type(losses).__name__}."
            )
        self._turns: list[list[str]] = [[] for _ in losses]
        keyed = {}
        for turn, entry in enumerate(losses):
            for key, loss in check_losses(entry, f"Entry {turn} of make_losses").items():
                keyed[f"{turn}/{key}"] = KeyedLoss(key, loss, turn)
                self._turns[turn].append(f"{turn}/{key}")
        return keyed

    def _rate_factor(self, entry: KeyedLoss) -> float:
        multiplier = self.get_learning_rate_multiplier(entry.turn)
        what = f"get_learning_rate_multiplier({entry.turn})"
        return super()._rate_factor(entry) * check_setting(what, multiplier)

    def _turn_at(self, step: int) -> Sequence[str]:
        return self._turns[step % len(self._turns)]
