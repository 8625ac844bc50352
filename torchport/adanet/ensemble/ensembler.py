"""The interface for ways of mixing subnetworks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from torchport.adanet.ensemble.member import Member
from torchport.adanet.subnetwork import OptimizerFn, Subnetwork
from torchport.heads import Logits

if TYPE_CHECKING:
    from torchport.adanet.ensemble.network import Ensemble


class Mixture(nn.Module, ABC):
    """Turns the members' outputs into the ensemble's logits. It holds no subnetwork's weights."""

    @abstractmethod
    def forward(self, subnetworks: Sequence[Subnetwork]) -> Logits: ...

    def penalty(self, subnetworks: Sequence[Subnetwork]) -> Tensor | None:
        """Return what `adanet_loss` adds to the head's loss."""
        return None

    def penalized(self, loss: Tensor, subnetworks: Sequence[Subnetwork]) -> Tensor:
        """Return `adanet_loss`, given the head's loss."""
        penalty = self.penalty(subnetworks)
        return loss if penalty is None else loss + penalty

    def predictions(self, subnetworks: Sequence[Subnetwork]) -> dict[str, Tensor]:
        """Return predictions to give besides the head's."""
        return {}

    def member_weight(self, index: int) -> Logits | None:
        """Return the weight of one member, if members have weights."""
        return None


class Ensembler(ABC):
    """Makes the mixture of each candidate ensemble.

    Attributes:
        name: Unique among a search's ensemblers.
        optimizer: A function from a mixture's parameters to their optimizer. If it is None, the
            builder of the candidate's first new subnetwork is asked for one.
    """

    name: str
    optimizer: OptimizerFn | None = None

    @abstractmethod
    def build_mixture(
        self, members: Sequence[Member], previous_ensemble: "Ensemble | None"
    ) -> Mixture:
        """Return a new mixture of `members`. Those from the previous ensemble come first."""


def for_head(values: Logits, head: str | None) -> Tensor:
    """Pick one head's tensor. A lone tensor serves every head."""
    return values if isinstance(values, Tensor) else values[str(head)]
