import copy
import pickle

import pytest
import safetensors.torch
import torch
from lightning.pytorch.callbacks import StochasticWeightAveraging
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchport
from tests.contract.entries import models
from tests.helpers.callbacks import Losses
from tests.helpers.trainers import make_trainer
from tests.recipes.compression import Front, Student, front, loader, trained
from tests.recipes.helpers import modifier, pruner, recipe, zeros
from tools.record._compression_cases import CASES, Convolutional, Dense, Textual, batches, build
from torchport import demo
from torchport.quantization import restore_quantizers
from torchport.quantization.layers import quantizers_in
from torchport.quantization.rounding import Grid
from torchport.recipes import RecipeCallback, load_recipe
from torchport_compat.errors import CheckpointError, ConfigError, TorchportWarning
from torchport_compat.recipes.quantization import Precision

IMAGES = batches(Convolutional)[0][0]
LEGACY = CASES["legacy"]._replace(network=Convolutional)


def quantizing(**keys):
    return recipe(modifier("Quantization", **{"start_epoch": 0} | keys))


def quantized(net, kind=Convolutional, **keys):
    return trained(quantizing(**keys), net, loader(kind)).eval()


def rounded(net):
    return [name.replace(".quantization", "") for name in quantizers_in(net)]


class Residual(nn.Module):
    """Registered as torchvision's blocks are, with one ReLU that also follows the addition."""

    def __init__(self, relu_follows):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(True)
        self.relu_follows = relu_follows

    def forward(self, x):
        y = self.norm(self.conv(x))
        y = self.relu(y) if self.relu_follows else y
        self.inner = y.detach().clone()
        y += x
        return self.relu(y).flatten(1)


@pytest.mark.parametrize("relu_follows", [True, False])
def test_a_relu_that_is_used_elsewhere_stays_and_the_block_ends_where_its_values_do(relu_follows):
    torch.manual_seed(0)
    net = quantized(Residual(relu_follows))
    output, grid = net(IMAGES), net.conv.quantization.outputs.grid
    assert torch.equal(net.inner, grid.round(net.inner))
    assert (net.inner.min() < 0) != relu_follows
    assert torch.equal(output, (net.inner + IMAGES).relu().flatten(1))


def test_names_stay_and_pruned_weights_are_rounded_to_zero():
    text = recipe(
        pruner("__ALL_PRUNABLE__", end_epoch=1),
        modifier("Quantization", start_epoch=1, scheme="{weights: {symmetric: false}}"),
    )
    net = trained(text, build(Convolutional), loader(Convolutional), epochs=3)
    assert list(dict(net.named_parameters())) == list(dict(Convolutional().named_parameters()))
    layer = net.head[1]
    assert zeros(layer.weight) == 96
    assert not layer.quantization.weights(layer.weight)[layer.weight == 0].any()


def test_copies_and_saved_weights_compute_the_same(tmp_path):
    net = trained(LEGACY.recipe, build(Convolutional), loader(Convolutional), 5)
    safetensors.torch.save_file(net.state_dict(), tmp_path / "weights")
    saved, loaded = safetensors.torch.load_file(tmp_path / "weights"), Convolutional()
    with pytest.raises(RuntimeError, match="quantization"):  # and never silently float
        loaded.load_state_dict(saved)
    restore_quantizers(loaded, saved)
    loaded.load_state_dict(saved)
    copies = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), loaded]
    expected = net.eval()(IMAGES)
    nn.init.zeros_(net.stem[1].weight)
    assert net(IMAGES).isfinite().all()
    for other in copies:
        assert torch.equal(other.train()(IMAGES), expected)  # its norms are frozen


def test_a_front_end_takes_its_quantizers_from_whatever_it_loads(tmp_path):
    case, data = LEGACY, batches(Convolutional)
    estimator = torchport.Estimator(front(case), tmp_path).train(data, max_steps=8)
    fresh = torchport.Estimator(Front(Convolutional()), tmp_path)
    assert fresh.evaluate(data) == estimator.evaluate(data)
    module = Front.load_from_checkpoint(
        estimator.latest_checkpoint(), model=Convolutional(), optimizer="Adam"
    )
    assert torch.equal(module.eval()(IMAGES), estimator.module.eval()(IMAGES))
    module.load_state_dict(front(case).state_dict())
    assert not rounded(module)
    assert torch.equal(module(IMAGES), build(Convolutional).eval()(IMAGES))


def test_damaged_settings_are_refused():
    saved = quantized(Dense(), Dense).state_dict()
    saved["fc.quantization._extra_state"] //= 2
    with pytest.raises(CheckpointError, match="settings are damaged"):
        restore_quantizers(Dense(), saved)


def test_torchports_layers_are_quantized_like_torchs():
    tf = torchport.nn
    ours = nn.Sequential(
        tf.Conv2d(2, 3, 3, padding="same"), tf.BatchNorm2d(3), nn.ReLU(), nn.Flatten(),
        tf.Dense(108, 4),
    )  # fmt: skip
    stock = nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3, 1e-3, 0.01), nn.ReLU(), nn.Flatten(),
        nn.Linear(108, 4),
    )  # fmt: skip
    stock.load_state_dict(ours.state_dict())
    outputs = [quantized(net, freeze_bn_stats_epoch=0.5)(IMAGES) for net in (ours, stock)]
    assert len(rounded(ours)) == 6
    torch.testing.assert_close(*outputs)


def test_a_network_in_evaluation_mode_is_still_quantized():
    with pytest.warns(UserWarning, match="eval mode"):
        net = quantized(Dense().eval(), Dense)
    assert all(quantizer.has_range for quantizer in quantizers_in(net).values())


def test_observers_that_freeze_at_the_start_still_see_one_batch():
    net = quantized(Dense(), Dense, disable_quantization_observer_epoch=0)
    assert net.fc.quantization.inputs.high == batches(Dense)[0][0].max()


def test_compiled_code_notices_the_start():
    runs = []
    for config in ({}, {"compile": {"backend": "eager"}}):
        runs.append(Losses())
        module = front(LEGACY._replace(network=Dense), quantizing(start_epoch=0.5, weight_bits=3))
        torchport.Estimator(module, config=config).train(batches(Dense), runs[-1:], max_steps=6)
    assert runs[0].values == pytest.approx(runs[1].values, rel=1e-6)


def test_mixed_precision_trains():
    module = Student(build(Convolutional))
    fitting = make_trainer(RecipeCallback(quantizing()), max_epochs=1, precision="bf16-mixed")
    fitting.fit(module, loader(Convolutional))
    assert all(value.isfinite().all() for value in module.state_dict().values())


@pytest.mark.parametrize("name", ["head", "net.head", "module.head"])
def test_layers_go_by_the_networks_names_or_the_modules(name):
    assert rounded(quantized(Convolutional(), submodules=[name]))[0] == "head.1.inputs"


def test_two_modifiers_share_out_the_layers():
    text = recipe(
        modifier("Quantization", submodules=["encoder.0"], weight_bits=4),
        modifier("Quantization", submodules=["embeddings.0", "classifier"]),
    )
    net = trained(text, Textual(), loader(Textual))
    assert [
        net.get_submodule(n).quantization.weights.grid.most for n in ("encoder.0", "classifier")
    ] == [7, 127]
    assert rounded(net.embeddings) == ["0.weights", "0.outputs"]
    assert not net.embeddings[0].quantization.scheme.weight.symmetric


def test_weights_that_stay_float_are_named():
    net = Dense()
    net.cell = nn.GRUCell(2, 2)
    with pytest.warns(TorchportWarning, match="cell.weight_ih, net.cell.weight_hh will stay float"):
        quantized(net, Dense)


def test_a_layer_that_never_runs_is_named_and_is_no_divergence(tmp_path):
    net = Dense()
    net.spare = nn.Linear(2, 2)
    estimator = torchport.Estimator(Front(net, recipe_path=quantizing()), tmp_path)
    with pytest.warns(TorchportWarning, match=": spare.weight stayed float"):
        estimator.train(batches(Dense), steps=2)
    assert estimator.latest_checkpoint().name == "torchport-2.ckpt"


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (quantizing(submodules=["outs"], start_epoch=9), {}, "'outs' matches no layer"),
        (quantizing(ignore=["Conv2d"]), {}, "'Conv2d' matches no layer.*strict: false"),
        (quantizing(ignore=["Linear"]), {}, "quantizes no layer"),
        (quantizing(scheme_overrides={"Dense": "default"}), {}, "holds other layers"),
        (quantizing() + modifier("Quantization", strict=1), {}, "quantizes 'net.fc' too"),
        (quantizing(), {"swa": True}, "StochasticWeightAveraging would average"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(text, options, message):
    more = [StochasticWeightAveraging(0.1)] if options.pop("swa", False) else []
    fitting = make_trainer(RecipeCallback(text), *more, max_epochs=1, **options)
    with pytest.raises(ConfigError, match=message):
        fitting.fit(Student(Dense()), loader(Dense))
    assert fitting.global_step == 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"end_epoch": 3}, "cannot end"),
        ({"start_epoch": 2, "freeze_bn_stats_epoch": 1}, "before start_epoch"),
        ({"submodules": ["a"], "ignore": ["b"]}, "submodules belongs to the legacy form"),
        ({"model_fuse_fn_name": "fuse_model"}, "model_fuse_fn_name must be"),
        ({"weight_bits": 16}, "weight_bits must be a whole number from 2 to 8"),
        ({"weight_qconfig_kwargs": {"eps": 1}}, "has no key 'eps'"),
        ({"scheme": {"input_activations": {"strategy": "channel"}}}, "strategy must be 'tensor'"),
        ({"scheme": "openvino"}, "scheme must be default, deepsparse"),
    ],
)
def test_options_that_are_not_implemented_are_refused_by_name(keys, message):
    with pytest.raises(ConfigError, match=rf"<recipe>:\d+: .*{message}"):
        load_recipe(quantizing(**keys))


def test_the_form_is_stated_and_can_be_chosen(cli, tmp_path):
    (source := tmp_path / "recipe.yaml").write_text(
        quantizing(start_epoch=1, freeze_bn_stats_epoch=2)
    )
    _, out, _ = cli("recipe", "show", source, "--plot", tmp_path / "plot.svg")
    assert "in the legacy form (the default" in out
    assert "quantized: from step 101\nnorms frozen: from step 201" in out
    assert "norms frozen" in (tmp_path / "plot.svg").read_text()
    _, out, err = cli("recipe", "convert", source, "--quantization-form", "scheme")
    assert "in the scheme form (it was asked for)" in err
    assert out.startswith("torchport_recipe: 2\n")
    for text in (out, quantizing(strict=True)):
        with pytest.raises(ConfigError, match="scheme form"):
            load_recipe(text, quantization_form="legacy")


def test_torchs_kernels_and_the_arithmetic_agree_in_values_and_gradients():
    x = torch.randn(4, 1000, generator=torch.Generator().manual_seed(0))
    for low, high in [(x.min(), x.max() / 2), (x.amin(1) / 2, x.amax(1))]:
        grid = Grid.covering(low, high, Precision(bits=5))
        assert torch.equal(grid.decode(grid.encode(x)), grid.round(x))
        single, double = (
            torch.autograd.grad(grid.round(y).sum(), y)[0]
            for y in (x.clone().requires_grad_(), x.double().requires_grad_())
        )
        assert torch.equal(single.double(), double)
        assert 0 < zeros(single) < 1000


def test_a_translated_model_is_quantized_and_exports(tmp_path):
    net = torchport.load_tf_model(demo.copy_run(tmp_path)).train()
    x, y = map(torch.from_numpy, demo.load_digits())
    x = x[..., None]
    trained(quantizing(), net, DataLoader(TensorDataset(x[:100], y[:100]), 50))
    report = torchport.export_onnx(net, tmp_path / "model.onnx", (x[:8],))
    assert report.quantized == 3
    assert (net.eval()(x).argmax(1) == y).float().mean() > 0.9


@pytest.mark.parametrize("entry", models.ENTRIES, ids=lambda entry: entry.name)
def test_the_base_classes_save_and_load_their_quantizers(entry, tmp_path):
    module, fresh = entry.module(), entry.module()
    torchport.Estimator(module).train(entry.input_fn(), [RecipeCallback(quantizing())], steps=2)
    fresh.load(module.save(tmp_path / "saved"))
    assert len(rounded(fresh)) == 7
    torch.testing.assert_close(fresh.state_dict(), module.state_dict(), rtol=0, atol=0)
