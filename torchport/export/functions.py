"""Other spellings of torch's functions that its exporter lacks, or gets wrong at other sizes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import SymFloat, SymInt, Tensor
from torch.nn import functional as F

from torchport import ops
from torchport.export.complex_numbers import on_each_part
from torchport.export.control_flow.markers import Spec, as_tensor, operator
from torchport.export.scans import scan
from torchport.nn.cells import Step
from torchport.nn.padding import per_axis
from torchport.nn.replacing import Replacements

_MOST_HALVINGS = 32  # of a binary search along a dynamic axis


def _squeeze(input: Tensor, *dims: Any, **named: Any) -> Any:
    if dims or named:
        return input.squeeze(*dims, **named)
    # An output's rank must not change when a dynamic axis happens to be 1.
    ones = [axis for axis, size in enumerate(input.shape) if type(size) is int and size == 1]
    return input.squeeze(ones) if ones else input


def _extreme(
    method: Callable[..., Tensor], input: Tensor, dim: Any = (), keepdim: bool = False
) -> Tensor:
    # The stock exporter needs the axes named.
    return method(input, list(range(input.dim())) if dim == () else dim, keepdim)


def _any(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    if input.dtype != torch.bool or dim in ((), []) or not input.dim():
        return input.any(dim, keepdim)
    # The stock form is a maximum, and so is true of no elements.
    return input.long().sum(list(range(input.dim())) if dim is None else dim, keepdim) > 0


def _remainder(input: Any, other: Any) -> Any:
    if isinstance(other, SymInt):
        other = as_tensor(other).to(input.dtype)
    return torch.remainder(input, other)


def _item(input: Tensor, index: Any) -> Any:
    def widened(part: Any) -> Any:  # ONNX's GatherND takes no other indices
        return part.long() if isinstance(part, Tensor) and part.dtype == torch.int32 else part

    index = tuple(map(widened, index)) if isinstance(index, tuple) else widened(index)
    return on_each_part(Tensor.__getitem__, input, index)


def _where(*operands: Any, **options: Any) -> Any:
    is_mask = (isinstance(x, bool) or getattr(x, "dtype", None) == torch.bool for x in operands)
    if len(operands) != 3 or not all(is_mask):
        return torch.where(*operands, **options)
    condition, one, other = map(as_tensor, operands)  # ONNX Runtime's Where takes no booleans
    return (condition & one) | (~condition & other)


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any) -> Tensor:
    if query.dim() != 3 or args:
        return F.scaled_dot_product_attention(query, key, value, *args, **options)
    # The stock exporter needs an axis for the heads.
    if (mask := options.get("attn_mask")) is not None and mask.dim() == 3:
        options["attn_mask"] = mask.unsqueeze(1)
    query, key, value = (x.unsqueeze(1) for x in (query, key, value))
    return F.scaled_dot_product_attention(query, key, value, **options).squeeze(1)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    bounds = [bound for bound in (min, max) if bound is not None]
    if input.is_floating_point() and len(bounds) == 1 and isinstance(bounds[0], int | float):
        # ONNX takes a missing bound to be the largest finite number.
        min, max = (-math.inf, float(max)) if min is None else (float(min), math.inf)
    return input.clamp(min, max)


def _sum(input: Tensor, *args: Any, **options: Any) -> Any:
    if options.get("dtype") not in (torch.uint8, torch.int8, torch.int16):
        return input.sum(*args, **options)
    return input.long().sum(*args, **options | {"dtype": None}).to(options["dtype"])


def _max_pool1d(
    input: Tensor, kernel_size: Any, stride: Any, padding: Any, dilation: Any, **options: Any
) -> Any:
    # The stock form fixes the length, and that of two axes does not.
    settings = [(kernel_size, 1), (stride or kernel_size, 1), (padding, 0), (dilation, 1)]
    pairs: list[Any] = [[first, *per_axis(value, 1)] for value, first in settings]
    return F.max_pool2d(input.unsqueeze(-2), *pairs, **options).squeeze(-2)


def _chunk(input: Tensor, chunks: int, dim: int = 0) -> Sequence[Tensor]:
    if not isinstance(input.shape[dim], SymInt):
        return input.chunk(chunks, dim)
    size, before = (input.shape[dim] + chunks - 1) // chunks, [slice(None)] * (dim % input.dim())
    return tuple(input[*before, part * size : (part + 1) * size] for part in range(chunks))


def _arange(*bounds: Any, **options: Any) -> Tensor:
    if len(bounds) < 3 or not isinstance(bounds[2], SymInt | SymFloat):
        return torch.arange(*bounds, **options)
    # A trace would have to know the step's sign.
    is_whole = all(isinstance(bound, int | SymInt) for bound in bounds)
    dtype = options.get("dtype") or (torch.int64 if is_whole else torch.get_default_dtype())
    return operator("Range", [as_tensor(x).to(dtype) for x in bounds], [Spec(dtype, [None])])[0]


def _cumprod(input: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = input.double()
    sizes = x.abs().log().cumsum(dim).exp()
    products = torch.where((x < 0).long().cumsum(dim) % 2 == 1, -sizes, sizes)
    if input.is_floating_point():
        return products.to(dtype or input.dtype)
    return products.round().to(dtype or torch.int64)


def _logcumsumexp(input: Tensor, dim: int) -> Tensor:
    # The stock form shifts a whole row by its maximum, and loses the terms far below that.
    def add(totals: list[Tensor], terms: list[Tensor], _: list[Tensor]) -> Step:
        gap = torch.where(totals[0] == terms[0], 0, totals[0] - terms[0]).abs()
        total = totals[0].maximum(terms[0]) + (-gap).exp().log1p()
        return total, [total]

    terms = input.movedim(dim, 0)
    return scan(add, [terms.new_full(terms.shape[1:], -math.inf)], [terms], [])[0].movedim(0, dim)


def _linspace(start: Any, end: Any, steps: int, **options: Any) -> Tensor:
    if not isinstance(steps, SymInt):
        return torch.linspace(start, end, steps, **options)
    shares = torch.arange(steps).double() / as_tensor(steps - 1).clamp(min=1)
    values = as_tensor(start) + shares * (as_tensor(end) - as_tensor(start))
    return values.to(options.get("dtype") or torch.get_default_dtype())


def _search_sorted(
    rows: Tensor, values: Any, *, out_int32: bool = False, right: bool = False, side: str = ""
) -> Tensor:
    values, size = as_tensor(values), rows.shape[-1]
    low = torch.zeros_like(values, dtype=torch.int64)
    high = low + size
    for _ in range(size.bit_length() if isinstance(size, int) else _MOST_HALVINGS):
        middle = (low + high) // 2
        index = middle.clamp(max=size - 1)
        found = ops.gather(rows, index) if rows.dim() == 1 else rows.gather(-1, index)
        is_after = ~(found > values if right or side == "right" else found >= values) & (low < high)
        low, high = torch.where(is_after, middle + 1, low), torch.where(is_after, high, middle)
    return low.int() if out_int32 else low


def _diagonal_scatter(
    input: Tensor, src: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Tensor:
    x = input.movedim((dim1, dim2), (-2, -1))
    rows, columns = torch.arange(x.shape[-2])[:, None], torch.arange(x.shape[-1])
    places = torch.minimum(rows, columns).clamp(max=src.shape[-1] - 1)
    merged = torch.where(columns - rows == offset, ops.gather(src, places, -1), x)
    return merged.movedim((-2, -1), (dim1, dim2))


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    if isinstance(num_classes, SymInt):
        return ops.one_hot(tensor, num_classes, dtype=torch.int64)
    return F.one_hot(tensor, num_classes)


def _round(input: Tensor, **options: Any) -> Tensor:
    return input.round(**options) if input.is_floating_point() else input


def _sign(input: Tensor) -> Tensor:
    if input.is_complex():
        return input.sgn()
    return (input > 0).to(input.dtype) - (input < 0).to(input.dtype)  # 0 for NaN, as in torch


def _roll(input: Tensor, shifts: Any, dims: Any = ()) -> Tensor:
    amounts, axes = (x if isinstance(x, Sequence) else [x] for x in (shifts, dims))
    if not axes:
        return input.roll(shifts)
    for shift, axis in zip(amounts, axes, strict=True):
        size = input.shape[axis]
        input = input.index_select(axis, _remainder(torch.arange(size) - shift, size))
    return input


def _noise(draw: Callable[..., Tensor], *size: Any, **options: Any) -> Tensor:
    if options.get("dtype") not in (torch.float16, torch.bfloat16):
        return draw(*size, **options)
    return draw(*size, **options | {"dtype": torch.float32}).to(options["dtype"])


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    # ONNX Runtime's PRelu takes twice as long as these four operators.
    positive, slopes = input.relu(), weight.reshape([-1, *[1] * (input.dim() - 2)][: input.dim()])
    return positive + slopes * (input - positive)


def _unravel_index(indices: Tensor, shape: Any) -> tuple[Tensor, ...]:
    coordinates = []
    for size in reversed(shape) if isinstance(shape, Sequence) else [shape]:
        coordinates.append(_remainder(indices.long(), size))
        indices = indices.long() // size
    return tuple(reversed(coordinates))


def _unique(input: Tensor, *args: Any, **options: Any) -> Any:
    # ONNX Runtime has a kernel for no other integers.
    found = (input if input.is_floating_point() else input.long()).unique(*args, **options)
    if isinstance(found, Tensor):
        return found.to(input.dtype)
    return found[0].to(input.dtype), *found[1:]


def _randperm(n: int, *, dtype: torch.dtype = torch.int64, **_: Any) -> Tensor:
    return torch.rand(n).argsort().to(dtype)


def _either_way(name: str, replacement: Callable[..., Any]) -> Replacements:
    return {getattr(torch, name): replacement, getattr(Tensor, name): replacement}


FUNCTIONS: Replacements = {
    **_either_way("squeeze", _squeeze),
    **_either_way("any", _any),
    **_either_way("remainder", _remainder),
    **_either_way("clamp", _clamp),
    **_either_way("sum", _sum),
    **_either_way("chunk", _chunk),
    **_either_way("cumprod", _cumprod),
    **_either_way("logcumsumexp", _logcumsumexp),
    **_either_way("diagonal_scatter", _diagonal_scatter),
    **_either_way("unique", _unique),
    **_either_way("round", _round),
    **_either_way("sgn", _sign),
    **_either_way("roll", _roll),
    Tensor.__getitem__: _item,
    Tensor.__mod__: _remainder,
    Tensor.amax: partial(_extreme, Tensor.amax),
    Tensor.amin: partial(_extreme, Tensor.amin),
    torch.arange: _arange,
    torch.linspace: _linspace,
    torch.rand: partial(_noise, torch.rand),
    torch.randn: partial(_noise, torch.randn),
    torch.randperm: _randperm,
    torch.searchsorted: _search_sorted,
    torch.unravel_index: _unravel_index,
    F.prelu: _prelu,
    F.scaled_dot_product_attention: _attention,
    torch.where: _where,
    F.max_pool1d: _max_pool1d,
    F.one_hot: _one_hot,
}
