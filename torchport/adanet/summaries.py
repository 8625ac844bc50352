"""What an iteration shows in TensorBoard: a run for each candidate."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from torchport.adanet.ensemble import Ensemble
from torchport.adanet.scoring import scope_of

_TAG = "adanet/adanet_weighted_ensemble"  # the original's, so that an imported run's curves go on


def candidate_summaries(
    candidates: Sequence[Ensemble], averages: Mapping[str, float]
) -> dict[Any, Any]:
    """Each candidate's average `adanet_loss` and the norms of its mixture weights."""
    scalars: dict[Any, Any] = {}
    for ensemble in candidates:
        scope = scope_of(ensemble)
        scalars[scope, f"adanet_loss/{_TAG}"] = averages[ensemble.name]
        for index, member in enumerate(ensemble.weighted_subnetworks):
            weights = {"": member.weight} if isinstance(member.weight, Tensor) else member.weight
            for head, weight in (weights or {}).items():
                tag = f"mixture_weight_norms/{_TAG}/subnetwork{head and '_'}{head}_{index}"
                scalars[scope, tag] = weight.cpu().abs().sum()
    return scalars
