"""Running a recipe's quantization: when layers start to round, to observe and to freeze."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from torchport.quantization.layers import LayerQuantizer, quantizer_of
from torchport.quantization.planning import Block, Plan, make_plan
from torchport.quantization.rounding import Quantizer
from torchport.recipes.schedule import Schedule
from torchport_compat.recipes import Recipe
from torchport_compat.recipes.quantization import Quantization, Scheme
from torchport_compat.torch_utils.state import device_of
from torchport_compat.torch_utils.torch_internals import BatchNormBase


def make_plans(
    recipe: Recipe, network: nn.Module, outer: nn.Module
) -> list[tuple[Quantization, Plan]]:
    """Each quantization modifier with its plan. Raises if two would share a layer."""
    plans = [(m, make_plan(m, network, outer)) for m in recipe.of_type(Quantization)]
    claims = [(block, modifier, plan) for modifier, plan in plans for block in plan.blocks]
    owners: dict[nn.Module, Quantization] = {}
    # Every legacy modifier claims the table of every embedding, so the fuller claims go first.
    for block, modifier, plan in sorted(claims, key=lambda claim: claim[0].scheme.output is None):
        owner = owners.setdefault(block.layer, modifier)
        if owner is not modifier and isinstance(block.layer, nn.Embedding):
            plan.blocks.remove(block)
        elif owner is not modifier:
            modifier.refuse(
                f"the modifier at {owner.where} quantizes {block.name!r} too",
                "Give each its own layers.",
            )
    return plans


class Quantizers:
    """Quantizes a network as the schedule says. What it changes stays once training has ended."""

    def __init__(self, schedule: Schedule, network: nn.Module, outer: nn.Module) -> None:
        self.plans = make_plans(schedule.recipe, network, outer)
        self._schedule, self._network = schedule, network
        self._norms = [x for x in network.modules() if isinstance(x, BatchNormBase)]
        self._observing: list[Quantizer] = []
        self._active: list[Quantizer] = []

    def start_batch(self, step: int) -> None:
        """Prepare the layers for a training batch that follows `step` complete steps."""
        self.stop_observing()
        self._active = []
        for modifier, plan in self.plans:
            start, ranges_end, norms_end = self._schedule.quantization_steps(modifier)
            if step < start:
                continue
            own = [each for block in plan.blocks for each in self._attach(block).quantizers()]
            self._active += own
            self._observing += [each for each in own if step < ranges_end or not each.has_range]
            for norm in plan.norms:
                if (present := quantizer_of(norm)) or step >= norms_end:
                    (present or LayerQuantizer(norm, Scheme())).is_frozen = step >= norms_end
        for quantizer in self._observing:
            quantizer.is_observing = True

    def stop_observing(self) -> None:
        """Keep the ranges as they are, so that an evaluation leaves no trace in the run."""
        for quantizer in self._observing:
            quantizer.is_observing = False
        self._observing = []

    def idle_weights(self, plan: Plan) -> list[str]:
        """The weights that are still float, because their quantized layers have not been called."""
        layers = {block.name: quantizer_of(block.layer) for block in plan.blocks}
        return [
            f"{name}.weight".lstrip(".")
            for name, layer in layers.items()
            if layer and layer.weights and not layer.weights.has_range
        ]

    @torch.no_grad()
    def join_ranks(self, rank: int, world: int, all_sum: Callable[[Tensor], Tensor]) -> None:
        """Give every rank the widest of their ranges, in one exchange.

        That is the range of the joined batch. Rank 0's moving statistics go along, since they
        scale the weights that are rounded.
        """
        if not self._active or world == 1:
            return
        lows, highs = [q.low for q in self._active], [q.high for q in self._active]
        moving = [x for n in self._norms for x in (n.running_mean, n.running_var) if x is not None]
        own = torch.cat([-_flat(lows), _flat(highs)])
        table = own.new_zeros(world, len(own))
        table[rank] = own
        parts = [table, *(x if rank == 0 else torch.zeros_like(x) for x in moving)]
        joined = all_sum(_flat(parts))
        low, high = joined[: table.numel()].view_as(table).amax(0).chunk(2)
        targets = [*lows, *highs, *moving]
        values = torch.cat([-low, high, joined[table.numel() :]])
        for target, value in zip(targets, values.split([t.numel() for t in targets]), strict=True):
            target.copy_(value.view_as(target))
        for quantizer in self._active:
            if not quantizer.has_range:  # its layer may have run on another rank
                quantizer.note_range()

    def _attach(self, block: Block) -> LayerQuantizer:
        present = quantizer_of(block.layer)
        if present is not None and present.scheme == block.scheme:
            return present
        if present is not None:  # it came with the weights, from another recipe
            present.remove_from(block.layer)
        made = LayerQuantizer(block.layer, block.scheme, block.followers)
        return made.to(device_of(self._network))


def _flat(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten().float() for tensor in tensors])
