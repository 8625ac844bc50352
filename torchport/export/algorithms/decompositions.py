"""QR by Householder's reflections, and singular values and eigenvalues by Jacobi's rotations."""

import torch
from torch import Tensor

from torchport.export.algorithms.basics import (
    doubled,
    exact,
    named_result,
    repeat,
    repeat_while,
    take,
)
from torchport.export.algorithms.elimination import identity
from torchport.export.control_flow.markers import Spec, as_tensor, operator
from torchport.nn.replacing import Replacements

_MOST_SWEEPS = 60  # about ten are usual
_ORTHOGONAL = 1e-14  # a cosine below this is rounding
_NEGLIGIBLE = 1e-60  # and so is a product of columns, in a matrix whose largest entry is about 1


def _qr(A: Tensor, mode: str = "reduced") -> tuple[Tensor, ...]:
    (height, width), (matrix, scale) = A.shape[-2:], _scaled(A)
    q, r = _reflect(matrix, height if mode == "complete" else torch.sym_min(height, width))
    q = q.new_zeros(0) if mode == "r" else q
    return named_result("qr", [q, r * scale], A.dtype)


def _reflect(matrix: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The first `size` columns of Q and rows of R, with the signs that LAPACK gives them."""
    height, width = matrix.shape[-2:]
    rows, columns = torch.arange(height)[:, None], torch.arange(width)
    count = torch.sym_min(height, width)

    def reduce(k: Tensor, r: Tensor, normals: Tensor) -> list[Tensor]:
        column = torch.where(rows >= k, take(r, -1, k), 0)
        first, length = take(column, -2, k), _lengths(column)
        below = _lengths(torch.where(rows == k, 0, column))
        normal = torch.where(rows == k, first + torch.where(first < 0, -length, length), column)
        normal = torch.where(below == 0, 0, normal / _lengths(normal))
        return [_reflected(r, normal), torch.where(columns == k, normal, normals)]

    def expand(index: Tensor, q: Tensor) -> list[Tensor]:
        return [_reflected(q, take(normals, -1, -index + (count - 1)))]

    r, normals = repeat(reduce, [matrix, torch.zeros_like(matrix)], count)
    (q,) = repeat(expand, [identity(matrix, height, size)], count)
    return q, torch.where(rows <= columns, r, 0).index_select(-2, torch.arange(size))


def _reflected(x: Tensor, normal: Tensor) -> Tensor:
    return x - 2 * normal * _products(normal, x)


def _eigh(input: Tensor, UPLO: str = "L") -> tuple[Tensor, ...]:
    half, size = doubled(input if UPLO.upper() == "L" else input.mT), input.shape[-1]
    is_lower = torch.arange(size)[:, None] >= torch.arange(size)
    matrix, scale = _scaled(torch.where(is_lower, half, half.mT))
    # With every eigenvalue made positive, the singular vectors are the eigenvectors.
    shift = 2 * _lengths(_lengths(matrix).mT)
    vectors = _rotation(matrix + shift * identity(matrix, size, size))
    values, order = _products(vectors, matrix @ vectors).sort()
    parts = (values * scale)[..., 0, :], vectors.gather(-1, order.expand_as(vectors))
    return named_result("eigh", parts, input.dtype)


def _svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> tuple[Tensor, ...]:
    height, width = A.shape[-2:]
    long, short = torch.sym_max(height, width), torch.sym_min(height, width)
    # A trace may not know which side is longer, so the choice is made among the entries.
    is_tall, (matrix, scale) = as_tensor(height) >= as_tensor(width), _scaled(A)
    entries = torch.where(is_tall, matrix.flatten(-2), matrix.mT.flatten(-2))
    tall = _reshaped(entries, [*A.shape[:-2], long, short])

    right = _rotation(tall)
    values, order = _lengths(tall @ right).sort(descending=True)
    right = right.gather(-1, order.expand_as(right))
    left = _orthonormal(tall @ right, short)

    both = torch.cat([left, right], -2)
    u = both.index_select(-2, torch.arange(height) + (~is_tall).long() * long)
    v = both.index_select(-2, torch.arange(width) + is_tall.long() * long)
    u, v = (_orthonormal(u, height), _orthonormal(v, width)) if full_matrices else (u, v)
    return named_result("svd", [u, (values * scale)[..., 0, :], v.mT], A.dtype)


def _scaled(x: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices divided by their largest entries, so that squares stay in range, and those."""
    matrix = doubled(x)
    largest = matrix.abs().amax((-2, -1), keepdim=True)
    return matrix / torch.where(largest == 0, 1, largest), largest


def _orthonormal(x: Tensor, size: int) -> Tensor:
    """Orthogonal columns at length 1. Any that are 0 or missing get a new direction."""
    q, r = _reflect(x, size)
    diagonal = _products(r.mT, identity(x, x.shape[-1], size))
    return torch.where(diagonal < 0, -q, q)


def _rotation(matrix: Tensor) -> Tensor:
    """An orthogonal matrix whose product with `matrix` has orthogonal columns."""
    size = matrix.shape[-1]
    columns = torch.arange(size)

    def rotate(turn: Tensor, x: Tensor, vectors: Tensor, moved: Tensor) -> list[Tensor]:
        # Each column turns with one partner, and meets every other in the course of a sweep.
        partners = (turn - columns) % as_tensor(size)
        others, squares = x.index_select(-1, partners), _products(x, x)
        cross, other_squares = _products(x, others), squares.index_select(-1, partners)
        rounding = (exact(_ORTHOGONAL) * (squares * other_squares).sqrt()).maximum(
            exact(_NEGLIGIBLE)
        )
        moves = (cross.abs() > rounding) & (partners != columns)
        gap = other_squares - squares
        tangent = 2 * cross / (gap.abs() + (gap * gap + 4 * cross * cross).sqrt())
        is_first = (gap > 0) | ((gap == 0) & (columns < partners))
        tangent = torch.where(moves, torch.where(is_first, tangent, -tangent), 0)
        secant = (1 + tangent * tangent).sqrt()
        vectors = vectors - tangent * vectors.index_select(-1, partners)
        return [(x - tangent * others) / secant, vectors / secant, moved | moves]

    def sweep(_: Tensor, x: Tensor, vectors: Tensor) -> list[Tensor]:
        x, vectors, moved = repeat(rotate, [x, vectors, identity(x, 1, size) < 0], size)
        return [moved, x, vectors]

    return repeat_while(sweep, [matrix, identity(matrix, size, size)], _MOST_SWEEPS)[1]


def _products(a: Tensor, b: Tensor) -> Tensor:
    """The dot product of each pair of columns, as a row."""
    return (a * b).sum(-2, keepdim=True)


def _lengths(x: Tensor) -> Tensor:
    return _products(x, x).sqrt()


def _reshaped(x: Tensor, shape: list[int]) -> Tensor:
    """A reshape that the trace need not prove possible."""
    sizes = torch.stack([as_tensor(size) for size in shape])
    return operator("Reshape", [x, sizes], [Spec(x.dtype, shape)])[0]


DECOMPOSITIONS: Replacements = {
    torch.linalg.eigh: _eigh,
    torch.linalg.eigvalsh: lambda *args, **options: _eigh(*args, **options)[0],
    torch.linalg.qr: _qr,
    torch.linalg.svd: _svd,
    torch.linalg.svdvals: lambda A: _svd(A, full_matrices=False)[1],
}
