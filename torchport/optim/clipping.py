"""Clipping gradients as TensorFlow does, which keeps a row for each lookup of an embedding."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.utils.hooks import RemovableHandle

from torchport_compat.torch_utils.torch_internals import writable_values


@dataclass
class _Sums:
    """Of one table's gradients since the last step. They are sparse if the table's are."""

    whole: Tensor
    hook: RemovableHandle | None = None
    lookups: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # ids, and their rows

    def add_whole(self, gradient: Tensor) -> None:
        self.whole = gradient + self.whole if self.whole.is_sparse else self.whole.add_(gradient)

    def add_rows(self, ids: Tensor, padding: int | None, gradient: Tensor) -> None:
        ids = ids.flatten().long()
        rows = gradient.reshape(len(ids), self.whole.shape[1]).to(self.whole.dtype, copy=True)
        if padding is not None:
            rows.masked_fill_((ids == padding)[:, None], 0)
        self.lookups.append((ids, rows))

    def added(self, change: Callable[[Tensor], Tensor]) -> Tensor:
        """The sum of this rank's rows, each changed first."""
        total = torch.zeros_like(self.whole)
        for ids, rows in self.lookups:
            if total.is_sparse:
                total += torch.sparse_coo_tensor(
                    ids[None], change(rows), total.shape, check_invariants=False
                )
            else:
                total.index_add_(0, ids, change(rows))
        return total

    def unlooked(self) -> Tensor:
        """What came by other ways than lookups, such as tied output weights."""
        return _over_ranks(self.whole + self.added(torch.neg))


class LookupGradients:
    """Tracks the gradients of embedding lookups, so that they can be clipped as in TensorFlow.

    TensorFlow keeps one gradient row for each lookup. If a word occurs twice, it takes the norm
    before it adds the two rows, and torch takes it after. Create this object together with the
    network, and pass it to `clip_by_global_norm`.

    Args:
        *embeddings: The embedding layers to track.
        keep: Whether clipping leaves the rows, for the `count_lookups` of a Keras optimizer.

    Example:
        >>> words = nn.Embedding(3, 1)
        >>> lookups = LookupGradients(words)
        >>> words(torch.tensor([0, 0, 0, 0])).sum().backward()  # four rows of 1 have the norm 2
        >>> clip_by_global_norm(words.parameters(), 1.0, lookups)
        >>> words.weight.grad[0]
        tensor([2.])
    """

    def __init__(self, *embeddings: nn.Embedding, keep: bool = False) -> None:
        self._embeddings, self._keeps = embeddings, keep
        self._sums: dict[nn.Module, _Sums] = {}
        self._hooks = [
            layer.register_forward_hook(self._note_lookup, with_kwargs=True) for layer in embeddings
        ]

    def take_ratio(self, parameter: Tensor) -> Tensor | float:
        """TensorFlow's squared norm of a parameter's gradient, over the true one. Starts anew.

        A ratio holds however the gradient is scaled later, by ranks, batches or mixed precision.
        """
        if (sums := self._take(parameter, self._keeps)) is None:
            return 1.0
        zero = parameter.new_zeros(())
        squares = sum((rows.square().sum() for _, rows in sums.lookups), zero)
        theirs = writable_values(sums.unlooked()).square().sum() + _over_ranks(squares)
        true = writable_values(_over_ranks(sums.whole)).square().sum()
        return torch.where(true > 0, theirs / true, 1.0)

    @torch.no_grad()
    def take_norms(self, parameter: Tensor, order: int) -> Tensor | None:
        """For each number of a table, the norm of what the lookups gave it. Starts anew."""
        if (sums := self._take(parameter)) is None or parameter.grad is None:
            return None
        whole = writable_values(_over_ranks(sums.whole)).norm()
        scale = torch.where(whole > 0, writable_values(parameter.grad).norm() / whole, 0.0)
        powers = _over_ranks(sums.added(lambda rows: (scale * rows).abs() ** order))
        return powers.to_dense() ** (1 / order)

    @torch.no_grad()
    def clip_by_value(self, parameters: Iterable[Tensor], low: float, high: float) -> None:
        """Clip each lookup's row before they are added, as TensorFlow 1.15's `clip_by_value`.

        The gradient of any other parameter is simply clamped.
        """
        for parameter in parameters:
            if (gradient := parameter.grad) is None:
                continue
            if (sums := self._take(parameter, self._keeps)) is not None:
                rest, whole = sums.unlooked(), writable_values(_over_ranks(sums.whole)).norm()
                if whole > 0:
                    # Ranks, accumulation and mixed precision have scaled the gradient since.
                    scale = writable_values(gradient).norm() / whole
                    writable_values(rest).mul_(scale).clamp_(low, high)
                    for _, rows in sums.lookups:
                        rows.mul_(scale).clamp_(low, high)
                    sums.whole = sums.added(lambda rows: rows)
                    parameter.grad = _over_ranks(sums.whole) + rest
                    continue
            writable_values(gradient).clamp_(low, high)

    def clear(self) -> None:
        """Forget the lookups so far, for a step that was not clipped."""
        for sums in self._sums.values():
            if sums.hook is not None:
                sums.hook.remove()
        self._sums.clear()

    def remove(self) -> None:
        """Stop following the embeddings."""
        self.clear()
        for hook in self._hooks:
            hook.remove()

    def _take(self, parameter: Tensor, keep: bool = False) -> _Sums | None:
        layers = [layer for layer in self._embeddings if layer.weight is parameter]
        if not layers or parameter.grad is None:
            return None
        # A rank that looked nothing up must still take part in the sums over ranks.
        sums = self._sums.pop(layers[0], None) or _Sums(torch.zeros_like(parameter.grad))
        if sums.hook is not None:
            sums.hook.remove()
        if not parameter.grad.is_sparse:
            sums.whole = sums.whole.to_dense()
        if keep:
            self._sums[layers[0]] = sums
        return sums

    def _note_lookup(
        self, layer: Any, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], rows: Tensor
    ) -> None:
        if not (layer.training and rows.requires_grad):
            return
        weight = layer.weight
        first = next((other for other in self._embeddings if other.weight is weight), layer)
        if first not in self._sums:  # layers that share a table share its sums
            layout = torch.sparse_coo if layer.sparse else torch.strided
            whole = torch.zeros(
                weight.shape, dtype=weight.dtype, device=weight.device, layout=layout
            )
            sums = self._sums[first] = _Sums(whole)
            sums.hook = weight.register_hook(sums.add_whole)
        ids = (*args, *kwargs.values())[0]
        rows.register_hook(partial(self._sums[first].add_rows, ids, layer.padding_idx))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sums": {}}


def _over_ranks(tensor: Tensor) -> Tensor:
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(tensor := tensor.clone())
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
        for index, parameter in enumerate(gradients):
            if isinstance(ratio := lookups.take_ratio(parameter), Tensor):
                norms[index] = norms[index] * ratio**0.5
    torch._foreach_mul_(values, clip_norm / torch.stack(norms).norm().clamp(min=clip_norm))
