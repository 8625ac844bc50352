"""Decompositions whose vectors have the same signs on every device and in ONNX.

The mathematics leaves each vector's sign free, and TensorFlow's own differ between its kernels.
"""

import torch
from torch import Tensor

_SIZABLE = 0.78  # of the mean square; no simple pattern of entries lands on this


def eigh(x: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues and eigenvectors of symmetric matrices, as `tf.linalg.eigh` gives them.

    Args:
        x: `[..., n, n]`. Only the lower triangle is read.

    Returns:
        The eigenvalues in rising order, and the eigenvectors as columns. In each vector, the first
        entry that is not small is positive.

    Example:
        >>> eigh(torch.tensor([[2.0, 1.0], [1.0, 2.0]]))[1].sign().tolist()
        [[1.0, 1.0], [-1.0, 1.0]]
    """
    values, vectors = torch.linalg.eigh(x)
    return values, vectors / _signs(vectors)


def svd(x: Tensor, full_matrices: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """The singular value decomposition, in the order and layout of `tf.linalg.svd`.

    Args:
        x: `[..., m, n]`.
        full_matrices: Whether both matrices of vectors are square.

    Returns:
        The singular values in falling order, and the left and right vectors as columns. In each
        right vector, the first entry that is not small is positive.

    Example:
        >>> [part.tolist() for part in svd(torch.tensor([[-2.0]]))]
        [[2.0], [[-1.0]], [[1.0]]]
    """
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    right = right.mH if x.is_complex() else right.mT
    signs = _signs(right)
    left, right = left / signs, right / signs
    return (values, _completed(left), _completed(right)) if full_matrices else (values, left, right)


def _signs(vectors: Tensor) -> Tensor:
    squares = vectors.detach().abs() ** 2
    is_sizable = squares > _SIZABLE * squares.mean(-2, keepdim=True)
    is_first = is_sizable & (is_sizable.long().cumsum(-2) == 1)
    return torch.where(is_first, vectors.detach().sgn(), 0).sum(-2, keepdim=True)


def _completed(vectors: Tensor) -> Tensor:
    """Square matrices that begin with these columns. QR decides the others, which are free."""
    size, count = vectors.shape[-2:]
    columns = torch.arange(size, device=vectors.device)
    given = vectors.index_select(-1, torch.where(columns < count, columns, 0))
    return torch.where(columns < count, given, torch.linalg.qr(vectors.detach(), "complete").Q)
