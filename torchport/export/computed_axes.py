"""Functions whose axes or block sizes are read from a tensor, and so are unknown to a trace."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import SymInt, Tensor

from torchport import ops
from torchport.export.control_flow.markers import Spec, as_size, as_tensor, operator
from torchport.nn.replacing import Replacements

_REDUCTIONS = {
    "sum": "ReduceSum",
    "mean": "ReduceSum",
    "prod": "ReduceProd",
    "amax": "ReduceMax",
    "amin": "ReduceMin",
    "all": "ReduceSum",
    "any": "ReduceSum",
    "norm": "ReduceL2",
}


def _is_computed(numbers: Sequence[Any]) -> bool:
    return any(isinstance(number, SymInt) for number in numbers)


def _vector(numbers: Sequence[Any]) -> Tensor:
    return torch.stack([*map(as_tensor, numbers)])


def _reduce(x: Tensor, how: str, dim: Any, keepdim: bool = False) -> Tensor:
    dims = dim if isinstance(dim, Sequence) else [dim]
    if not _is_computed(dims):
        return ops.reduce(x, how, dim, keepdim)
    axes, terms = _vector(dims), x if x.is_floating_point() else x.long()
    spec = Spec(terms.dtype, [None] * (x.dim() if keepdim else x.dim() - len(dims)))
    (y,) = operator(_REDUCTIONS[how], [terms, axes], [spec], keepdims=int(keepdim))
    count = _vector(x.shape).index_select(0, axes).prod(0)
    if how == "mean":
        y = y.div(count.to(y.dtype), rounding_mode=None if x.is_floating_point() else "trunc")
    elif how in ("amax", "amin") and not x.is_floating_point():
        y = y.clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)  # if there are no terms
    return y == count if how == "all" else y.to(x.dtype)


def _permute(input: Tensor, *dims: Any, **named: Any) -> Any:
    order = dims[0] if len(dims) == 1 and isinstance(dims[0], Sequence) else dims
    if not _is_computed(order):
        return torch.permute(input, **named) if named else input.permute(*dims)
    # Transpose takes only a constant order, so each element is fetched by its position.
    steps = [math.prod(input.shape[axis + 1 :]) for axis in range(input.dim())]
    sizes, strides = (_vector(x).index_select(0, _vector(order)) for x in (input.shape, steps))
    places = torch.zeros((), dtype=torch.int64)
    for size, stride in zip(sizes.unbind(), strides.unbind(), strict=True):
        places = places[..., None] + torch.arange(as_size(size)) * stride
    flat = _reshape(input, [input.numel()])
    return operator("Gather", [flat, places], [Spec(input.dtype, places.shape)])[0]


def _reshape(x: Tensor, shape: Sequence[Any]) -> Tensor:
    """A trace cannot tell that such sizes multiply to the number of elements."""
    spec = Spec(x.dtype, [size if isinstance(size, int) else None for size in shape])
    return operator("Reshape", [x, _vector(shape)], [spec], allowzero=1)[0]


def _space_to_batch(x: Tensor, blocks: Sequence[int], paddings: Sequence[Sequence[int]]) -> Tensor:
    if not _is_computed(blocks):
        return ops.space_to_batch(x, blocks, paddings)
    x, count = ops.pad(x, [(0, 0), *paddings]), len(blocks)
    batch, rest = x.shape[0], x.shape[count + 1 :]
    space = [as_tensor(x.shape[axis]) // as_tensor(block) for axis, block in enumerate(blocks, 1)]
    x = _reshape(x, [batch, *(n for pair in zip(space, blocks, strict=True) for n in pair), *rest])
    within, across = range(2, 2 * count + 1, 2), range(1, 2 * count, 2)
    x = x.permute(*within, 0, *across, *range(2 * count + 1, x.dim()))
    return _reshape(x, [batch * math.prod(blocks), *space, *rest])


def _batch_to_space(x: Tensor, blocks: Sequence[int], crops: Sequence[Sequence[int]]) -> Tensor:
    if not _is_computed(blocks):
        return ops.batch_to_space(x, blocks, crops)
    count = len(blocks)
    batch, rest = as_tensor(x.shape[0]) // as_tensor(math.prod(blocks)), x.shape[count + 1 :]
    space = [x.shape[axis] * block for axis, block in enumerate(blocks, 1)]
    x = _reshape(x, [*blocks, batch, *x.shape[1:]])
    pairs = [axis for index in range(count) for axis in (count + 1 + index, index)]
    x = _reshape(x.permute(count, *pairs, *range(2 * count + 1, x.dim())), [batch, *space, *rest])
    for axis, (before, after) in enumerate(crops, 1):
        length = as_size(as_tensor(x.shape[axis] - before - after))
        x = x.index_select(axis, torch.arange(length) + before)
    return x


COMPUTED_AXES: Replacements = {
    torch.permute: _permute,
    Tensor.permute: _permute,
    ops.batch_to_space: _batch_to_space,
    ops.reduce: _reduce,
    ops.space_to_batch: _space_to_batch,
}
