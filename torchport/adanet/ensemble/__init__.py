"""Ensembles: which subnetworks make up a candidate, and how their outputs are mixed."""

from torchport.adanet.ensemble.ensembler import Ensembler
from torchport.adanet.ensemble.mean import MeanEnsembler
from torchport.adanet.ensemble.strategies import (
    AllStrategy,
    Candidate,
    GrowStrategy,
    SoloStrategy,
    Strategy,
)
from torchport.adanet.ensemble.weighted import ComplexityRegularizedEnsembler, MixtureWeightType
from torchport.adanet.modules.ensemble import Ensemble, Mixture
from torchport.adanet.modules.member import Member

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
