"""Ensembles: which subnetworks make up a candidate, and how their outputs are mixed."""

from torchport.adanet.ensemble.ensembler import Ensembler, Mixture
from torchport.adanet.ensemble.mean import MeanEnsembler
from torchport.adanet.ensemble.member import Member
from torchport.adanet.ensemble.network import Ensemble
from torchport.adanet.ensemble.strategies import (
    AllStrategy,
    Candidate,
    GrowStrategy,
    SoloStrategy,
    Strategy,
)
from torchport.adanet.ensemble.weighted import ComplexityRegularizedEnsembler, MixtureWeightType

__all__ = [
    "AllStrategy",
    "Candidate",
    "ComplexityRegularizedEnsembler",
    "Ensemble",
    "Ensembler",
    "GrowStrategy",
    "MeanEnsembler",
    "Member",
    "Mixture",
    "MixtureWeightType",
    "SoloStrategy",
    "Strategy",
]
