"""Sparse tensors, as TensorFlow holds them: `[n, rank]` indices, `[n]` values and a shape."""

import torch
from torch import Tensor


def fill_empty_rows(
    indices: Tensor, values: Tensor, shape: Tensor, default: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give each empty row `default` as its first element, and order the elements by row.

    Returns:
        The new indices and values, which rows were empty, and where each old element went.
    """
    is_empty = torch.ones(shape.tolist()[0], dtype=torch.bool, device=shape.device)
    is_empty = is_empty.index_fill(0, indices[:, 0], False)
    added = torch.nn.functional.pad(is_empty.nonzero(), (0, indices.shape[1] - 1))
    joined = torch.cat([indices, added])
    places = torch.arange(joined.shape[0], device=shape.device)
    order = (joined[:, 0] * joined.shape[0] + places).argsort()
    filled = torch.cat([values, default.expand(added.shape[0])])
    return joined[order], filled[order], is_empty, order.argsort()[: indices.shape[0]]


def sparse_reshape(indices: Tensor, shape: Tensor, new_shape: Tensor) -> tuple[Tensor, Tensor]:
    """The indices in a new shape, and that shape with its -1 worked out."""
    rest = shape.prod() // new_shape.prod().abs().clamp(min=1)
    new_shape = torch.where(new_shape < 0, rest, new_shape)
    positions = (indices * _strides(shape)).sum(1, keepdim=True)
    return positions // _strides(new_shape) % new_shape, new_shape


def _strides(shape: Tensor) -> Tensor:
    return torch.stack([shape[axis + 1 :].prod() for axis in range(shape.shape[0])])
