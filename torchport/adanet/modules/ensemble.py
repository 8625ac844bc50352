"""An ensemble as a plain module, free of the search that found it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from torchport.adanet.modules.member import (
    Member,
    Subnetwork,
    run_members,
    scoped_name,
    with_dependencies,
)
from torchport.heads import Head, Logits


class Mixture(nn.Module, ABC):
    """Turns the members' outputs into the ensemble's logits. It holds no subnetwork's weights.

    Example:
        >>> class Sum(Mixture):
        ...     def forward(self, subnetworks):
        ...         return sum(each.logits for each in subnetworks)
        >>> Sum()([Subnetwork(torch.ones(1), torch.ones(1))] * 2)
        tensor([2.])
    """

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


class WeightedSubnetwork(NamedTuple):
    name: str
    iteration_number: int
    weight: Logits | None
    subnetwork: Member


class Ensemble(nn.Module):
    """Subnetworks and their mixture, as a plain module. `forward(features)` returns the logits.

    Args:
        candidate_name, ensembler_name: The two parts of `name`.
        head: Turns the logits into predictions.

    Attributes:
        name: For example, `t1_linear_grow_complexity_regularized`.
        subnetworks: The members that are mixed, oldest first.
        mixture: What mixes them.

    Example:
        >>> from torchport import adanet
        >>> pool, data = [nn.Linear(2, 3)], [(torch.eye(2), torch.tensor([0, 1]))]
        >>> search = adanet.AutoEnsembleEstimator(adanet.MultiClassHead(3), pool, 1, verbose=False)
        >>> search.train(data, steps=1).ensemble()(torch.eye(2)).shape
        torch.Size([2, 3])
    """

    def __init__(
        self,
        candidate_name: str,
        ensembler_name: str,
        subnetworks: Sequence[Member],
        mixture: Mixture,
        head: Head,
    ) -> None:
        super().__init__()
        self.candidate_name, self.ensembler_name = candidate_name, ensembler_name
        self.iteration_number = max(member.iteration_number for member in subnetworks)
        self.name = scoped_name(self.iteration_number, f"{candidate_name}_{ensembler_name}")
        self.subnetworks = tuple(subnetworks)
        self.needed = with_dependencies(subnetworks)
        self.members = nn.ModuleDict(self.needed)
        self.mixture = mixture
        self.head = head

    @property
    def weighted_subnetworks(self) -> list[WeightedSubnetwork]:
        """Each member with its mixture weight."""
        return [
            WeightedSubnetwork(
                each.name, each.iteration_number, self.mixture.member_weight(i), each
            )
            for i, each in enumerate(self.subnetworks)
        ]

    def forward(self, features: Any) -> Logits:
        logits: Logits = self.mixture(self._run(features))
        return logits

    def predict(self, features: Any) -> dict[str, Tensor]:
        """Return the head's predictions."""
        subnetworks = self._run(features)
        predictions = self.head.predictions(self.mixture(subnetworks))
        return predictions | self.mixture.predictions(subnetworks)

    def pick(self, outputs: Mapping[str, Subnetwork]) -> list[Subnetwork]:
        """Return the mixture's input, given the outputs of members by key."""
        return [outputs[member.key] for member in self.subnetworks]

    def _run(self, features: Any) -> list[Subnetwork]:
        return self.pick(run_members(self.needed.values(), model_inputs(self.head, features)))


def model_inputs(head: Head, features: Any) -> Any:
    """Leave out the example weights, which would leak into the model and be needed to predict."""
    if head.weight_columns and isinstance(features, Mapping):
        return {key: value for key, value in features.items() if key not in head.weight_columns}
    return features
