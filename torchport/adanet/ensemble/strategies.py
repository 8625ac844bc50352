"""Strategies say which sets of subnetworks compete."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torchport.adanet.modules.member import Member
from torchport.adanet.subnetwork import Builder


class Candidate(NamedTuple):
    """An ensemble to try in this iteration.

    Attributes:
        name: Unique within the iteration.
        subnetwork_builders: The builders of its new subnetworks. There must be at least one.
        previous_subnetworks: The members of the previous ensemble that it keeps.

    Example:
        >>> from torchport.adanet.simple_dnn import Generator
        >>> generator = Generator(optimizer=torch.optim.Adam)
        >>> builders = generator.generate_candidates(None, 0, [], [])
        >>> len(Candidate("both", builders).subnetwork_builders)
        2
    """

    name: str
    subnetwork_builders: Sequence[Builder]
    previous_subnetworks: Sequence[Member] = ()


class Strategy(ABC):
    """Groups an iteration's subnetworks into candidate ensembles.

    Example:
        >>> class FirstOnly(Strategy):
        ...     def generate_ensemble_candidates(self, subnetwork_builders, previous_subnetworks):
        ...         return [Candidate("first", subnetwork_builders[:1], previous_subnetworks)]
    """

    @abstractmethod
    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        """Return the candidates, given the new builders and the previous ensemble's members."""


class GrowStrategy(Strategy):
    """One candidate for each new subnetwork: the previous ensemble plus that subnetwork.

    Example:
        >>> from torchport.adanet.simple_dnn import Generator
        >>> generator = Generator(optimizer=torch.optim.Adam)
        >>> builders = generator.generate_candidates(None, 0, [], [])
        >>> [each.name for each in GrowStrategy().generate_ensemble_candidates(builders, [])]
        ['linear_grow', '1_layer_dnn_grow']
    """

    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        return [
            Candidate(f"{builder.name}_grow", [builder], previous_subnetworks)
            for builder in subnetwork_builders
        ]


class SoloStrategy(Strategy):
    """One candidate for each new subnetwork: that subnetwork alone.

    Example:
        >>> from torchport.adanet.simple_dnn import Generator
        >>> generator = Generator(optimizer=torch.optim.Adam)
        >>> builders = generator.generate_candidates(None, 0, [], [])
        >>> [each.name for each in SoloStrategy().generate_ensemble_candidates(builders, [])]
        ['linear_solo', '1_layer_dnn_solo']
    """

    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        return [Candidate(f"{builder.name}_solo", [builder]) for builder in subnetwork_builders]


class AllStrategy(Strategy):
    """A single candidate: the previous ensemble plus all new subnetworks.

    Example:
        >>> from torchport.adanet.simple_dnn import Generator
        >>> generator = Generator(optimizer=torch.optim.Adam)
        >>> builders = generator.generate_candidates(None, 0, [], [])
        >>> [each.name for each in AllStrategy().generate_ensemble_candidates(builders, [])]
        ['all']
    """

    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        return [Candidate("all", subnetwork_builders, previous_subnetworks)]
