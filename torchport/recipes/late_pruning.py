"""Running the pruners that change their masks between a backward pass and its update.

That is where SparseML's PyTorch side makes every change. The step's loss and gradient are those
of the old mask, and its update is masked by the new one.
"""

import logging
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from torchport.data.sharding import InputFn
from torchport.recipes.magnitude import MagnitudeRanker
from torchport.recipes.pruning import make_ranker, parameter_names
from torchport.recipes.sampling import GradientSampler
from torchport.recipes.schedule import Schedule
from torchport.recipes.surgery import Surgeon, Target
from torchport.runtime.distributed.collectives import all_sum
from torchport.sparsity.names import ParameterNames
from torchport.sparsity.state import MaskState
from torchport_compat.printing import byte_size
from torchport_compat.recipes.modifiers import (
    AlternatingPruning,
    RankedPruning,
    SecondOrderPruning,
    is_late,
)

logger = logging.getLogger("torchport")

_OWN_FIELDS = ("params", "final_sparsity", "where")
_MOMENTUM_SLOTS = ("momentum_buffer", "momentum")  # torch's name, and TensorFlow's


@dataclass
class _Team:
    """Pruners that update together, as the rows of one table of sparsities do."""

    members: list[tuple[RankedPruning, MagnitudeRanker]]
    surgeon: Surgeon | None = None
    is_behind: bool = False

    @property
    def leader(self) -> RankedPruning:
        return self.members[0][0]

    @property
    def names(self) -> list[str]:
        return [name for pruner, _ in self.members for name in parameter_names(pruner)]


class LatePruners:
    """Changes masks as the schedule says. The schedule's recipe must hold exact names.

    Args:
        gradient_data: The batches on which second-order pruners take gradients, if not training's.
    """

    def __init__(
        self,
        schedule: Schedule,
        trainer: Trainer,
        module: LightningModule,
        names: ParameterNames,
        state: MaskState,
        gradient_data: InputFn | None,
    ) -> None:
        self._schedule, self._trainer, self._module = schedule, trainer, module
        self._masks = state.masks
        self._done = -1  # the last step whose updates have been made
        self._resets_momentum = False
        teams: dict[object, list[tuple[RankedPruning, MagnitudeRanker]]] = defaultdict(list)
        for pruner in schedule.recipe.pruners:
            if is_late(pruner) and (ranker := make_ranker(pruner, names, state.transforms)):
                is_joint = isinstance(pruner, SecondOrderPruning)
                shared = tuple(x for name, x in vars(pruner).items() if name not in _OWN_FIELDS)
                teams[shared if is_joint else object()].append((pruner, ranker))
        self._teams = [_Team(members) for members in teams.values()]
        sampler, kept = GradientSampler(trainer, module, gradient_data), {}
        for team in self._teams:
            if isinstance(leader := team.leader, SecondOrderPruning):
                key = f"{team.names[0]} from epoch {leader.start:g}"
                kept[key] = state.gradients.get(key, [])
                parameters = {name: names.parameters[name] for name in team.names}
                share = partial(_from_first_rank, trainer)
                team.surgeon = Surgeon(leader, parameters, self._masks, sampler, kept[key], share)
                team.surgeon.check_memory(trainer.num_devices)
                if trainer.is_global_zero:
                    size = byte_size(team.surgeon.needed_bytes)
                    logger.info("%s: this pruner's updates take %s", leader.where, size)
        state.gradients = kept

    def catch_up(self, step: int) -> None:
        """Note which masks are behind the schedule at `step`. The next step brings them up."""
        self._done = step - 1
        for team in self._teams:
            leader = team.leader
            has_ended = step > self._schedule.span(leader)[1]
            own = self._still_own(team, step)
            if has_ended and not leader.leave_enabled:
                self._masks.lift(own)
            elif own == team.names:
                team.is_behind = any(
                    ranker.is_behind(pool, self._masks.pruned, self._schedule.sparsity(p, step - 1))
                    for p, ranker in team.members
                    for pool in ranker.pools
                )

    def update(self, step: int, *, only_last: bool = False) -> None:
        """Make the changes of the step that follows `step` complete ones, unless they are made.

        Args:
            only_last: Make only the updates with which pruners end, for a run that ends there too.
        """
        done, self._done = self._done, max(self._done, step)
        for team in self._teams if step > done else ():
            leader = team.leader
            end = self._schedule.span(leader)[1]
            if team.surgeon and step <= end and not only_last:
                team.surgeon.note_gradient(self._schedule.next_update(leader, step) - step)
            due = self._schedule.last_update(leader, step)
            if due is None or not (due.step > done or team.is_behind) or (only_last and step < end):
                continue
            team.is_behind = False
            with self._masks.paused():
                self._prune(team, done, step)
                if step >= end and not leader.leave_enabled:
                    self._masks.lift(self._still_own(team, step))
            if isinstance(leader, AlternatingPruning) and leader.resets_momentum:
                turns_dense = due.sparsity < self._schedule.sparsity(leader, done)
                self._resets_momentum |= turns_dense

    def finish_step(self) -> None:
        """Zero the momentum after the update in which AC/DC has turned dense."""
        for optimizer in self._trainer.optimizers if self._resets_momentum else ():
            for slots in optimizer.state.values():
                for name in _MOMENTUM_SLOTS:
                    if isinstance(slots.get(name), Tensor):
                        slots[name].zero_()
        self._resets_momentum = False

    def unfinished(self, step: int) -> list[RankedPruning]:
        """The pruners whose last update belongs to the step that follows `step` complete ones."""
        return [
            team.leader
            for team in self._teams
            if self._done < step == self._schedule.span(team.leader)[1]
            and self._schedule.sparsity(team.leader, step - 1) < team.leader.final_sparsity
        ]

    def _prune(self, team: _Team, done: int, step: int) -> None:
        sparsity = self._schedule.sparsity
        targets = [Target(r, sparsity(p, done), sparsity(p, step)) for p, r in team.members]
        if team.surgeon is None:
            for ranker, _, target in targets:
                for pool in ranker.pools:
                    for name, pruned in ranker.choose(pool, self._masks.stored, target):
                        self._masks.replace(name, pruned)
        elif team.surgeon.prune(targets, step):
            # As in SparseML, whose sampling overwrites the step's own gradient.
            self._module.zero_grad(set_to_none=False)

    def _still_own(self, team: _Team, step: int) -> list[str]:
        """Its parameters, but for those that a later pruner has taken over by `step`."""
        taken = {
            name
            for pruner in self._schedule.recipe.pruners
            if pruner.start >= team.leader.end_epoch
            and pruner.start > team.leader.start
            and self._schedule.span(pruner)[0] <= step
            for name in parameter_names(pruner)
        }
        return [name for name in team.names if name not in taken]


def _from_first_rank(trainer: Trainer, tensor: Tensor) -> Tensor:
    """Ranks compute alike, but on processors of two kinds they might not round alike."""
    return all_sum(
        trainer, (tensor if trainer.is_global_zero else torch.zeros_like(tensor)).contiguous()
    )
