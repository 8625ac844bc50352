"""Clipping gradients by their norm, as `tf.clip_by_global_norm` does."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.hooks import RemovableHandle


@dataclass
class _Sums:
    """Of one table's gradients since the last step."""

    whole: Tensor
    looked_up: Tensor
    squares: Tensor
    hook: RemovableHandle


class LookupGradients:
    """Follows the gradients of embeddings, so that their norms can be taken as in TensorFlow.

    TensorFlow keeps a row for each lookup, and takes the norm before it adds the rows of a word
    that came twice. Make one of these with the network, and give it to `clip_by_global_norm`.
    """

    def __init__(self, *embeddings: nn.Embedding) -> None:
        self._embeddings = embeddings
        self._sums: dict[nn.Module, _Sums] = {}
        for embedding in embeddings:
            embedding.register_forward_hook(self._note_lookup)

    def take_ratio(self, parameter: Tensor) -> Tensor | float:
        """TensorFlow's squared norm of a parameter's gradient, over the true one. Starts anew.

        A ratio holds however the gradient is scaled later, by ranks, batches or mixed precision.
        """
        layer = next((layer for layer in self._sums if layer.weight is parameter), None)
        if layer is None:
            return 1.0
        sums = self._sums.pop(layer)
        sums.hook.remove()
        for part in (sums.whole, sums.looked_up, sums.squares):
            if distributed.is_available() and distributed.is_initialized():
                distributed.all_reduce(part)
        true = sums.whole.square().sum()
        theirs = (sums.whole - sums.looked_up).square().sum() + sums.squares
        return torch.where(true > 0, theirs / true, 1.0)

    def _note_lookup(self, layer: Any, args: tuple[Tensor, ...], rows: Tensor) -> None:
        if not (layer.training and rows.requires_grad):
            return
        if layer not in self._sums:
            whole, looked_up = torch.zeros_like(layer.weight), torch.zeros_like(layer.weight)
            hook = layer.weight.register_hook(partial(_add_to, whole))
            self._sums[layer] = _Sums(whole, looked_up, whole.new_zeros(()), hook)
        rows.register_hook(partial(_add_rows, self._sums[layer], args[0]))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sums": {}}


def _add_to(total: Tensor, gradient: Tensor) -> None:
    total.add_(gradient)


def _add_rows(sums: _Sums, ids: Tensor, gradient: Tensor) -> None:
    rows = gradient.reshape(ids.numel(), -1).to(sums.looked_up.dtype)
    sums.looked_up.index_add_(0, ids.flatten().long(), rows)
    sums.squares += rows.square().sum()


@torch.no_grad()
def clip_by_global_norm(
    parameters: Iterable[Tensor], clip_norm: float, lookups: LookupGradients | None = None
) -> None:
    """Scale gradients in place by `clip_norm / max(norm, clip_norm)`, where all share one norm.

    For `tf.clip_by_norm`, call it on one parameter at a time. torch's `clip_grad_norm_` differs:
    it adds 1e-6 to the norm, and takes no sparse gradients.

    Args:
        parameters: Those whose gradients are clipped together.
        clip_norm: The largest norm.
        lookups: The embeddings whose gradients count with a row for each lookup.

    Example:
        >>> weight = nn.Parameter(torch.zeros(2))
        >>> weight.grad = torch.tensor([6.0, 8.0])
        >>> clip_by_global_norm([weight], 5.0)
        >>> weight.grad
        tensor([3., 4.])
    """
    gradients = {p: p.grad for p in parameters if p.grad is not None}
    if not gradients:
        return
    values = [g.copy_(g.coalesce())._values() if g.is_sparse else g for g in gradients.values()]
    norms = list(torch._foreach_norm(values))
    if lookups is not None:
        norms = [n * lookups.take_ratio(p) ** 0.5 for n, p in zip(norms, gradients, strict=True)]
    torch._foreach_mul_(values, clip_norm / torch.stack(norms).norm().clamp(min=clip_norm))
