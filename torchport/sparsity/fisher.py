"""The inverse of the empirical Fisher matrix `F = damp * I + sum(g gᵀ) / count`, kept in blocks.

Weights and gradients are flat here, and a block is a run of neighbours.
"""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

_CHUNK_VALUES = 2**24  # of the gradients that are worked on at once


class InverseFisher(Protocol):
    def diagonal(self) -> Tensor: ...

    def times(self, vector: Tensor) -> Tensor: ...


class BlockInverse:
    """Holds each block's inverse, which takes `block` values for each weight.

    Each gradient is worked in by the Sherman-Morrison formula, and need not be kept.
    """

    def __init__(self, size: int, block: int, damp: float, count: int, like: Tensor) -> None:
        self._size, self._block, self._count = size, block, count
        identity = torch.eye(block, dtype=like.dtype, device=like.device)
        self._inverses = (identity / damp).repeat(-(-size // block), 1, 1)

    def add(self, gradient: Tensor) -> None:
        column = self._columns(gradient)
        solved = self._inverses @ column
        solved /= (self._count + column.mT @ solved).sqrt()
        self._inverses.baddbmm_(solved, solved.mT, alpha=-1)

    def diagonal(self) -> Tensor:
        return self._inverses.diagonal(dim1=1, dim2=2).flatten()[: self._size]

    def diagonal_blocks(self, width: int) -> Tensor:
        """The squares of this width along the diagonal, as [squares, width, width]."""
        squares: Tensor = self._inverses.unflatten(2, (-1, width)).unflatten(1, (-1, width))
        return squares.diagonal(dim1=1, dim2=3).movedim(-1, 1).flatten(0, 1)[: self._size // width]

    def times(self, vector: Tensor) -> Tensor:
        return (self._inverses @ self._columns(vector)).flatten()[: self._size]

    def _columns(self, vector: Tensor) -> Tensor:
        padded = pad(vector.to(self._inverses), (0, -self._size % self._block))
        return padded.reshape(-1, self._block, 1)


class LowRankInverse:
    """Holds the gradients alone, which suits blocks that are longer than there are gradients.

    By Woodbury's identity, `F⁻¹ = (I - Gᵀ (count * damp * I + G Gᵀ)⁻¹ G) / damp`.
    """

    def __init__(
        self, gradients: Sequence[Tensor], block: int, damp: float, count: int, device: torch.device
    ) -> None:
        self._gradients, self._block, self._device = gradients, block, device
        self._damp, self._count = damp, count

    def diagonal(self) -> Tensor:
        parts = [1 - factor.square().sum(1).flatten() for _, factor in self._factors()]
        return torch.cat(parts)[: len(self._gradients[0])] / self._damp

    def times(self, vector: Tensor) -> Tensor:
        parts = []
        for span, factor in self._factors():
            column = self._in_blocks(vector[span])[..., None]
            parts.append((column - factor.mT @ (factor @ column)).flatten())
        return torch.cat(parts)[: len(vector)] / self._damp

    def _factors(self) -> Iterator[tuple[slice, Tensor]]:
        """For some blocks at a time, the `A` for which `F⁻¹ = (I - Aᵀ A) / damp`."""
        stride = self._block * max(1, _CHUNK_VALUES // (self._block * len(self._gradients)))
        for start in range(0, len(self._gradients[0]), stride):
            span = slice(start, start + stride)
            rows = torch.stack([self._in_blocks(g[span]) for g in self._gradients], 1)
            gram = rows @ rows.mT
            gram.diagonal(dim1=1, dim2=2).add_(self._count * self._damp)
            yield (
                span,
                torch.linalg.solve_triangular(torch.linalg.cholesky(gram), rows, upper=False),
            )

    def _in_blocks(self, vector: Tensor) -> Tensor:
        padded = pad(vector.to(self._device, torch.float64), (0, -len(vector) % self._block))
        return padded.reshape(-1, self._block)


def removal_costs(inverse: InverseFisher, weights: Tensor, width: int = 1) -> tuple[Tensor, Tensor]:
    """What the loss would rise by for each run of `width` weights, were that run zeroed.

    Returns:
        For each weight, its run's cost `wᵀ (F⁻¹)⁻¹ w / 2`, and its part of `(F⁻¹)⁻¹ w`, with the
        inverse cut down to that run. The others make up for it by moving by `-F⁻¹` times that part.
    """
    if width == 1:
        diagonal = inverse.diagonal()
        solved = weights.to(diagonal) / diagonal
        return weights.to(diagonal) * solved / 2, solved
    assert isinstance(inverse, BlockInverse)
    squares = inverse.diagonal_blocks(width)
    runs = weights.to(squares).reshape(-1, width)
    solved = torch.linalg.solve(squares, runs)
    return ((runs * solved).sum(1) / 2).repeat_interleave(width), solved.flatten()
