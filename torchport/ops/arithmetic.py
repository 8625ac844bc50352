"""Elementwise ops and reductions whose edges or gradients differ from torch's."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchport.nn.padding import Ints


def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    """`x / y`, or 0 where `y` is 0. The gradients are 0 there too."""
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


def selu(x: Tensor) -> Tensor:
    """`F.selu`, whose gradient at 0 is that of the positive side."""
    return torch.where(x == 0, 1.0507009873554805 * x, torch.selu(x))


def shift_bits(x: Tensor, count: Tensor, left: bool) -> Tensor:
    """Shift by `count` bits, which is held within the width of the type."""
    count = count.clamp(0, 8 * x.element_size() - 1)
    return x << count if left else x >> count


def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bytes as another type. A narrower type adds a last axis; a wider one uses it up."""
    x = x.detach().contiguous()
    if dtype.itemsize > x.element_size():
        return x.view(dtype).squeeze(-1)
    return x.view(dtype) if dtype.itemsize == x.element_size() else x[..., None].view(dtype)


def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """`torch.where`, but a vector of conditions chooses whole rows."""
    return torch.where(condition[(..., *[None] * (x.dim() - condition.dim()))], x, y)


def reduce(x: Tensor, how: str, dim: Ints, keepdim: bool = False) -> Tensor:
    """Reduce by "sum", "mean", "prod", "amax", "amin", "all", "any" or "norm".

    Unlike torch's reductions, this keeps the type, reduces nothing if `dim` is empty, and takes
    the largest of no values to be the least that the type holds.

    Example:
        >>> reduce(torch.tensor([[-7, 2]]), "mean", 1).tolist()
        [-2]
    """
    axes = sorted({axis % x.dim() for axis in (dim if isinstance(dim, Sequence) else [dim])})
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    count = math.prod(x.shape[axis] for axis in axes)
    rows = x.permute([*kept, *axes]).reshape([*(x.shape[axis] for axis in kept), count])
    if how in ("amax", "amin"):
        start = rows.new_full([*rows.shape[:-1], 1], extreme(x.dtype, how))
        rows = torch.cat([rows, start], -1)
    if how == "mean" and not (x.is_floating_point() or x.is_complex()):
        result = rows.sum(-1).div(count, rounding_mode="trunc")
    else:
        result = getattr(rows, how)(dim=-1)
    for axis in axes if keepdim else ():
        result = result.unsqueeze(axis)
    return result.to(x.dtype)


def extreme(dtype: torch.dtype, how: str) -> float:
    """Where a search for the "amax" or the "amin" starts."""
    if dtype.is_floating_point:
        return -math.inf if how == "amax" else math.inf
    return torch.iinfo(dtype).min if how == "amax" else torch.iinfo(dtype).max


def accumulate(
    x: Tensor, how: str, dim: int, exclusive: bool = False, reverse: bool = False
) -> Tensor:
    """A "cumsum", "cumprod" or "logcumsumexp" that may skip its own element, or run backwards."""
    if reverse:
        return accumulate(x.flip(dim), how, dim, exclusive).flip(dim)
    if exclusive:
        shape = list(x.shape)
        shape[dim] = 1
        first = torch.finfo(x.dtype).min if how == "logcumsumexp" else int(how == "cumprod")
        start = x.new_full(shape, first)
        x = torch.cat([start, x], dim).narrow(dim, 0, x.shape[dim])
    result: Tensor = getattr(x, how)(dim)
    return result.to(x.dtype)


def top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis, and their int32 indices. Of equals, the first wins."""
    if torch.compiler.is_exporting():  # ONNX's TopK has that rule too
        values, indices = x.topk(k)
    else:
        values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values[..., :k], indices[..., :k].int()


def in_top_k(predictions: Tensor, targets: Tensor, k: int) -> Tensor:
    """Whether fewer than `k` classes beat each row's target. Rows that are not finite fail."""
    known = targets.long().clamp(0, predictions.shape[1] - 1)
    better = (predictions > predictions.gather(1, known[:, None])).sum(1)
    return (better < k) & (known == targets) & predictions.isfinite().all(1)


def nth_element(x: Tensor, n: int, reverse: bool = False) -> Tensor:
    """Element `n` of the sorted last axis. Its equals share the gradient."""
    value = x.detach().sort(dim=-1, descending=reverse).values[..., n, None]
    if not x.is_floating_point():
        return value.squeeze(-1)
    ties = x == value
    return value.squeeze(-1) + torch.where(ties, x - value, 0).sum(-1) / ties.sum(-1)


def band_part(x: Tensor, lower: int, upper: int) -> Tensor:
    """Keep `lower` diagonals below the main one and `upper` above it. A negative keeps all."""
    x = x if lower < 0 else x.triu(-lower)
    return x if upper < 0 else x.tril(upper)


def sparse_matmul(indices: Tensor, values: Tensor, rows: int, dense: Tensor) -> Tensor:
    """Multiply the matrix that has `values` at `[n, 2]` `indices` by a dense one."""
    terms = values[:, None] * dense.index_select(0, indices[:, 1])
    return dense.new_zeros(rows, dense.shape[1]).index_add(0, indices[:, 0], terms)


def fake_quantize(
    x: Tensor, low: Tensor | float, high: Tensor | float, bits: int = 8, narrow: bool = False
) -> Tensor:
    """Round to the levels of a range that is nudged until 0 is one of them.

    The gradient passes straight through to `x` inside the range, and to the bounds outside it.
    """
    low, high = (torch.as_tensor(bound, dtype=x.dtype, device=x.device) for bound in (low, high))
    first, last = int(narrow), 2**bits - 1
    with torch.no_grad():
        step = (high - low) / (last - first)
        zero = (first - divide_no_nan(low, step) + 0.5).floor().clamp(first, last)
        bottom, top = (first - zero) * step, (last - zero) * step
        scaled = (x.clamp(bottom, top) - bottom) * divide_no_nan(torch.ones_like(step), step)
        rounded = (scaled + 0.5).floor() * step + bottom
    source = torch.where(x < bottom, low, torch.where(x > top, high, x))
    return torch.add(rounded, source - source.detach())


def truncated_normal(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | None = None
) -> Tensor:
    """Standard normal noise within two deviations of 0."""
    noise = torch.empty(shape, device=device)
    return torch.nn.init.trunc_normal_(noise).to(dtype)
