import pytest
import torch
from torch import nn

import torchport
from tests.recipes.helpers import Net, Plain, fit, modifier, pruner, recipe, zeros
from torchport.recipes import RecipeCallback, load_recipe
from torchport.sparsity.names import ParameterNames
from torchport_compat.errors import ConfigError, TorchportWarning

TF_NAMES = {"net/a/kernel": "fc.weight", "net/a/bias": "fc.bias", "net/b/kernel": "out.weight"}


def selected(params, network=None, tf_names=None, side=None):
    loaded = load_recipe(recipe(pruner(params)), side=side)
    resolved = ParameterNames(network or Net(), [tf_names or {}]).resolve(loaded)
    return [pattern.text for pattern in resolved.pruners[0].params]


@pytest.mark.parametrize(
    ("params", "names"),
    [
        ("[net/b/kernel, net/a/kernel:0]", ["fc.weight", "out.weight"]),
        ("['re:net/a']", ["fc.weight", "fc.bias"]),
        ("['re:.*kernel:0']", ["fc.weight", "out.weight"]),
        ("[fc.weight]", ["fc.weight"]),
        ("[module.fc.weight, _orig_mod.out.weight]", ["fc.weight", "out.weight"]),
        ("['re:(?!.*bias)']", ["fc.weight", "out.weight"]),
        ("__ALL__", ["fc.weight", "out.weight"]),
        ("[__ALL_PRUNABLE__, fc.bias]", ["fc.weight", "fc.bias", "out.weight"]),
    ],
)
def test_names_of_either_framework_select_parameters(params, names):
    assert selected(params, tf_names=TF_NAMES) == names


def test_a_pattern_is_anchored_at_the_start():
    with pytest.raises(ConfigError, match="matches no parameter"):
        selected("['re:kernel']", tf_names=TF_NAMES)


def test_all_means_what_each_side_could_prune():
    network = nn.ModuleDict(
        {
            "embed": nn.Embedding(3, 2),
            "conv": nn.Conv2d(1, 1, 1),
            "norm": nn.BatchNorm2d(1),
            "up": nn.ConvTranspose2d(1, 1, 1),
            "cell": torchport.nn.LSTMCell(2, 2),
        }
    )
    cell = ["cell.kernel", "cell.recurrent_kernel"]
    assert selected("['re:.*']", network, side="tensorflow") == ["conv.weight", *cell]
    assert selected("__ALL_PRUNABLE__", network) == ["conv.weight", "up.weight", *cell]


def test_a_tied_weight_is_pruned_once_under_either_name():
    network = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    network[1].weight = network[0].weight
    assert selected("[1.weight]", network) == selected("__ALL__", network) == ["0.weight"]


def test_a_short_name_that_fits_two_networks_is_refused():
    with pytest.raises(ConfigError, match=r"could mean 'a.fc.weight' or 'b.fc.weight'"):
        selected("[fc.weight]", nn.ModuleDict({"a": Net(), "b": Net()}))


def test_every_unmatched_name_is_reported_with_its_line_before_training():
    module = Plain()
    before = module.net.fc.weight.clone()
    text = recipe(pruner("\n      - fc.weight\n      - net.fc.wieght\n      - re:conv.*"))
    with pytest.raises(ConfigError) as error:
        fit(module, RecipeCallback(text), max_steps=1)
    typo, pattern = str(error.value).splitlines()
    assert typo.startswith("<recipe>:5: 'net.fc.wieght' matches no parameter. Did you mean 'net.fc")
    assert pattern.startswith("<recipe>:6: 're:conv.*' matches no")
    assert torch.equal(module.net.fc.weight, before)


def test_trainable_params_need_not_match_unless_strict():
    loose = recipe(modifier("TrainableParams", params=["x"], trainable=False, params_strict=False))
    assert ParameterNames(Net()).resolve(load_recipe(loose)).modifiers == ()


def test_tensorflow_names_without_a_checkpoint_get_a_remedy_that_works():
    module, text = Plain(), recipe(pruner("[net/a/kernel]"))
    with pytest.raises(ConfigError, match=r"no TensorFlow checkpoint.*name_map"):
        fit(module, RecipeCallback(text), max_epochs=3)
    fit(module, RecipeCallback(text, name_map=TF_NAMES), max_epochs=3)
    assert zeros(module.net.fc.weight) == 73


def test_patterns_that_overlap_only_in_the_model_are_refused():
    loaded = load_recipe(recipe(pruner("['re:fc']"), pruner("[fc.weight]", start_epoch=2)))
    with pytest.raises(
        ConfigError, match=r"<recipe>:9: .*overlaps the one at <recipe>:2.*fc.weight"
    ):
        ParameterNames(Net()).resolve(loaded)


def test_a_pattern_cannot_hang(monkeypatch):
    monkeypatch.setattr("torchport_compat.patterns.MAX_SECONDS", 0.2)
    with pytest.raises(ConfigError, match=r"<recipe>:3: 're:\(a\|aa\)\+\$' takes too long"):
        selected("['re:(a|aa)+$']", nn.ModuleDict({"a" * 60: Net()}))


def test_names_match_under_torch_compile():
    module = Plain()
    module.net = torch.compile(module.net, backend="eager")
    callback = RecipeCallback(recipe(pruner("[fc.weight, 're:net.out.w']")))
    fit(module, callback, max_epochs=3)
    assert (zeros(module.net.fc.weight), zeros(module.net.out.weight)) == (72, 36)
    assert list(callback.masks) == ["net.fc.weight", "net.out.weight"]


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_a_computed_weight_that_stays_dense_is_named(norm):
    module = Plain()
    norm(module.net.out)
    with pytest.warns(TorchportWarning, match="<recipe>:3: __ALL_PRUNABLE__ leaves out net.out,"):
        fit(module, RecipeCallback(recipe(pruner("__ALL_PRUNABLE__"))), max_steps=1)


def test_a_dense_layer_that_is_tied_to_an_embedding_is_pruned():
    module, net = Plain(), Plain().net
    del module.net
    module.embedding, module.net = nn.Embedding(4, 12), net
    net.out.weight = module.embedding.weight
    fit(module, RecipeCallback(recipe(pruner("__ALL_PRUNABLE__"))), max_epochs=3)
    assert zeros(net.out.weight) == 36
