"""Loading a model directory that TensorFlow's AdaNet wrote."""

import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchport.adanet.architecture import architecture_path, read_architecture
from torchport.adanet.building import rebuild_winner
from torchport.adanet.ensemble import Ensemble, Member
from torchport.adanet.ensemble.mean import MeanMixture
from torchport.adanet.ensemble.weighted import WeightedMixture
from torchport.adanet.history import IterationResult, SearchHistory
from torchport.adanet.scoring import scope_of
from torchport.adanet.search import Search
from torchport.adanet.tf_reports import read_tf_reports
from torchport.migrate import load_tf_checkpoint
from torchport.optim import TFOptimizer
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.roles import Kind, classify
from torchport_compat.errors import CheckpointError, TorchportWarning

_REMEDY = "Use the generator, ensemblers and strategies that the search was run with."


class TFSearch:
    """A TensorFlow checkpoint of a search. Its variables go by the scopes that AdaNet gave them.

    Attributes:
        step: The global step.
        number: The iteration that the search was in.
    """

    def __init__(self, checkpoint: Checkpoint, features: Any) -> None:
        if "current_iteration" not in checkpoint or checkpoint.step is None:
            raise CheckpointError(
                f"{checkpoint.path} is not from an AdaNet search. Check model_dir."
            )
        self.checkpoint, self._features = checkpoint, features
        self.step, self.number = checkpoint.step, int(checkpoint["current_iteration"])
        self._slots: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for name, role in classify(checkpoint).items():
            if role.kind == Kind.SLOT and role.owner and role.slot:
                self._slots[role.owner][role.slot] = name

    def replay(self, search: Search, seed: int, report_dir: Path | None = None) -> SearchHistory:
        """Rebuild and load the winner of each finished iteration."""
        folder = self.checkpoint.path.parent
        needs_reports = self.number > 0 and search.report_materializer is not None
        reports = read_tf_reports(report_dir or folder / "report") if needs_reports else {}
        history = SearchHistory(seed, self._features)
        for finished in range(self.number):
            architecture = read_architecture(architecture_path(folder, finished))
            winner = rebuild_winner(search, history, architecture)
            if winner is not history.previous:
                self.load_mixture(winner)
                for member in winner.subnetworks:
                    if member.iteration_number == finished:
                        self.load_member(member)
            result = IterationResult(architecture, reports.get(finished, ()))
            history = history.after(result, winner)
        return history

    def moving_averages(self, candidates: Sequence[Ensemble]) -> dict[str, float]:
        """The average `adanet_loss` of each candidate, in their order."""
        pattern = re.compile(rf"adanet/iteration_{self.number}/candidate_([^/]+)/adanet_loss")
        stored = {m[1]: m[0] for m in map(pattern.fullmatch, self.checkpoint) if m}
        names = list(map(_tf_name, candidates))
        if stored.keys() != set(names):
            raise CheckpointError(
                f"Iteration {self.number} of {self.checkpoint.path} has the candidates "
                f"{sorted(stored)}, but this search has {sorted(names)}. {_REMEDY}"
            )
        return {name: float(self.checkpoint[stored[name]]) for name in names}

    def load_iteration(
        self,
        members: Sequence[Member],
        ensembles: Sequence[Ensemble],
        optimizers: Mapping[str, Optimizer],
        steps: int,
    ) -> None:
        """Load what is new in the present iteration, which has taken `steps` steps."""
        for member in members:
            self.load_member(member, optimizers.get(scope_of(member)), steps)
            member.probe(self._features)
        for ensemble in ensembles:
            self.load_mixture(ensemble, optimizers.get(scope_of(ensemble)), steps)
        for optimizer in optimizers.values():
            if hasattr(optimizer, "set_global_step"):
                optimizer.set_global_step(steps)  # schedules count from the iteration's start

    def load_member(
        self, member: Member, optimizer: Optimizer | None = None, steps: int = 0
    ) -> None:
        number = member.iteration_number
        scope = f"adanet/iteration_{number}/subnetwork_t{number}_{member.name}"
        inputs = [self._features, [each.example for each in member.reads]]
        load_tf_checkpoint(
            member.module,
            self.checkpoint.path,
            scope=scope,
            example_inputs=tuple(inputs[: 1 + member.takes_previous]),
            optimizer=optimizer,
            updates=steps,
        )

    def load_mixture(
        self, ensemble: Ensemble, optimizer: Optimizer | None = None, steps: int = 0
    ) -> None:
        mixture, count = ensemble.mixture, len(ensemble.subnetworks)
        if not isinstance(mixture, WeightedMixture):
            _check_weightless(ensemble)
            return
        scope = f"adanet/iteration_{ensemble.iteration_number}/ensemble_{_tf_name(ensemble)}"
        for index, part in enumerate(mixture.parts):
            suffix = f"_{index}" if index else ""
            weights = [
                f"{scope}/weighted_subnetwork_{member}/logits{suffix}/mixture_weight"
                for member in range(count)
            ]
            biases = [f"{scope}/bias{suffix}"]
            for name, target in zip(
                weights + biases, [*part.member_weights(), part.bias], strict=True
            ):
                target.detach().copy_(self._read(name, target.shape))
            if optimizer is not None:
                self._load_slots(optimizer, part.weight, weights, steps)
                self._load_slots(optimizer, part.bias, biases, steps)

    def _read(self, name: str, shape: torch.Size) -> Tensor:
        found = list(self.checkpoint.info(name).shape) if name in self.checkpoint else "missing"
        if found != list(shape):
            raise CheckpointError(
                f"{name} should have the shape {list(shape)}, and is {found} in "
                f"{self.checkpoint.path}. Check mixture_weight_type and the head. {_REMEDY}"
            )
        return torch.as_tensor(self.checkpoint[name])

    def _load_slots(
        self, optimizer: Optimizer, target: Tensor, rows: list[str], steps: int
    ) -> None:
        """Join the slots of the variables that are the rows of `target`."""
        stored = [self._slots[name] for name in rows]
        if not target.requires_grad:
            return
        if isinstance(optimizer, TFOptimizer) and set(optimizer.slot_names) == stored[0].keys():
            slots = {
                slot: torch.cat(
                    [torch.as_tensor(self.checkpoint[s[slot]]).flatten() for s in stored]
                )
                for slot in optimizer.slot_names
            }
            optimizer.load_slots(target, {k: v.view_as(target) for k, v in slots.items()}, steps)
        elif stored[0] or isinstance(optimizer, TFOptimizer):
            _warn(
                f"{rows[0]} has the slots {sorted(stored[0])}, which {type(optimizer).__name__} "
                "cannot take, so it starts from its initial state. Use the run's own optimizer, "
                "from torchport.optim, to continue exactly."
            )


def _check_weightless(ensemble: Ensemble) -> None:
    if ensemble.mixture.state_dict():
        raise CheckpointError(
            f"The weights of the ensembler {ensemble.ensembler_name!r} cannot be imported. Only "
            "those of ComplexityRegularizedEnsembler can."
        )
    is_grown = ensemble.subnetworks[0].iteration_number < ensemble.iteration_number
    if isinstance(ensemble.mixture, MeanMixture) and is_grown:
        _warn(
            f"{ensemble.name} now averages all its members. TensorFlow's AdaNet left out those "
            "of earlier iterations, so its outputs differ."
        )


def _tf_name(ensemble: Ensemble) -> str:
    return f"t{ensemble.iteration_number}_{ensemble.candidate_name}_{ensemble.ensembler_name}"


def _warn(message: str) -> None:
    warnings.warn(message, TorchportWarning, stacklevel=3)
