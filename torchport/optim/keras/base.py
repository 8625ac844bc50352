"""What Keras's optimizers share: weight decay, and Keras 3's treatment of repeated lookups."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from torchport.optim.base import Group, TFOptimizer
from torchport.optim.bucket import Bucket, add_scaled, padded_roots
from torchport.optim.clipping import LookupGradients
from torchport.optim.clock import LearningRate
from torchport_compat.torch_utils.optimizers import parameters_of


class KerasOptimizer(TFOptimizer):
    """An optimizer of Keras's. Before each update, `w -= rate * weight_decay * w`.

    A sparse gradient is treated as by the optimizers of TensorFlow 1.14 to 2.10. Later ones update
    every row, as a dense gradient does here.
    """

    _has_decaying_slots = True
    _norm_order: ClassVar[int] = 2  # of the norm by which the rule measures a gradient

    def __init__(
        self,
        params: ParamsT,
        learning_rate: LearningRate,
        weight_decay: float | None,
        **settings: Any,
    ) -> None:
        self._lookup_norms: dict[Tensor, Tensor] = {}
        name = type(self).__name__.removeprefix("Keras")
        super().__init__(params, learning_rate, name, weight_decay=weight_decay or 0.0, **settings)

    def count_lookups(self, lookups: LookupGradients) -> None:
        """In the next step, measure the gradients of embeddings as Keras 3 does on TensorFlow.

        It squares the row of each lookup before it adds those of a word that came twice. Call this
        after the backward pass and any clipping.
        """
        norms = {p: lookups.take_norms(p, self._norm_order) for p in parameters_of(self)}
        self._lookup_norms = {p: norm for p, norm in norms.items() if norm is not None}

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lookup_norms": {}}

    def _update(self, bucket: Bucket, group: Group) -> None:
        if decay := group["weight_decay"]:
            add_scaled(bucket.params, bucket.params, bucket.varying(-group["lr"] * decay))
        sizes = bucket.grads
        if self._lookup_norms:
            sizes = list(map(self._lookup_norms.pop, bucket.params, bucket.grads))
        self._apply(bucket, group, sizes)

    def _apply(self, bucket: Bucket, group: Group, sizes: list[Tensor]) -> None:
        """The rule. `sizes` stand for the gradients wherever it squares them or drops the sign."""
        raise NotImplementedError


def divisors(squares: list[Tensor], epsilon: float, *, in_root: bool = False) -> Sequence[Tensor]:
    """`sqrt(square) + epsilon`, or `sqrt(square + epsilon)`."""
    if in_root:
        return padded_roots(squares, epsilon)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, epsilon)
    return roots
