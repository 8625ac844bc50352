"""Linear algebra and Fourier transforms."""

from functools import partial

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import as_tuple, is_constant, method, only_set
from torchport.translation.lowering.operands import number, sizes, static
from torchport.translation.lowering.table import Unsupported, lowers, template

template("Cholesky", "torch.linalg.cholesky({0})")
template("Cross", "torch.linalg.cross({0}, {1})")
template("MatrixDeterminant", "torch.linalg.det({0})")
template("LogMatrixDeterminant", "torch.linalg.slogdet({0})")
template("FFT", "torch.fft.fft({0})")
template("FFT2D", "torch.fft.fft2({0})")
template("FFT3D", "torch.fft.fftn({0}, dim=(-3, -2, -1))")
template("IFFT", "torch.fft.ifft({0})")
template("IFFT2D", "torch.fft.ifft2({0})")
template("IFFT3D", "torch.fft.ifftn({0}, dim=(-3, -2, -1))")


@lowers("MatMul", "SparseMatMul")
def multiply(op: Op, a: Value, b: Value) -> Code:
    left = code("{}.T", a) if op.attrs.get("transpose_a") else a
    return code("{} @ {}", left, code("{}.T", b) if op.attrs.get("transpose_b") else b)


@lowers("BatchMatMul")
def multiply_batches(op: Op, a: Value, b: Value) -> Code:
    return code("{} @ {}", _adjoint(op, "adj_x", a), _adjoint(op, "adj_y", b))


@lowers("SparseTensorDenseMatMul")
def multiply_sparse(op: Op, indices: Value, values: Value, shape: Value, dense: Value) -> Code:
    axis = int(op.attrs["adjoint_a"])
    places = method(indices, "flip", 1) if axis else indices
    rows = code("{}[{}]", sizes(shape), axis)
    return call("ops.sparse_matmul", places, values, rows, _adjoint(op, "adjoint_b", dense))


@lowers("Einsum")
def einsum(op: Op, *factors: Value) -> Code:
    return call("torch.einsum", op.attrs["equation"], *factors)


@lowers("Diag")
def diagonal_tensor(op: Op, x: Value) -> Code:
    if x.rank == 1:
        return call("torch.diag", x)
    return code("torch.diag({0}.flatten()).reshape({0}.shape * 2)", x)


@lowers("DiagPart")
def tensor_diagonal(op: Op, x: Value) -> Code:
    if x.rank == 2:
        return method(x, "diagonal")
    half = code("{0}.shape[: {0}.dim() // 2]", x)
    return code("{0}.reshape(math.prod({1}), -1).diagonal().reshape({1})", x, half)


@lowers("MatrixDiag", "MatrixDiagV2")
def diagonal_matrices(op: Op, x: Value, *settings: Value) -> Code:
    if settings and not all(map(is_constant, settings[1:], (-1, -1, 0))):
        raise Unsupported("it sets the matrix's size or padding")
    return call("torch.diag_embed", x, **_offset(settings))


@lowers("MatrixDiagPart", "MatrixDiagPartV2")
def matrix_diagonals(op: Op, x: Value, *settings: Value) -> Code:
    return method(x, "diagonal", **_offset(settings), dim1=-2, dim2=-1)


@lowers("MatrixSetDiag", "MatrixSetDiagV2")
def set_diagonals(op: Op, x: Value, diagonal: Value, *settings: Value) -> Code:
    return method(x, "diagonal_scatter", diagonal, **_offset(settings), dim1=-2, dim2=-1)


@lowers("MatrixBandPart")
def band_part(op: Op, x: Value, lower: Value, upper: Value) -> Code:
    if is_constant(lower, -1) and is_constant(upper, 0):
        return method(x, "tril")
    if is_constant(lower, 0) and is_constant(upper, -1):
        return method(x, "triu")
    return call("ops.band_part", x, number(lower), number(upper))


@lowers("MatrixInverse")
def invert(op: Op, x: Value) -> Code:
    return call("torch.linalg.inv", _adjoint(op, "adjoint", x))


@lowers("MatrixSolve")
def solve(op: Op, a: Value, b: Value) -> Code:
    return call("torch.linalg.solve", _adjoint(op, "adjoint", a), b)


@lowers("MatrixTriangularSolve")
def solve_triangular(op: Op, a: Value, b: Value) -> Code:
    upper = op.attrs["lower"] == op.attrs["adjoint"]
    return call("torch.linalg.solve_triangular", _adjoint(op, "adjoint", a), b, upper=upper)


@lowers("Svd")
def singular_values(op: Op, x: Value) -> Code | tuple[Code | None, ...]:
    if not op.attrs["compute_uv"]:
        return call("torch.linalg.svdvals", x), None, None
    return call("ops.svd", x, **only_set(full_matrices=op.attrs["full_matrices"]))


@lowers("Qr")
def orthogonalize(op: Op, x: Value) -> Code:
    return call("torch.linalg.qr", x, "complete" if op.attrs["full_matrices"] else "reduced")


@lowers("SelfAdjointEigV2")
def eigenvalues(op: Op, x: Value) -> Code:
    return call("ops.eigh", x)


def _real_transform(function: str, op: Op, x: Value, lengths: Value) -> Code:
    return call(function, x, s=as_tuple(sizes(lengths)))


lowers("RFFT", "RFFT2D", "RFFT3D")(partial(_real_transform, "torch.fft.rfftn"))
lowers("IRFFT", "IRFFT2D", "IRFFT3D")(partial(_real_transform, "torch.fft.irfftn"))


def _adjoint(op: Op, flag: str, x: Value) -> Value | Code:
    if not op.attrs.get(flag):
        return x
    return code("{}.mH" if x.dtype.startswith("complex") else "{}.mT", x)


def _offset(settings: tuple[Value, ...]) -> dict[str, int]:
    offset = static(settings[0]) if settings else 0
    offsets = set(offset) if isinstance(offset, list) else {offset}
    if len(offsets) > 1:
        raise Unsupported("it takes several diagonals at once")
    return only_set(offset=offsets.pop())
