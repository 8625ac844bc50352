"""Elementwise ops and reductions whose edges or gradients differ from torch's."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchport.nn.padding import Ints
from torchport.nn.replacing import replaceable


def divide_no_nan(x: Tensor, y: Tensor) -> Tensor:
    """Divide, but give 0 where the divisor is 0. The gradients are 0 there too.

    Args:
        x: The dividend.
        y: The divisor.

    Returns:
        `x / y`, with zeros where `y` is 0.

    Example:
        >>> divide_no_nan(torch.tensor([6.0, 6.0]), torch.tensor([2.0, 0.0]))
        tensor([3., 0.])
    """
    return torch.where(y == 0, 0, x / torch.where(y == 0, 1, y))


def selu(x: Tensor) -> Tensor:
    """Like `F.selu`, but the gradient at 0 is that of the positive side, as in TensorFlow.

    Args:
        x: The input.

    Returns:
        The activation of each element.

    Example:
        >>> selu(torch.tensor([0.0, 1.0]))
        tensor([0.0000, 1.0507])
    """
    return torch.where(x == 0, 1.0507009873554805 * x, torch.selu(x))


@replaceable
def shift_bits(x: Tensor, count: Tensor, left: bool) -> Tensor:
    """Shift the bits of integers.

    Args:
        x: The input.
        count: The number of bits. It is clipped to between 0 and the dtype's width minus 1.
        left: Whether to shift left, or else right.

    Returns:
        The shifted integers.

    Example:
        >>> shift_bits(torch.tensor([1]), torch.tensor([3]), left=True)
        tensor([8])
    """
    count = count.clamp(0, 8 * x.element_size() - 1)
    return x << count if left else x >> count


@replaceable
def bitcast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Read the same bytes as another dtype, as `tf.bitcast` does.

    Args:
        x: The input.
        dtype: The new dtype.

    Returns:
        The reinterpreted tensor. A narrower dtype adds a last axis, and a wider one removes it.

    Example:
        >>> bitcast(torch.zeros(3), torch.uint8).shape
        torch.Size([3, 4])
    """
    x = x.detach().contiguous()
    if dtype.itemsize > x.element_size():
        return x.view(dtype).reshape(x.shape[:-1])
    return x.view(dtype) if dtype.itemsize == x.element_size() else x[..., None].view(dtype)


def select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Like `torch.where`, but a vector of conditions chooses whole rows, as in TensorFlow 1.

    Args:
        condition: Booleans, whose axes match the leading axes of `x`.
        x, y: The values where the condition is true, and where it is false.

    Returns:
        A tensor with the shape of `x`.

    Example:
        >>> select(torch.tensor([True, False]), torch.ones(2, 2), torch.zeros(2, 2)).tolist()
        [[1.0, 1.0], [0.0, 0.0]]
    """
    return torch.where(condition[(..., *[None] * (x.dim() - condition.dim()))], x, y)


def sum_of_squares(tensors: Iterable[Tensor]) -> Tensor:
    """Add up the squares of all elements, as an L2 penalty does.

    The gradient takes one pass over each tensor, where that of `x.square().sum()` takes three.

    Args:
        tensors: One or more tensors.

    Returns:
        The sum.

    Example:
        >>> sum_of_squares([torch.tensor([1.0, 2.0]), torch.tensor(3.0)])
        tensor(14.)
    """
    total: Tensor = _SumOfSquares.apply(*tensors)  # type: ignore[no-untyped-call]
    return total


class _SumOfSquares(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return torch.stack([(x * x).sum() for x in tensors]).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        factor, pairs = 2 * gradients[0], zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        return tuple(x * factor if is_needed else None for x, is_needed in pairs)


@replaceable
def reduce(x: Tensor, how: str, dim: Ints, keepdim: bool = False) -> Tensor:
    """Reduce along some axes, with TensorFlow's rules.

    Unlike torch's reductions, this keeps the dtype, and reduces nothing if `dim` is empty. The
    maximum of no values is the lowest value of the dtype.

    Args:
        x: The input.
        how: "sum", "mean", "prod", "amax", "amin", "all", "any" or "norm".
        dim: The axis or axes to reduce.
        keepdim: Whether those axes stay, with size 1.

    Returns:
        The reduced tensor.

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
    if how == "mean" and x.dtype == torch.uint64:
        raise NotImplementedError("torch cannot take a mean of uint64. Cast it to int64 first.")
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
    """A cumulative sum or product that can leave out the current element, or run backwards.

    Args:
        x: The input.
        how: "cumsum", "cumprod" or "logcumsumexp".
        dim: The axis to work along.
        exclusive: Whether each result covers only the elements before it.
        reverse: Whether to start from the end of the axis.

    Returns:
        A tensor with the shape and dtype of `x`.

    Example:
        >>> accumulate(torch.tensor([1, 2, 3]), "cumsum", 0, exclusive=True)
        tensor([0, 1, 3])
    """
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
    """Find the largest elements along the last axis. Among equal ones, the first comes first.

    Args:
        x: The input.
        k: How many to return.

    Returns:
        The values in descending order, and their int32 indices.

    Example:
        >>> top_k(torch.tensor([1, 5, 5]), 2)[1].tolist()
        [1, 2]
    """
    if torch.compiler.is_exporting():  # ONNX's TopK has that rule too
        values, indices = x.topk(k)
    else:
        values, indices = x.sort(dim=-1, descending=True, stable=True)
    return values.narrow(-1, 0, k), indices.narrow(-1, 0, k).int()


def in_top_k(predictions: Tensor, targets: Tensor, k: int) -> Tensor:
    """Test whether each target is among the `k` best classes, as `tf.nn.in_top_k` does.

    Args:
        predictions: `[batch, classes]`.
        targets: Each row's class.
        k: A target passes if fewer than this many classes have a higher score.

    Returns:
        A boolean for each row. It is false for a row that holds a NaN or an infinity.

    Example:
        >>> in_top_k(torch.tensor([[0.1, 0.6, 0.3]]), torch.tensor([2]), 2)
        tensor([True])
    """
    known = targets.long().clamp(0, predictions.shape[1] - 1)
    better = (predictions > predictions.gather(1, known[:, None])).sum(1)
    return (better < k) & (known == targets) & predictions.isfinite().all(1)


def nth_element(x: Tensor, n: int, reverse: bool = False) -> Tensor:
    """Select by rank along the last axis. Equal elements share the gradient.

    Args:
        x: The input.
        n: The rank, counting from 0.
        reverse: Whether to count from the largest element, not the smallest.

    Returns:
        `x` without its last axis.

    Example:
        >>> nth_element(torch.tensor([9, 1, 5]), 1)
        tensor(5)
    """
    value = x.detach().sort(dim=-1, descending=reverse).values[..., n, None]
    if not x.is_floating_point():
        return value.squeeze(-1)
    ties = x == value
    return value.squeeze(-1) + torch.where(ties, x - value, 0).sum(-1) / ties.sum(-1)


@replaceable
def band_part(x: Tensor, lower: int, upper: int) -> Tensor:
    """Set everything outside a band around the diagonal to zero, as `tf.linalg.band_part` does.

    Args:
        x: Matrices on the last two axes.
        lower, upper: How many diagonals to keep below and above the main one. A negative number
            keeps all.

    Returns:
        A tensor with the shape of `x`.

    Example:
        >>> band_part(torch.ones(2, 2), -1, 0).tolist()
        [[1.0, 0.0], [1.0, 1.0]]
    """
    x = x if lower < 0 else x.triu(-lower)
    return x if upper < 0 else x.tril(upper)


def sparse_matmul(indices: Tensor, values: Tensor, rows: int, dense: Tensor) -> Tensor:
    """Multiply a sparse matrix by a dense one.

    Args:
        indices, values: The sparse matrix's `[n, 2]` coordinates, and its elements there.
        rows: Its number of rows.
        dense: The matrix on the right.

    Returns:
        The dense product.

    Example:
        >>> sparse_matmul(torch.tensor([[1, 0]]), torch.tensor([3.0]), 2, torch.ones(1, 1)).tolist()
        [[0.0], [3.0]]
    """
    terms = values[:, None] * dense.index_select(0, indices[:, 1])
    return dense.new_zeros(rows, dense.shape[1]).index_add(0, indices[:, 0], terms)


def fake_quantize(
    x: Tensor, low: Tensor | float, high: Tensor | float, bits: int = 8, narrow: bool = False
) -> Tensor:
    """Round to evenly spaced levels, as `tf.quantization.fake_quant_with_min_max_vars` does.

    The range is shifted slightly so that 0 is one of the levels. Inside the range the gradient
    passes straight through to `x`, and outside it the gradient goes to the bounds.

    Args:
        x: The input.
        low, high: The bounds of the range.
        bits: There are `2**bits` levels.
        narrow: Whether to leave out the lowest level.

    Returns:
        The rounded values, still as floats.

    Example:
        >>> fake_quantize(torch.tensor([0.4, 1.7, 9.0]), 0.0, 3.0, bits=2)
        tensor([0., 2., 3.])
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


@replaceable
def truncated_normal(
    shape: Sequence[int], dtype: torch.dtype = torch.float32, device: torch.device | None = None
) -> Tensor:
    """Draw standard normal noise that is cut off at two standard deviations.

    Args:
        shape, dtype, device: Those of the result.

    Returns:
        The noise.

    Example:
        >>> truncated_normal([100]).abs().max().item() <= 2
        True
    """
    noise = torch.empty(shape, device=device)
    return torch.nn.init.trunc_normal_(noise).to(dtype)
