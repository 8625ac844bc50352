"""One magnitude pruner's view of its parameters: from weights to new masks."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from torchport.recipes.schedule import count_zeros
from torchport.sparsity.layouts import Layout, three_axes
from torchport.sparsity.ranking import group_scores, lowest, spread
from torchport_compat.recipes.modifiers import Group, RankedPruning


class MagnitudeRanker:
    """Ranks the parameters in `layouts` by a pruner's rules.

    Args:
        variables: Sets of parameters that were cut from one TensorFlow variable, such as the two
            kernels of an LSTM. Each set is ranked as one.

    Attributes:
        pools: The sets of parameters whose weights compete with each other.

    Raises:
        ConfigError: The pruner's groups do not fit one of the parameters.
    """

    def __init__(
        self,
        pruner: RankedPruning,
        layouts: Mapping[str, Layout],
        variables: Iterable[list[str]] = (),
    ) -> None:
        self._pruner = pruner
        self._layouts = layouts
        self._shapes = {name: layout.kernel_shape for name, layout in layouts.items()}
        for name, shape in self._shapes.items():
            self._check_group(name, shape)
        leaders = {name: parts[0] for parts in variables for name in parts}
        pools: dict[str, list[str]] = {}
        for name in sorted(layouts, key=lambda name: layouts[name].offset):
            key = (
                "" if pruner.global_sparsity and not pruner.group.keep else leaders.get(name, name)
            )
            pools.setdefault(key, []).append(name)
        self.pools = list(pools.values())

    def choose(
        self, pool: list[str], weights: Callable[[str], Tensor], sparsity: float
    ) -> Iterator[tuple[str, Tensor]]:
        """For each parameter in `pool`, True where it is to be pruned.

        `weights` gives each one's values, or any other scores that are not negative.
        """
        pruner = self._pruner
        scores = [self._scores(name, weights(name)) for name in pool]
        joined = scores[0] if len(scores) == 1 else torch.cat(scores)
        chosen = lowest(joined, count_zeros(pruner, len(joined), sparsity))
        for name, own in zip(pool, chosen.split([len(s) for s in scores]), strict=True):
            shape = self._shapes[name]
            flat_shape = three_axes(torch.empty(shape, device="meta")).shape
            kernel = spread(own, flat_shape, pruner.group, pruner.layout).reshape(shape)
            yield name, self._layouts[name].restore(kernel)

    def is_behind(self, pool: list[str], pruned: Mapping[str, Tensor], sparsity: float) -> bool:
        """Whether the masks prune fewer whole groups than `sparsity` asks for."""
        kept = torch.cat([self._scores(name, 1 - pruned[name].cpu()) for name in pool])
        return int((kept == 0).sum()) < count_zeros(self._pruner, len(kept), sparsity)

    def _scores(self, name: str, weight: Tensor) -> Tensor:
        kernel = three_axes(self._layouts[name].arrange(weight))
        return group_scores(kernel, self._pruner.group, self._pruner.layout)

    def _check_group(self, name: str, shape: torch.Size) -> None:
        group, refuse = self._pruner.group, self._pruner.refuse
        remedy = "Choose another mask_type, or leave that parameter out."
        if group == Group():
            return
        if len(shape) < 2:
            refuse(f"{name!r} is a vector, which can only be pruned unstructured", remedy)
        if len(shape) == 2 and group == Group(kernel="all"):
            refuse(
                f"{name!r} belongs to a dense layer, and on TensorFlow's side a filter is a slice "
                "of a convolution kernel",
                f"{remedy} To prune whole outputs, read the recipe with side='pytorch'.",
            )
        for axis, size in (("inputs", shape[-2]), ("outputs", shape[-1])):
            extent = getattr(group, axis)
            if extent != "all" and size % extent and not (group.partial and extent <= 2**10):
                refuse(f"blocks of {extent} do not divide the {size} {axis} of {name!r}", remedy)
