import ast
import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import torchport
from tests.helpers.process import process_state
from tests.migrate import verify_ports
from torchport.migrate import record_outputs
from torchport.migrate.verification import recorded_arguments
from torchport_compat.errors import ConfigError

RECORDED = Path(__file__).parents[1] / "fixtures/verify"
CONVNET = RECORDED / "convnet.npz"


def loaded(module, name):
    inputs = recorded_arguments(module, RECORDED / f"{name}.npz")
    torchport.load_tf_checkpoint(module, RECORDED / name, example_inputs=inputs)
    return module


@pytest.fixture(scope="module")
def _convnet():
    return loaded(verify_ports.ConvNet(), "convnet")


@pytest.fixture
def net(_convnet):
    return copy.deepcopy(_convnet)


class Returns(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, x):
        return self.value


def compare(expected, actual, **options):
    recording = {"x": np.zeros((1, 1, 1)), "y": np.array(expected)}
    return torchport.verify(Returns(torch.tensor(actual)), recording, **options)


def test_a_correct_port_passes_layer_by_layer_and_is_left_as_it_was(net):
    before = copy.deepcopy(net.state_dict())
    report = torchport.verify(net, CONVNET)
    assert report
    assert report.max_difference < 1e-5
    assert [(row.partner, row.status) for row in report.comparisons] == [
        (partner, "ok")
        for partner in ("conv1", "act", "conv2", "norm", "relu() in forward", "pool", "fc")
    ]
    assert "channels first" in str(report)
    assert all(layer.training and not layer._forward_hooks for layer in net.modules())
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


def test_a_recording_of_the_same_graph_by_tensorflow_2(net):
    recording = str(RECORDED / "convnet_tf2.npz")
    with pytest.raises(ConfigError, match=r"probabilities.*outputs="):
        torchport.verify(net, recording)
    assert torchport.verify(net, recording, outputs=["fc/BiasAdd"])
    report = torchport.verify(net, recording, outputs=["probabilities"])
    assert "applies softmax" in report.cause


def test_inputs_and_outputs_pair_by_name():
    report = torchport.verify(loaded(verify_ports.Tagger(), "tagger"), RECORDED / "tagger.npz")
    assert [row.status for row in report.comparisons] == ["ok"] * 4


def test_a_keras_saved_model_with_outputs_in_another_order():
    net, recording = loaded(verify_ports.TwoHeads(), "keras"), RECORDED / "keras.npz"
    assert "matches the module's output '1'" in torchport.verify(net, recording).cause
    for outputs in (["mean", "gate"], {"gate": 1, "mean": 0}):
        report = torchport.verify(net, recording, outputs=outputs)
        assert [row.status for row in report.comparisons] == ["ok"] * 7
    net.norm.eps = 1e-5
    report = torchport.verify(net, recording, outputs=["mean", "gate"])
    assert (report.first_divergence.partner, "epsilon" in report.cause) == ("norm", True)


def stock_conv(net, padding):
    layer = nn.Conv2d(3, 4, 3, stride=2, padding=padding)
    layer.load_state_dict(net.conv2.state_dict())
    net.conv2 = layer


@pytest.mark.parametrize(
    ("slip", "tensor", "partner", "cause"),
    [
        (lambda net: stock_conv(net, 1), "conv2/BiasAdd", "conv2", "SAME padding"),
        (lambda net: stock_conv(net, 0), "conv2/BiasAdd", "conv2", "SAME against VALID"),
        (lambda net: setattr(net.norm, "eps", 1e-5), "norm/cond/Merge", "norm", "epsilon is 0.001"),
        (lambda net: net.norm.reset_running_stats(), "norm/cond/Merge", "norm", "statistics"),
        (lambda net: setattr(net, "pool", nn.AvgPool2d(3, 1, 1)), "pool/AvgPool", "pool", "border"),
        (lambda net: setattr(net, "act", nn.Identity()), "conv1/Relu", None, "applies ReLU"),
        (
            lambda net: setattr(net, "flatten", torchport.nn.Flatten()),
            "fc/BiasAdd",
            "fc",
            "flatten",
        ),
        (lambda net: net.fc.bias.data.zero_(), "fc/BiasAdd", "fc", "bias"),
        (lambda net: net.conv1.reset_parameters(), "conv1/BiasAdd", "conv1", None),
        (lambda net: net.conv2.bias.data[0].fill_(torch.nan), "conv2/BiasAdd", "conv2", "NaN"),
    ],
)
def test_the_first_divergence_and_its_cause(net, slip, tensor, partner, cause):
    torch.manual_seed(0)
    slip(net)
    net.fc.register_forward_pre_hook(lambda _, x: nn.functional.pad(x[0], (0, 64 - x[0].shape[1])))
    report = torchport.verify(net, CONVNET)
    assert not report.passed
    assert report.first_divergence.name == tensor
    assert partner in (None, report.first_divergence.partner)
    assert cause in report.cause if cause else report.cause is None
    assert f"First to differ: {tensor}" in str(report)


def test_a_missing_forget_bias_is_suspected():
    net = loaded(verify_ports.Tagger(), "tagger")
    net.rnn.bias_ih_l0.data[4:8] -= 1
    report = torchport.verify(net, RECORDED / "tagger.npz")
    assert (report.first_divergence.partner, "forget bias" in report.cause) == ("rnn", True)


@pytest.mark.parametrize(
    ("slip", "cause"),
    [
        (lambda y: 8 * y, "8 times"),
        (lambda y: y.softmax(-1), "The module applies softmax"),
        (lambda y: y.flip(-1), "another order"),
        (lambda y: torch.where(y < 0, y / 20, y), "slope"),
        (lambda y: y[..., None], "nothing is broadcast"),
    ],
)
def test_causes_told_from_the_values_alone(slip, cause):
    expected = np.load(CONVNET)["output/fc/BiasAdd"]
    assert cause in compare(expected, slip(torch.tensor(expected)).tolist()).cause


def test_no_cause_is_made_up_for_unrelated_values():
    expected, actual = np.random.default_rng(0).normal(size=(2, 8, 5))
    report = compare(expected, actual.tolist())
    assert (report.passed, report.cause) == (False, None)


def test_a_cause_is_named_only_if_mending_it_helps():
    recording = {"x": [[[0.0, 1.0]]], "y": [[[0, 0.5, 1, 1]]]}
    resize = nn.Sequential(nn.Upsample(4, mode="linear"))
    assert "Resize" in torchport.verify(resize, recording, channels_first=False).cause
    recording["y"] = [[[0, 0.6, 0.9, 1]]]
    assert "Resize" not in str(torchport.verify(resize, recording, channels_first=False))


def test_only_layers_that_the_recorder_chose_may_be_skipped(net):
    arrays = dict(np.load(CONVNET))
    arrays["layer/conv2/BiasAdd"] += 1
    assert torchport.verify(net, arrays).comparisons[2].status == "skipped"
    arrays = dict(np.load(RECORDED / "convnet_tf2.npz"))  # where the user asked for this one
    arrays["layer/conv2/BiasAdd"] += 1
    assert not torchport.verify(net, arrays, outputs=["fc/BiasAdd"])


def test_a_recording_by_hand_with_named_layers(net):
    stored = np.load(CONVNET)
    arrays = {"x": stored["input/image"], "y": stored["output/fc/BiasAdd"]}
    arrays |= {"pool": stored["layer/pool/AvgPool"], "hidden": stored["layer/conv1/Relu"]}
    report = torchport.verify(net, arrays, layers={"hidden": "act"})
    assert [row.status for row in report.comparisons] == ["ok"] * 3
    assert (
        torchport.verify(net, arrays, layers={"hidden": "conv1"}).first_divergence.name == "hidden"
    )
    with pytest.raises(ConfigError, match="Did you mean 'conv1'"):
        torchport.verify(net, arrays, layers={"hidden": "conv_1"})


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ([np.nan, 1], [np.nan, 1]),
        ([0.0, 1], [np.nan, 1]),
        ([np.inf], [np.inf]),
        ([np.inf, 1], [-np.inf, 1]),
        ([1.0, 1], [[1.0], [1]]),
        ([1.0, 1], [1.0]),
        (np.ones((1, 2, 3)), np.ones((1, 4, 2))),
        ([], []),
        (["a"], [1.0]),
        ([100_000], [100_001]),
    ],
)
def test_what_never_passes(expected, actual):
    report = compare(expected, actual, tolerance=1e30)
    assert not report
    assert "FAILED" in str(report)


@pytest.mark.parametrize(
    ("expected", "actual", "passes"),
    [
        ([0.0, 5], [9e-5, 5], True),
        ([0.0, 5], [2e-4, 5], False),
        ([1000.0], [1000.05], True),
        ([-1e9, 0.5], [-1e9, 0.6], False),
        ([1e-6, 2e-6], [2e-6, 1e-6], False),
        ([-np.inf, 1], [-np.inf, 1], True),
        (2.0, 2.0, True),
    ],
)
def test_the_tolerance_follows_the_scale(expected, actual, passes):
    assert compare(expected, actual).passed is passes


@pytest.mark.parametrize("tolerance", [float("nan"), float("inf"), -1])
def test_a_tolerance_must_mean_something(tolerance):
    with pytest.raises(ConfigError, match="tolerance"):
        compare([1.0], [1.0], tolerance=tolerance)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "holds nothing"),
        ({"x": np.ones((1, 2))}, "no recorded output"),
        ({"x": np.ones((1, 3)), "y": 1}, "fails on the recorded inputs"),
        ({"x": np.array([{}]), "y": 1}, "not a usable .npz"),
        ({"manifest": json.dumps({"version": 2})}, "Upgrade"),
        ({"manifest": "[]"}, "manifest is damaged"),
    ],
)
def test_unusable_recordings(tmp_path, arrays, message):
    np.savez(tmp_path / "recording.npz", **arrays)
    with pytest.raises(ConfigError, match=message):
        torchport.verify(nn.Linear(2, 1), tmp_path / "recording.npz")


def test_a_pickle_or_a_cut_file_is_refused(tmp_path):
    for data in (pickle.dumps({"x": 1}), CONVNET.read_bytes()[:5000]):
        (tmp_path / "recording.npz").write_bytes(data)
        with pytest.raises(ConfigError, match="not a usable"):
            torchport.verify(nn.Linear(2, 1), tmp_path / "recording.npz")


@pytest.mark.parametrize(("turns", "offset", "is_blamed"), [(24, 0, True), (2, 0.01, False)])
def test_a_model_that_amplifies_rounding_is_told_from_a_wrong_one(turns, offset, is_blamed):
    class Logistic(nn.Module):
        def forward(self, x):
            for _ in range(turns):
                x = 4 * x * (1 - x)
            return x

    x = np.random.default_rng(0).random((4, 8), "float32")
    report = torchport.verify(Logistic(), {"x": x, "y": Logistic()(x.astype(float)) + offset})
    assert not report.passed
    assert ("amplifies rounding" in report.cause) == is_blamed


def test_the_command(cli, tmp_path):
    model = ["--model", f"{verify_ports.__file__}:ConvNet"]
    status, out, _ = cli("verify", RECORDED / "convnet", CONVNET, *model)
    assert (status, "Passed" in out) == (0, True)
    status, out, err = cli("verify", RECORDED / "convnet", CONVNET, *model, "--tolerance", "1e-12")
    assert (status, "rounding" in out, "differs from TensorFlow" in err) == (1, True, True)
    assert "RECORDING.npz" in cli("verify", RECORDED / "convnet")[2]


@pytest.mark.parametrize("name", ["net.safetensors", "net.ckpt"])
def test_the_command_checks_a_converted_file(cli, tmp_path, name):
    model, output = ["--model", f"{verify_ports.__file__}:ConvNet"], tmp_path / name
    cli("convert", RECORDED / "convnet", *model, "--input-shape", "1,2,8,8", "-o", output)
    assert cli("verify", output, CONVNET, *model)[0] == 0


def test_the_recorder_is_handed_out_and_stands_alone(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli("verify", "--recorder")[0] == 0
    script = Path("record_outputs.py").read_text()
    assert script == Path(record_outputs.__file__).read_text()
    nodes = list(ast.walk(ast.parse(script, feature_version=(3, 7))))
    imports = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    assert not any("torch" in line for line in imports)
    Path("mine.py").write_text("precious")
    assert cli("verify", "--recorder", "mine.py")[0] == 1
    assert Path("mine.py").read_text() == "precious"


class TakesFeatures(nn.Module):
    def forward(self, inputs):
        return {"y": 2 * inputs["image"]}


def test_a_single_input_may_be_taken_as_a_dictionary_of_features():
    recording = {"input/image": np.float32([[1, 2]]), "output/y": np.float32([[2, 4]])}
    assert torchport.verify(TakesFeatures(), recording).passed
    (features,) = recorded_arguments(TakesFeatures(), recording)
    assert features["image"].tolist() == [[1, 2]]
    with pytest.raises(ConfigError, match="KeyError: 'image'"):
        torchport.verify(TakesFeatures(), {"x": np.ones((1, 2)), "y": np.ones((1, 2))})


def test_another_activation_is_named(net):
    net.act = nn.Tanh()
    report = torchport.verify(net, CONVNET)
    assert report.first_divergence.name == "conv1/Relu"
    assert report.cause == "TensorFlow applies ReLU here, and the module tanh."


@pytest.mark.parametrize("name", ["table", "sparse"])
def test_a_signature_that_cannot_be_opened_up_still_has_its_dense_outputs_recorded(name):
    triple = nn.Linear(2, 2, bias=False)
    triple.load_state_dict({"weight": 3 * torch.eye(2)})
    report = torchport.verify(triple, RECORDED / f"{name}.npz")
    assert [(row.name, row.status) for row in report.comparisons] == [("y", "ok")]


def test_loading_and_verifying_leave_the_process_as_it_was(net):
    assert torchport.verify(net, CONVNET).passed  # the first call imports what it needs
    before = process_state()
    assert torchport.verify(loaded(net, "convnet"), CONVNET).passed
    assert process_state() == before
