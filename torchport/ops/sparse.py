"""Sparse tensors, as TensorFlow holds them: `[n, rank]` indices, `[n]` values and a shape."""

import torch
from torch import Tensor


def fill_empty_rows(
    indices: Tensor, values: Tensor, shape: Tensor, default: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Put one element into each empty row of a sparse tensor, and sort the elements by row.

    Args:
        indices, values, shape: The sparse tensor.
        default: The value for the first position of each empty row.

    Returns:
        The new indices, the new values, which rows were empty, and each old element's new position.

    Example:
        >>> sparse = torch.tensor([[1, 0]]), torch.tensor([7]), torch.tensor([2, 1])
        >>> fill_empty_rows(*sparse, torch.tensor(-1))[1]
        tensor([-1,  7])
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
    """Reshape a sparse tensor. Its values stay as they are.

    Args:
        indices, shape: The sparse tensor's coordinates and dense shape.
        new_shape: The shape to give it. One size may be -1.

    Returns:
        The coordinates in the new shape, and that shape with its -1 resolved.

    Example:
        >>> sparse_reshape(torch.tensor([[1, 2]]), torch.tensor([2, 3]), torch.tensor([-1]))
        (tensor([[5]]), tensor([6]))
    """
    rest = shape.prod() // new_shape.prod().abs().clamp(min=1)
    new_shape = torch.where(new_shape < 0, rest, new_shape)
    positions = (indices * _strides(shape)).sum(1, keepdim=True)
    return positions // _strides(new_shape) % new_shape, new_shape


def _strides(shape: Tensor) -> Tensor:
    return torch.stack([shape[axis + 1 :].prod() for axis in range(shape.shape[0])])
