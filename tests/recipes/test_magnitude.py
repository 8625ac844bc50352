import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.recipes.helpers import Net, pruner, recipe
from torchport.recipes import load_recipe
from torchport.recipes.magnitude import MagnitudeRanker
from torchport.recipes.pruning import make_ranker
from torchport.sparsity.layouts import Layout
from torchport.sparsity.names import ParameterNames
from torchport.sparsity.ranking import lowest, lowest_by_sort
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.mapping.transforms import to_torch

TIED_TYPES = ["unstructured", "channel", "[1, 4]", "[4, 1]", "[-1, 1]"]


@pytest.fixture(scope="module")
def ties(fixtures):
    return {k: torch.from_numpy(v) for k, v in np.load(fixtures / "recipes/ties.npz").items()}


def rules(mask_type, side):
    return load_recipe(recipe(pruner(mask_type=mask_type)), side=side).pruners[0]


def pruned(layer, mask_type, side, sparsity=0.45, transform=None):
    layouts = {"weight": Layout.of("weight", layer, side, transform)}
    ranker = MagnitudeRanker(rules(mask_type, side), layouts)
    return dict(ranker.choose(["weight"], lambda _: layer.weight.data, sparsity))["weight"]


def holding(layer, weight):
    layer.weight.data.copy_(weight)
    return layer


@pytest.mark.parametrize("mask_type", [*TIED_TYPES, "filter"])
def test_ties_in_a_convolution_fall_as_in_tensorflow(ties, mask_type):
    layer = holding(nn.Conv2d(8, 4, (2, 3)), ties["conv"].permute(3, 2, 0, 1))
    expected = ties[f"conv {mask_type}"].permute(3, 2, 0, 1)
    assert torch.equal(pruned(layer, mask_type, "tensorflow"), ~expected)


@pytest.mark.parametrize("mask_type", [*TIED_TYPES, "filter"])
def test_a_depthwise_kernel_is_read_as_inputs_and_multiplier(ties, mask_type):
    def depthwise(kernel):
        return kernel.permute(2, 3, 0, 1).reshape(32, 1, 2, 3)

    layer = holding(nn.Conv2d(8, 32, (2, 3), groups=8), depthwise(ties["conv"]))
    assert torch.equal(
        pruned(layer, mask_type, "tensorflow"), ~depthwise(ties[f"conv {mask_type}"])
    )


@pytest.mark.parametrize("mask_type", TIED_TYPES)
@pytest.mark.parametrize("after_flatten", [False, True])
def test_ties_and_blocks_in_a_dense_layer_follow_tensorflows_rows(ties, mask_type, after_flatten):
    steps = [{"channels_first": [0, 4]}] * after_flatten + [{"permute": [1, 0]}]
    transform = {"shape": [24, 8], "steps": steps}
    layer = holding(nn.Linear(24, 8), to_torch(ties["dense"], transform))
    ours = pruned(layer, mask_type, "tensorflow", transform=transform if after_flatten else None)
    assert torch.equal(ours, ~to_torch(ties[f"dense {mask_type}"], transform))


@pytest.mark.parametrize("mask_type", TIED_TYPES[:4])
def test_parameters_cut_from_one_variable_are_ranked_as_one(ties, mask_type):
    layouts, weights, expected = {}, {}, {}
    for name, (start, stop) in {"b.weight": (8, 24), "a.weight": (0, 8)}.items():
        transform = {"shape": [24, 8], "steps": [{"slice": [0, start, stop]}, {"permute": [1, 0]}]}
        layouts[name] = Layout.of(name, nn.Linear(stop - start, 8), "tensorflow", transform)
        weights[name] = to_torch(ties["dense"], transform)
        expected[name] = ~to_torch(ties[f"dense {mask_type}"], transform)
    ranker = MagnitudeRanker(rules(mask_type, "tensorflow"), layouts, [list(layouts)])
    (pool,) = ranker.pools
    torch.testing.assert_close(dict(ranker.choose(pool, weights.get, 0.45)), expected)


@pytest.mark.parametrize(
    ("mask_type", "side", "block"),
    [
        ("unstructured", "pytorch", (1, 1, 1)),
        ("channel", "pytorch", (8, 1, 3)),
        ("filter", "pytorch", (1, 12, 3)),
        ("[1, 4]", "pytorch", (1, 4, 1)),
        ("[4, 1]", "pytorch", (4, 1, 1)),
        ("block4", "pytorch", (1, 4, 1)),
        ("[2, 2]", "pytorch", (2, 2, 1)),
        ("[2, 2]", "tensorflow", (2, 2, 1)),
    ],
)
def test_the_groups_with_the_lowest_mean_magnitude_go(mask_type, side, block):
    torch.manual_seed(0)
    layer = nn.Conv1d(12, 8, 3)
    means = nn.functional.avg_pool3d(layer.weight.abs()[None], block)[0]
    count = round(means.numel() * 0.45) + (side == "tensorflow")
    expected = means <= means.flatten().sort().values[count - 1]
    assert torch.equal(
        pruned(layer, mask_type, side), torch.kron(expected, torch.ones(block)).bool()
    )


def test_block4_scores_a_short_last_block_by_its_own_mean():
    layer = holding(nn.Linear(6, 1), torch.tensor([[2.0, 2, 2, 2, 3, 3]]))
    assert pruned(layer, "block4", "pytorch", 0.5).tolist() == [[True] * 4 + [False] * 2]


@pytest.mark.parametrize(
    ("layer", "mask_type", "side", "message"),
    [
        (nn.Linear(8, 10), "[1, 4]", "tensorflow", "do not divide the 10 outputs"),
        (nn.Linear(10, 8), "[1, 4]", "pytorch", "do not divide the 10 inputs"),
        (nn.Linear(8, 8), "filter", "tensorflow", "dense layer"),
        (nn.LayerNorm(8), "channel", "pytorch", "is a vector"),
    ],
)
def test_groups_that_do_not_fit_are_refused(layer, mask_type, side, message):
    with pytest.raises(ConfigError, match=f"<recipe>:2: .*{message}"):
        pruned(layer, mask_type, side)


@settings(deadline=None, max_examples=50, database=None)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=30), st.floats(0, 1))
def test_selection_and_sorting_take_the_same_weights(values, fraction):
    count = round(len(values) * fraction)
    first = sorted(range(len(values)), key=values.__getitem__)[:count]
    for method in (lowest, lowest_by_sort):
        chosen = method(torch.tensor(values, dtype=torch.float32), count)
        assert chosen.nonzero().flatten().tolist() == sorted(first)


def test_a_parameter_joined_from_several_variables_is_warned_of():
    names = ParameterNames(Net(), [{"gates/kernel": "fc.weight", "candidate/kernel": "fc.weight"}])
    with pytest.warns(TorchportWarning, match="fc.weight hold several TensorFlow variables"):
        make_ranker(rules("unstructured", "tensorflow"), names, {})
