"""Second-order pruning: remove the weights that cost least, and move the others to compensate."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchport.recipes import run_warnings
from torchport.recipes.magnitude import MagnitudeRanker
from torchport.recipes.sampling import GradientSampler
from torchport.sparsity.fisher import BlockInverse, InverseFisher, LowRankInverse, removal_costs
from torchport.sparsity.masks import Masks
from torchport.sparsity.memory import memory_of
from torchport_compat.printing import byte_size
from torchport_compat.recipes.modifiers import MfacPruning, ObsPruning, SecondOrderPruning

# Rounding errors of the inverse decide between weights of similar cost, so small ones are doubles.
_MAX_DOUBLE_BYTES = 2**30


class Target(NamedTuple):
    """One pruner's part in an update."""

    ranker: MagnitudeRanker
    before: float
    sparsity: float


class Surgeon:
    """Makes the updates of the pruners that share one schedule and one set of gradients.

    Args:
        pruner: Any of them. They differ only in their parameters and their sparsity.
        parameters: Those of all, in order.
        kept_gradients: M-FAC's latest training gradients, which checkpoints hold.
        share: Gives every rank a tensor of rank 0's.

    Raises:
        ConfigError: The update would not fit in memory, or its gradients cannot be had.
    """

    def __init__(
        self,
        pruner: SecondOrderPruning,
        parameters: Mapping[str, nn.Parameter],
        masks: Masks,
        sampler: GradientSampler,
        kept_gradients: list[Tensor],
        share: Callable[[Tensor], Tensor],
    ) -> None:
        self._pruner, self._parameters, self._masks = pruner, parameters, masks
        self._sampler, self._kept, self._share = sampler, kept_gradients, share
        device = next(iter(parameters.values())).device
        self._device = device if device.type == "cuda" else torch.device("cpu")
        self._size = sum(parameter.numel() for parameter in parameters.values())
        reuses = pruner.reuses_gradients if isinstance(pruner, MfacPruning) else False
        self._reuses = not sampler.has_own_data if reuses is None else reuses
        self._width = pruner.group.inputs if isinstance(pruner, ObsPruning) else 1
        self._check_sizes()
        if not self._reuses:
            sampler.check(pruner)

    @property
    def needed_bytes(self) -> int:
        """The memory of an update, apart from a few copies of the weights."""
        if isinstance(self._pruner, ObsPruning):
            return 4 * sum(
                -(-p.numel() // (block := self._block(p.numel()))) * block**2
                for p in self._parameters.values()
            )
        return self._pruner.bytes_per_weight() * self._size

    def check_memory(self, processes: int) -> None:
        """Raise if `processes` on this machine could not each make an update."""
        where = self._device if isinstance(self._pruner, ObsPruning) else torch.device("cpu")
        total = memory_of(where)
        if total and self.needed_bytes > (
            available := total // (processes if where.type == "cpu" else 1)
        ):
            key = "fisher_block_size" if isinstance(self._pruner, ObsPruning) else "num_grads"
            self._pruner.refuse(
                f"this pruner needs {byte_size(self.needed_bytes)} for its {self._size:,} weights, "
                f"and the {where.type} has {byte_size(available)} for each process",
                f"Lower {key}, or prune fewer parameters at once.",
            )

    def note_gradient(self, steps_left: int) -> None:
        """Keep the step's gradient, if it is among the last before an update."""
        if not self._reuses or steps_left >= self._pruner.most_grads:
            return
        gradients = [p.grad for p in self._parameters.values() if p.grad is not None]
        if len(gradients) == len(self._parameters):
            row = self._unpruned(gradient.to_dense() for gradient in gradients)
            if row.isfinite().all():  # a gradient scaler skips the others
                self._kept[:] = [*self._kept, row][-self._count() :]

    def prune(self, targets: Sequence[Target], step: int) -> bool:
        """Make one update, and return whether that took gradients of its own."""
        if isinstance(self._pruner, MfacPruning):
            return self._prune_together(targets, step)
        assert isinstance(self._pruner, ObsPruning)
        rounds = self._pruner.num_recomputations
        for left in reversed(range(rounds)):
            sparsities = [t.sparsity - (t.sparsity - t.before) * left / rounds for t in targets]
            self._prune_apart(
                [t._replace(sparsity=s) for t, s in zip(targets, sparsities, strict=True)], step
            )
        return True

    def _prune_apart(self, targets: Sequence[Target], step: int) -> None:
        """OBS: each parameter has blocks of its own, over all of its weights."""
        count, like = self._count(), self._like(self.needed_bytes)
        inverses = {
            name: BlockInverse(p.numel(), self._block(p.numel()), self._pruner.damp, count, like)
            for name, p in self._parameters.items()
        }
        for gradients in self._sample(count, step):
            for (name, inverse), gradient in zip(inverses.items(), gradients, strict=True):
                inverse.add((gradient * (1 - self._masks.pruned[name])).flatten())
        costs, parts = {}, {}
        for name, inverse in inverses.items():
            weights = self._parameters[name].detach().flatten()
            costs[name], parts[name] = removal_costs(inverse, weights, int(self._width))
        for name, pruned in self._choose(targets, costs).items():
            is_new = (pruned & (self._masks.pruned[name] == 0).to(pruned.device)).flatten()
            self._apply(name, pruned, inverses[name].times(parts[name] * is_new))

    def _prune_together(self, targets: Sequence[Target], step: int) -> bool:
        """M-FAC: blocks run on from one parameter to the next, over the unpruned weights."""
        count = self._count()
        weights = self._unpruned(self._parameters.values())
        rows = [row for row in self._kept if len(row) == len(weights)][-count:]
        self._kept.clear()
        if not len(weights):
            return False
        if is_sampled := len(rows) < count:
            rows.clear()
            rows += map(self._unpruned, self._sample(count, step))
        block, damp = self._block(len(weights)), self._pruner.damp
        inverse: InverseFisher = LowRankInverse(rows, block, damp, count, self._device)
        if block < count:
            like = self._like(4 * block * len(weights)).cpu()
            inverse = blocks = BlockInverse(len(weights), block, damp, count, like)
            for row in rows:
                blocks.add(row)
        costs, parts = removal_costs(inverse, weights)
        chosen = self._choose(targets, self._spread(costs))
        moves = self._spread(
            inverse.times(
                parts * self._unpruned(map(chosen.__getitem__, self._parameters)).to(parts)
            )
        )
        for name, pruned in chosen.items():
            self._apply(name, pruned, moves[name])
        return is_sampled

    def _sample(self, count: int, step: int) -> Iterable[list[Tensor]]:
        self._sampler.check(self._pruner)
        parameters, taken = list(self._parameters.values()), 0
        for gradients in self._sampler.gradients(self._pruner, parameters, count, step):
            taken += 1
            yield gradients
        if not taken:
            self._pruner.refuse("there are no batches to take gradients on", "Check gradient_data.")
        if taken < count:
            run_warnings.warn_of_few_gradients(self._pruner, taken, count)

    def _choose(self, targets: Sequence[Target], costs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        def scores(name: str) -> Tensor:
            own = costs[name].reshape(self._parameters[name].shape)
            if not own.isfinite().all():
                self._pruner.refuse(
                    f"the costs of pruning {name!r} are not finite",
                    "Check the loss, or raise damp.",
                )
            is_pruned = self._masks.pruned[name].to(own.device) != 0
            return own.clamp(min=torch.finfo(own.dtype).tiny).masked_fill(is_pruned, 0)

        return {
            name: pruned
            for ranker, _, sparsity in targets
            for pool in ranker.pools
            for name, pruned in ranker.choose(pool, scores, sparsity)
        }

    @torch.no_grad()
    def _apply(self, name: str, pruned: Tensor, move: Tensor) -> None:
        parameter = self._parameters[name]
        parameter.sub_(self._share(move.reshape(parameter.shape).to(parameter)))
        self._masks.replace(name, self._share(pruned.to(parameter)).bool())

    def _unpruned(self, tensors: Iterable[Tensor]) -> Tensor:
        """A value for each unpruned weight, flat and on the host."""
        pairs = zip(self._parameters, tensors, strict=True)
        return torch.cat(
            [x.detach().cpu()[self._masks.pruned[n].cpu() == 0].float() for n, x in pairs]
        )

    def _spread(self, values: Tensor) -> dict[str, Tensor]:
        """The inverse of `_unpruned`, with zeros for the pruned weights."""
        kept = {name: self._masks.pruned[name].to(values.device) == 0 for name in self._parameters}
        parts = values.split([int(mask.sum()) for mask in kept.values()])
        return {
            name: values.new_zeros(mask.shape).masked_scatter(mask, part)
            for (name, mask), part in zip(kept.items(), parts, strict=True)
        }

    def _count(self) -> int:
        pruned = sum(int(self._masks.pruned[name].count_nonzero()) for name in self._parameters)
        return self._pruner.grads_at(pruned / self._size)

    def _block(self, size: int) -> int:
        block = self._pruner.fisher_block_size
        return size if block == "all" else min(block, size)

    def _like(self, single_bytes: int) -> Tensor:
        dtype = torch.float64 if 2 * single_bytes <= _MAX_DOUBLE_BYTES else torch.float32
        return torch.empty(0, dtype=dtype, device=self._device)

    def _check_sizes(self) -> None:
        for name, parameter in self._parameters.items():
            if parameter.numel() % int(self._width):
                self._pruner.refuse(
                    f"blocks of {self._width} do not divide the weights of {name!r}",
                    "Choose another mask_type, or leave that parameter out.",
                )
