"""The search's own part of a checkpoint, from which its architecture is rebuilt."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from torch import nn

from torchport.adanet.architecture import Architecture
from torchport.adanet.building import rebuild_winner
from torchport.adanet.history import (
    IterationResult,
    SearchHistory,
    loaded_placeholder,
    stored_placeholder,
)
from torchport.adanet.reports import MaterializedReport
from torchport.adanet.search import Search
from torchport.quantization import restore_quantizers
from torchport.runtime.checkpointing.partial import under_prefix
from torchport_compat.errors import CheckpointError

FORMAT_VERSION = 1
KEY = "adanet"


def describe(history: SearchHistory, verdict: IterationResult | None) -> dict[str, Any]:
    """The search as plain data. `verdict` is that of the present iteration, once it has one."""
    return {
        "format_version": FORMAT_VERSION,
        "seed": history.seed,
        "features": stored_placeholder(history.features),
        "verdicts": [_describe(each) for each in history.verdicts],
        "present_verdict": verdict and _describe(verdict),
    }


def replay(search: Search, checkpoint: Mapping[str, Any]) -> SearchHistory:
    """Rebuild and load each finished iteration's winner, so that generators see what they saw."""
    saved, weights = _entry(checkpoint), checkpoint["state_dict"]
    history = SearchHistory(saved["seed"], loaded_placeholder(saved["features"]))
    for verdict in map(_read, saved["verdicts"]):
        winner = rebuild_winner(search, history, verdict.architecture)
        if winner is not history.previous:
            _load(winner.mixture, weights, f"mixtures.{winner.name}.")
            for member in winner.subnetworks:
                if member.iteration_number == history.next_number:
                    _load(member, weights, f"frozen.{member.key}.")
        history = history.after(verdict, winner)
    return history


def has_history(checkpoint: Mapping[str, Any], history: SearchHistory) -> bool:
    saved = _entry(checkpoint)
    return (saved["seed"], *map(_read, saved["verdicts"])) == (history.seed, *history.verdicts)


def present_verdict(checkpoint: Mapping[str, Any]) -> IterationResult | None:
    data = _entry(checkpoint)["present_verdict"]
    return None if data is None else _read(data)


def _entry(checkpoint: Mapping[str, Any]) -> Any:
    if KEY not in checkpoint:
        raise CheckpointError("The checkpoint is not from an AdaNet search. Use another model_dir.")
    if checkpoint[KEY]["format_version"] > FORMAT_VERSION:
        raise CheckpointError("A newer torchport saved this search. Upgrade torchport.")
    return checkpoint[KEY]


def _describe(verdict: IterationResult) -> dict[str, Any]:
    reports = [asdict(report) for report in verdict.reports]
    return {"architecture": verdict.architecture.to_dict(), "reports": reports}


def _read(data: Mapping[str, Any]) -> IterationResult:
    architecture = Architecture.from_dict(data["architecture"], "the checkpoint")
    return IterationResult(
        architecture, tuple(MaterializedReport(**each) for each in data["reports"])
    )


def _load(module: nn.Module, weights: Mapping[str, Any], prefix: str) -> None:
    restore_quantizers(module, weights, prefix)
    try:
        module.load_state_dict(under_prefix(weights, prefix))
    except RuntimeError as error:
        raise CheckpointError(
            f"The saved {prefix[:-1]} does not fit what was built for it. Use the generator and "
            f"the ensemblers that the search was run with. {error}"
        ) from error
