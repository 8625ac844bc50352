"""What an iteration shows: a TensorBoard run for each candidate, and a table at its end."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor

from torchport.adanet.ensemble import Ensemble
from torchport.adanet.scoring import scope_of
from torchport.runtime.callbacks.base import Scalars
from torchport_compat.errors import printable

if TYPE_CHECKING:
    from torchport.adanet.iteration import Iteration

_TAG = "adanet/adanet_weighted_ensemble"  # the original's, so that an imported run's curves go on


def iteration_summaries(iteration: "Iteration") -> Scalars:
    candidates, averages = iteration.candidates, iteration.moving_averages()
    scalars: dict[Any, Any] = {"iteration/adanet/iteration": iteration.number}
    for ensemble in candidates:
        scope = scope_of(ensemble)
        scalars[scope, f"adanet_loss/{_TAG}"] = averages[ensemble.name]
        for index, member in enumerate(ensemble.weighted_subnetworks):
            weights = {"": member.weight} if isinstance(member.weight, Tensor) else member.weight
            for head, weight in (weights or {}).items():
                tag = f"mixture_weight_norms/{_TAG}/subnetwork{head and '_'}{head}_{index}"
                scalars[scope, tag] = weight.cpu().abs().sum()
    if iteration.tracked is not None:
        parts = [*candidates, *(each.member for each in iteration.learners)]
        losses = iteration.tracked.tolist()[len(candidates) :]
        scalars |= {(scope_of(p), "loss"): loss for p, loss in zip(parts, losses, strict=True)}  # type: ignore[arg-type]
        scalars["loss"] = scalars[scope_of(iteration.choose(averages)), "loss"]
    return scalars


def ranking_table(
    iteration: "Iteration", metric_name: str, scores: Mapping[str, float], winner: Ensemble
) -> str:
    width = max(map(len, scores))
    lines = [f"Iteration {iteration.number} ended at step {iteration.global_step}. {metric_name}:"]
    for ensemble in iteration.candidates:
        score = scores[ensemble.name]
        notes = {
            "previous": ensemble is iteration.history.previous,
            "dropped": not math.isfinite(score),
            "winner": ensemble is winner,
        }
        note = ", ".join(word for word, applies in notes.items() if applies)
        lines.append(f"  {ensemble.name:<{width}}  {score:10.6f}  {note}".rstrip())
    lines.append("  Ensemble: " + " + ".join(member.name for member in winner.subnetworks))
    return "\n".join(map(printable, lines))
