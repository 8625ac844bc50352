"""Each op against TensorFlow's outputs and gradients, from tools/record/graph_ops.py."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers.archives import folders_in, unpacked
from tests.helpers.translations import compare_case, translate_case
from torchport import ops

ARCHIVE = "translation/ops.tar.xz"
NEWER = "translation/ops_tf2.tar.xz"
HARD = "translation/ops_hard.tar.xz"
VARIED = "translation/ops_varied.tar.xz"
CASES, NEWER_CASES, HARD_CASES = (
    [name.removesuffix(".pb") for name in folders_in(archive) if name.endswith(".pb")]
    for archive in (ARCHIVE, NEWER, HARD)
)
RANDOM = [name for name in CASES if name.startswith(("Random", "TruncatedNormal", "Multinomial"))]


@pytest.fixture(scope="module")
def cases():
    return unpacked(ARCHIVE)


@pytest.mark.parametrize("name", [name for name in CASES if name not in RANDOM])
def test_an_op_gives_tensorflows_outputs_and_gradients(cases, name):
    compare_case(cases / name)


@pytest.mark.parametrize("name", NEWER_CASES)
def test_a_newer_op_gives_tensorflows_outputs_and_gradients(name):
    compare_case(unpacked(NEWER) / name)


@pytest.mark.parametrize("name", HARD_CASES)
def test_an_op_gives_tensorflows_outputs_on_hard_inputs(name):
    compare_case(unpacked(HARD) / name)


@pytest.mark.parametrize(
    "edge",
    ["free", "ties", "masked", "zeros", "infinite", "no_rows", "below", "above", "*int[0-9]*"],
)
def test_the_ops_give_tensorflows_outputs_and_gradients_at_an_edge(edge):
    """tools/record/varied_ops.py says what each edge is."""
    files = sorted(unpacked(VARIED).glob(f"*-{edge}.pb"))
    assert files
    for file in files:
        try:
            compare_case(file.with_suffix(""))
        except Exception as error:
            error.add_note(f"in the case {file.stem}")
            raise


@pytest.mark.parametrize("labels", [[0, -1], [2, 0]])
def test_ctc_refuses_the_labels_that_tensorflow_refuses(labels):
    indices, lengths = torch.tensor([[0, 0], [0, 1]]), torch.tensor([4])
    with pytest.raises(ValueError, match="CTC labels must be from 0 to 1"):
        ops.ctc_loss(torch.zeros(4, 1, 3), indices, torch.tensor(labels), lengths)


@pytest.mark.parametrize("function", [ops.sqrt, ops.rsqrt, ops.reciprocal])
def test_a_root_has_second_derivatives(function):
    x = torch.tensor([0.5, 2.0, 3.0], dtype=torch.float64, requires_grad=True)
    gradient = torch.tensor([1.0, 0.0, -2.0], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(function, x, gradient)


@pytest.mark.parametrize("name", RANDOM)
def test_a_random_op_has_tensorflows_distribution(cases, name):
    module, inputs, recorded = translate_case(cases / name)
    torch.manual_seed(0)
    first, second, expected = module(*inputs), module(*inputs), torch.as_tensor(recorded["out_0"])
    assert (first.shape, first.dtype) == (expected.shape, expected.dtype)
    assert not first.equal(second)
    levels = np.quantile(expected.float(), np.linspace(0, 1, 11))
    shares = [[(x <= level).float().mean() for level in levels] for x in (first, expected)]
    # Two samples of 2,000 differ by more in one of a thousand draws.
    np.testing.assert_allclose(*shares, atol=0.06)


@pytest.mark.parametrize("index", [-1, 3])
@pytest.mark.parametrize("name", ["GatherV2-0", "GatherV2-2", "Gather-0", "GatherNd-0"])
def test_an_index_out_of_range_is_an_error_as_in_tensorflow(cases, name, index):
    module, (x, indices), _ = translate_case(cases / name)
    indices.view(-1)[-1] = index
    with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
        module(x, indices)


def test_truncated_noise_stays_within_two_deviations():
    assert 1.9 < ops.truncated_normal([10_000]).abs().max() <= 2


@pytest.fixture(scope="module")
def manual():
    return runpy.run_path(str(Path(__file__).parents[2] / "tools/list_ops.py"))


def test_the_manuals_list_is_current(manual):
    assert manual["PAGE"].read_text(encoding="utf-8") == manual["page"](), "run tools/list_ops.py"


def test_each_op_in_the_table_has_a_recorded_case(manual):
    families = manual["families"]()
    listed = {op for key in families.keys() - {"lists", "flow", "other"} for op in families[key]}
    unrecordable = {
        "BatchNormWithGlobalNormalization",
        "TopK",
    }  # TensorFlow 1.15 no longer runs them
    assert listed - {name.partition("-")[0] for name in CASES + NEWER_CASES} == unrecordable
    assert len(listed) >= 200


def test_the_sum_of_squares_has_the_plain_formulas_derivatives():
    tensors = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(2, 3), ()]
    ]
    frozen = torch.ones(2, dtype=torch.float64)

    def penalty(*own):
        return ops.sum_of_squares([*own, frozen])

    assert penalty(*tensors).item() == pytest.approx(
        sum(x.square().sum().item() for x in tensors) + 2
    )
    assert torch.autograd.gradcheck(penalty, tensors)
    assert torch.autograd.gradgradcheck(penalty, tensors)
