"""Inverses, linear systems, determinants and Cholesky factors, one column at a time.

ONNX cannot raise an error, so a matrix that torch would refuse gives NaN.
"""

import math

import torch
from torch import Tensor

from torchport.export.algorithms.basics import doubled, named_result, repeat, take
from torchport.nn.replacing import Replacements


def identity(like: Tensor, rows: int, columns: int) -> Tensor:
    """An identity matrix for each matrix of `like`."""
    ones = torch.arange(rows)[:, None] == torch.arange(columns)
    return ones.double().expand(*like.shape[:-2], rows, columns)


def _eliminate(matrix: Tensor) -> list[Tensor]:
    """Gauss-Jordan elimination of a matrix's leading square, with the largest pivots.

    Returns:
        The reduced matrix, and the sign and logarithm of the determinant as 1 by 1 matrices.
    """
    size = matrix.shape[-2]
    rows = torch.arange(size)[:, None]

    def step(k: Tensor, x: Tensor, sign: Tensor, log: Tensor) -> list[Tensor]:
        chosen = torch.where(rows >= k, take(x, -1, k).abs(), -1).argmax(-2, keepdim=True)
        row = x.gather(-2, chosen.expand(*chosen.shape[:-1], x.shape[-1]))
        x, pivot = torch.where(rows == chosen, take(x, -2, k), x), take(row, -1, k)
        row = row / torch.where(pivot == 0, 1, pivot)
        x = torch.where(rows == k, row, x - take(x, -1, k) * row)
        return [x, torch.where(chosen == k, sign, -sign) * pivot.sign(), log + pivot.abs().log()]

    one = identity(matrix, 1, 1)
    return repeat(step, [matrix, one, torch.zeros_like(one)], size)


def _slogdet(A: Tensor) -> tuple[Tensor, ...]:
    _, *parts = _eliminate(doubled(A))
    return named_result("slogdet", [x[..., 0, 0] for x in parts], A.dtype)


def _inverse(A: Tensor) -> Tensor:
    return _solve_matrix(A, identity(A, A.shape[-2], A.shape[-2]))


def _solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return _solve_matrix(A.mT, B.mT).mT
    if B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):
        return _solve_matrix(A, B[..., None])[..., 0]
    return _solve_matrix(A, B)


def _solve_matrix(a: Tensor, b: Tensor) -> Tensor:
    reduced, sign, _ = _eliminate(torch.cat([_batched(a, b), _batched(b, a)], -1))
    solution = reduced.index_select(-1, a.shape[-1] + torch.arange(b.shape[-1]))
    return torch.where(sign == 0, math.nan, solution).to(a.dtype)


def _solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    if not left:
        return _solve_triangular(input.mT, B.mT, upper=not upper, unitriangular=unitriangular).mT
    a, size = doubled(input), input.shape[-2]
    rows = torch.arange(size)[:, None]

    def substitute(index: Tensor, x: Tensor) -> list[Tensor]:
        k = -index + (size - 1) if upper else index
        column, row = take(a, -1, k), take(x, -2, k)
        row = row if unitriangular else row / take(column, -2, k)
        x = torch.where(rows < k if upper else rows > k, x - column * row, x)
        return [torch.where(rows == k, row, x)]

    return repeat(substitute, [_batched(B, a)], size)[0].to(input.dtype)


def _cholesky(input: Tensor, *, upper: bool = False) -> Tensor:
    size = input.shape[-2]
    rows, columns = torch.arange(size)[:, None], torch.arange(input.shape[-1])

    def step(k: Tensor, x: Tensor) -> list[Tensor]:
        column = take(x, -1, k)
        column = torch.where(rows >= k, column / take(column, -2, k).sqrt(), 0)
        return [torch.where(columns == k, column, x - column * column.mT)]

    (factor,) = repeat(step, [doubled(input.mT if upper else input)], size)
    return (factor.mT if upper else factor).to(input.dtype)


def _batched(x: Tensor, other: Tensor) -> Tensor:
    """`x` in float64, broadcast along the batch axes of `other`."""
    return doubled(x).expand(*torch.broadcast_shapes(x.shape[:-2], other.shape[:-2]), -1, -1)


ELIMINATION: Replacements = {
    torch.inverse: _inverse,
    Tensor.inverse: _inverse,
    torch.linalg.cholesky: _cholesky,
    torch.linalg.inv: _inverse,
    torch.linalg.slogdet: _slogdet,
    torch.linalg.solve: _solve,
    torch.linalg.solve_triangular: _solve_triangular,
}
