"""Strategies say which sets of subnetworks compete."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torchport.adanet.modules.member import Member
from torchport.adanet.subnetwork import Builder


class Candidate(NamedTuple):
    """An ensemble to try: at least one new subnetwork, and the earlier members to keep."""

    name: str
    subnetwork_builders: Sequence[Builder]
    previous_subnetworks: Sequence[Member] = ()


class Strategy(ABC):
    """Groups an iteration's subnetworks into candidate ensembles."""

    @abstractmethod
    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        """Return the candidates, given the new builders and the previous ensemble's members."""


class GrowStrategy(Strategy):
    """The previous ensemble plus one new subnetwork, for each of them."""

    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        return [
            Candidate(f"{builder.name}_grow", [builder], previous_subnetworks)
            for builder in subnetwork_builders
        ]


class SoloStrategy(Strategy):
    """Each new subnetwork alone."""

    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        return [Candidate(f"{builder.name}_solo", [builder]) for builder in subnetwork_builders]


class AllStrategy(Strategy):
    """The previous ensemble plus all new subnetworks."""

    def generate_ensemble_candidates(
        self, subnetwork_builders: Sequence[Builder], previous_subnetworks: Sequence[Member]
    ) -> Sequence[Candidate]:
        return [Candidate("all", subnetwork_builders, previous_subnetworks)]
