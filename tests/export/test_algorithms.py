"""Functions that ONNX has no operator for, exported at one size and run on harder inputs."""

import math
from functools import partial

import pytest
import torch
from torch import linalg, special
from torch.utils._pytree import tree_leaves

from tests.export.exported import export
from torchport import ops
from torchport.export import ExportError

pytestmark = pytest.mark.slow

EDGES = [0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan]
SQUARE = {0: "batch", 1: "size", 2: "size"}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return tree_leaves(self.function(*inputs))


@pytest.fixture
def exported(tmp_path):
    """Export a function. The result runs the file, and holds it to the function."""

    def write(function, examples, axes):
        names = [f"x{n}" for n in range(len(examples))]
        free = dict(zip(names, axes, strict=True))
        module = Calling(function)
        model = export(module, tmp_path, (examples,), free, dynamic_batch=False, input_names=names)

        def compare(*inputs, rtol=1e-9, atol=0):
            actual, expected = model.run(*inputs), module(inputs)
            torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)

        compare.run = model.run
        return compare

    torch.manual_seed(0)
    return write


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def numbers(*parts):
    return torch.cat([torch.as_tensor(part, dtype=torch.float64) for part in parts])


def powers(low, high, count=60):
    return torch.logspace(low, high, count, dtype=torch.float64)


def test_a_beam_search_prunes_as_the_eager_one_does(exported):
    decode = partial(ops.ctc_beam_decode, width=6, paths=2, merge_repeated=False)
    examples = [normal(5, 2, 4), torch.tensor([5, 3], dtype=torch.int32)]
    compare = exported(decode, examples, [{0: "time", 1: "batch", 2: "classes"}, {0: "batch"}])
    for time, batch, classes, scale in [
        (25, 200, 3, 1),
        (40, 30, 7, 2),
        (90, 3, 50, 5),
        (1, 1, 2, 1),
    ]:
        compare(scale * normal(time, batch, classes), torch.randint(1, time + 1, [batch]).int())
    impossible = normal(20, 9, 6).index_fill(2, torch.tensor([1]), -math.inf)
    compare(impossible, torch.full([9], 20).int())
    *_, shape, scores = compare.run(normal(4, 1, 3), torch.tensor([0]).int())
    assert (shape.tolist(), scores.tolist()) == ([1, 0], [[0, -math.inf]])


def test_the_ctc_loss_takes_ragged_batches(exported):
    def batch(time, counts):
        indices = (torch.arange(time) < torch.tensor(counts)[:, None]).nonzero()
        lengths = torch.randint(time // 2, time + 1, [len(counts)]).int()
        labels = torch.randint(3, [len(indices)]).int()
        return [20 * normal(time, len(counts), 4), indices, labels, lengths]

    axes = [{0: "time", 1: "batch"}, {0: "labels"}, {0: "labels"}, {0: "batch"}]
    compare = exported(ops.ctc_loss, batch(12, [2, 3]), axes)
    compare(*batch(300, [70, 0, 1, 33]))
    compare(*batch(8, [8, 7, 2]))  # labels that do not fit cost infinity
    compare(*batch(4, [0, 0]))


def test_elimination_finds_its_pivots(exported):
    def solutions(a, b):
        shifted = a + 3 * torch.eye(a.shape[1])
        triangular = [linalg.solve_triangular(shifted, b, upper=upper) for upper in (False, True)]
        return linalg.inv(a), linalg.solve(a, b), linalg.slogdet(a), triangular

    axes = [SQUARE, {0: "batch", 1: "size", 2: "columns"}]
    compare = exported(solutions, [normal(2, 4, 4), normal(2, 4, 3)], axes)
    for batch, size, columns in [(1, 1, 1), (3, 2, 9), (2, 60, 1)]:
        compare(normal(batch, size, size), normal(batch, size, columns), atol=1e-10)
    shuffled = torch.eye(7).double()[torch.randperm(7)][None]
    compare(shuffled + 1e-30 * normal(5, 7, 7), normal(5, 7, 2), atol=1e-12)
    inverse, solution, sign, log, *_ = compare.run(torch.ones(1, 3, 3).double(), normal(1, 3, 1))
    assert inverse.isnan().all()
    assert solution.isnan().all()
    assert (sign.item(), log.item()) == (0, -math.inf)


def test_the_options_of_linear_algebra_are_followed(exported):
    def variants(a, b):
        return (
            linalg.solve(a, b[:, 0]),
            linalg.solve(a[0], b.mT),
            linalg.solve(a, b, left=False),
            linalg.solve_triangular(a, b, upper=True, left=False, unitriangular=True),
            linalg.cholesky(a @ a.mT, upper=True),
            linalg.eigvalsh(a, "U"),
            linalg.qr(b, "r").R,
        )

    compare = exported(variants, [normal(2, 4, 4), normal(2, 3, 4)], [{0: "batch"}] * 2)
    compare(normal(5, 4, 4), normal(5, 3, 4), atol=1e-10)


def test_a_cholesky_factor_reads_only_the_lower_triangle(exported):
    def factor(x):
        return linalg.cholesky((x @ x.mT + torch.eye(x.shape[1]) * x[:, :1, :1].sign()).tril())

    compare = exported(factor, [normal(2, 3, 4).abs()], [[0, 1, 2]])
    compare(normal(3, 40, 5).abs(), atol=1e-12)
    compare(normal(1, 1, 1).abs())
    assert compare.run(torch.full((1, 3, 2), -0.1).double())[0].isnan().any()


def test_decompositions_have_torchs_signs_at_any_shape(exported):
    def factors(x):
        return linalg.qr(x), ops.svd(x, full_matrices=True)

    compare = exported(factors, [normal(2, 5, 3)], [[0, 1, 2]])
    for shape in [(1, 1, 1), (3, 2, 9), (3, 9, 2), (2, 1, 4), (2, 33, 33)]:
        compare(normal(*shape), atol=1e-10)
    compare(1e-200 * normal(2, 4, 3))
    for x in (torch.zeros(1, 4, 3), torch.ones(1, 3, 6), normal(1, 9, 2) @ normal(2, 7)):
        *_, values, left, right = (part[0] for part in compare.run(x.double()))
        count = len(values)
        torch.testing.assert_close(left[:, :count] * values @ right[:, :count].T, x[0].double())
        for vectors in (left, right):
            torch.testing.assert_close(vectors.T @ vectors, torch.eye(vectors.shape[1]).double())


def test_eigenvalues_may_be_negative_or_repeated(exported):
    compare = exported(ops.eigh, [normal(2, 3, 3)], [SQUARE])
    for x in (normal(1, 1, 1), normal(4, 2, 2), normal(2, 41, 41), numbers([[[0, 1], [1, 0]]])):
        compare(x, atol=1e-10)
    for scale in (1e-200, 1e200):  # their squares are out of range
        compare(scale * normal(2, 5, 5))
    for x in (torch.zeros(4, 4).double(), 1 - torch.eye(6).double()):
        values, vectors = (part[0] for part in compare.run(x[None]))
        torch.testing.assert_close(values, linalg.eigvalsh(x))
        torch.testing.assert_close(vectors * values @ vectors.T, x)
        torch.testing.assert_close(vectors.T @ vectors, torch.eye(len(x)).double())


def test_bessel_and_gamma_functions_hold_far_from_the_example(exported):
    def functions(x):
        bessel = special.i0e(x), special.i1e(x), special.i0(x), special.i1(x)
        return *bessel, x.lgamma(), x.digamma(), torch.polygamma(3, x)

    compare = exported(functions, [numbers([0.5, 2.5, 3])], [[0]])
    compare(numbers(powers(-30, 30), powers(0.1, 2.8), -powers(-2.9, 1.9), [0, 20, math.nan]))


def test_inverse_error_functions_hold_in_the_tails(exported):
    compare = exported(lambda x: (x.erfinv(), special.ndtri(x)), [numbers([0.1, 0.7])], [[0]])
    middle = torch.linspace(-1.1, 1.1, 200)
    compare(numbers(powers(-300, -1), 1 - powers(-6, -1), middle, EDGES))


def test_incomplete_gamma_functions_hold_for_large_arguments(exported):
    examples = [numbers([[0.5], [4]]), numbers([0.25, 3, 9])]
    compare = exported(lambda a, x: (a.igamma(x), a.igammac(x)), examples, [[0], [0]])
    a, x = (numbers(part, [0, -1, math.inf]) for part in (powers(-3, 6, 28), powers(-9, 6, 46)))
    compare(a[:, None], x, rtol=1e-7, atol=1e-300)
    huge = numbers([1e10, 1e20, 1e30])
    assert compare.run(huge[:, None], huge)[0].diagonal().isnan().all()


def test_zeta_holds_near_its_pole_and_below_zero(exported):
    compare = exported(special.zeta, [numbers([[2], [4]]), numbers([0.25, 3, 9])], [[0], [0]])
    orders = numbers(1 + powers(-6, 1.3, 20), [2, 3, 8, 1, 0.5])
    compare(orders[:, None], numbers(powers(-3, 7), [-0.3, -7.25, -300.125, -2, 0]))


@pytest.mark.parametrize(
    ("dtype", "integer"),
    [(torch.float16, torch.int16), (torch.float64, torch.int64)],
)
def test_the_bits_of_floats_are_exact(exported, dtype, integer):
    def functions(x, y):
        bits, parts = ops.bitcast(x, integer), ops.bitcast(x, torch.uint8)
        return bits, parts, ops.bitcast(bits, dtype), ops.bitcast(parts, dtype), x.nextafter(y)

    info = torch.finfo(dtype)
    drawn = torch.randint(256, [4000 * dtype.itemsize], dtype=torch.uint8).view(dtype)
    edges = numbers(EDGES, [info.max, info.tiny, info.tiny * info.eps, 2 - info.eps]).to(dtype)
    x = torch.cat([drawn[~drawn.isnan()], edges])
    compare = exported(functions, [x[:3], x[3:6]], [{0: "size"}] * 2)
    compare(x, x.flip(0), rtol=0)
    compare(*torch.cartesian_prod(edges, edges).T.contiguous(), rtol=0)


def test_complex_linear_algebra_is_refused(exported):
    with pytest.raises(ExportError, match="linear algebra on complex numbers"):
        exported(lambda x: linalg.inv(torch.complex(x, x.mT)).real, [normal(3, 3)], [[]])
