"""Clipping gradients as TensorFlow does, which keeps a row for each lookup of an embedding."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.hooks import RemovableHandle

from torchport_compat.torch_utils.torch_internals import writable_values


@dataclass
class _Sums:
    """Of one table's gradients since the last step."""

    whole: Tensor
    hook: RemovableHandle
    lookups: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # ids, and their rows

    def unlooked(self) -> Tensor:
        """What came by other ways than lookups, such as tied output weights."""
        rest = self.whole.clone()
        for ids, rows in self.lookups:
            rest.index_add_(0, ids, rows, alpha=-1)
        return _over_ranks(rest)


class LookupGradients:
    """Follows the gradients of embeddings, so that they can be clipped as in TensorFlow.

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
        if (sums := self._take(parameter)) is None:
            return 1.0
        squares = sum((rows.square().sum() for _, rows in sums.lookups), sums.whole.new_zeros(()))
        theirs = sums.unlooked().square().sum() + _over_ranks(squares)
        true = _over_ranks(sums.whole).square().sum()
        return torch.where(true > 0, theirs / true, 1.0)

    @torch.no_grad()
    def clip_by_value(self, parameters: Iterable[Tensor], low: float, high: float) -> None:
        """Clip each lookup's row before they are added, as TensorFlow 1.15's `clip_by_value`."""
        for parameter in parameters:
            if parameter.grad is None or (sums := self._take(parameter)) is None:
                continue
            rest, whole = sums.unlooked(), _over_ranks(sums.whole).norm()
            # Ranks, accumulation and mixed precision have scaled the gradient since.
            scale = torch.where(whole > 0, parameter.grad.to_dense().norm() / whole, 0.0)
            clipped = torch.zeros_like(rest)
            for ids, rows in sums.lookups:
                clipped.index_add_(0, ids, (scale * rows).clamp(low, high))
            clipped = _over_ranks(clipped) + (scale * rest).clamp(low, high)
            is_sparse = parameter.grad.is_sparse
            parameter.grad = (
                clipped.sparse_mask(parameter.grad.coalesce()) if is_sparse else clipped
            )

    def _take(self, parameter: Tensor) -> _Sums | None:
        layer = next((layer for layer in self._sums if layer.weight is parameter), None)
        if layer is None:
            return None
        self._sums[layer].hook.remove()
        return self._sums.pop(layer)

    def _note_lookup(self, layer: Any, args: tuple[Tensor, ...], rows: Tensor) -> None:
        if not (layer.training and rows.requires_grad):
            return
        if layer not in self._sums:
            whole = torch.zeros_like(layer.weight)
            hook = layer.weight.register_hook(partial(_add_to, whole))
            self._sums[layer] = _Sums(whole, hook)
        rows.register_hook(partial(_add_rows, self._sums[layer], args[0]))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sums": {}}


def _add_to(total: Tensor, gradient: Tensor) -> None:
    total.add_(gradient)


def _add_rows(sums: _Sums, ids: Tensor, gradient: Tensor) -> None:
    rows = gradient.reshape(ids.numel(), -1).to(sums.whole.dtype, copy=True)
    sums.lookups.append((ids.flatten().long(), rows))


def _over_ranks(tensor: Tensor) -> Tensor:
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(tensor)
    return tensor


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
    values = [writable_values(g) for g in gradients.values()]
    norms = list(torch._foreach_norm(values))
    if lookups is not None:
        norms = [n * lookups.take_ratio(p) ** 0.5 for n, p in zip(norms, gradients, strict=True)]
    torch._foreach_mul_(values, clip_norm / torch.stack(norms).norm().clamp(min=clip_norm))
