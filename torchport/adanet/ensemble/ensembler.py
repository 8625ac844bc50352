"""The interface for ways of mixing subnetworks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from torch import Tensor

from torchport.adanet.modules.ensemble import Ensemble, Mixture
from torchport.adanet.modules.member import Member
from torchport.adanet.subnetwork import OptimizerFn
from torchport.heads import Logits


class Ensembler(ABC):
    """Makes the mixture of each candidate ensemble.

    Attributes:
        name: Unique among a search's ensemblers.
        optimizer: A function from a mixture's parameters to their optimizer. If it is None, the
            builder of the candidate's first new subnetwork is asked for one.

    Example:
        >>> class Sum(Mixture):
        ...     def forward(self, subnetworks):
        ...         return sum(each.logits for each in subnetworks)
        >>> class SumEnsembler(Ensembler):
        ...     name = "sum"
        ...
        ...     def build_mixture(self, members, previous_ensemble):
        ...         return Sum()
    """

    name: str
    optimizer: OptimizerFn | None = None

    @abstractmethod
    def build_mixture(
        self, members: Sequence[Member], previous_ensemble: Ensemble | None
    ) -> Mixture:
        """Return a new mixture of `members`. Those from the previous ensemble come first."""


def for_head(values: Logits, head: str | None) -> Tensor:
    """Pick one head's tensor. A lone tensor serves every head."""
    return values if isinstance(values, Tensor) else values[str(head)]
