import copy
import dataclasses
import threading

import numpy as np
import pytest
import torch
from torch.nn.utils import prune

import torchport
from tests.export.exported import Exported, Function, export
from torchport import export_onnx, nn
from torchport.export import ExportError, checking, exporter
from torchport_compat.errors import ConfigError, TorchportError, TorchportWarning


@dataclasses.dataclass
class Scores:
    relu: torch.Tensor
    missing: None = None


class Towers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = torch.nn.Embedding(5, 3)
        self.head = nn.Dense(3, 1)

    def forward(self, features, linear, unused, gain=1.0, training=True):
        assert not training
        pooled = self.words(features["query"]).mean(1) + self.words(features["title"]).mean(1)
        score = self.head(pooled).squeeze() * gain
        return {
            "score": score,
            "again": score,
            "query": features["query"],
            "ranks": (pooled @ linear.T).argmax(1),
            "more": Scores(pooled.view(len(pooled), -1).relu()),
        }


def test_inputs_and_outputs_are_named_after_parameters_and_keys(tmp_path):
    features = {"query": np.array([[1, 2, 3]]), "title": np.array([[4, 0, 1]])}
    examples = (features, np.random.default_rng(0).random((7, 3)), torch.tensor(1.0), 2.0)
    net = Towers()
    model = export(net, tmp_path, examples, {"query": [1], "title": [-1]})
    assert model.inputs == {
        "query": ["batch", "length"],
        "title": ["batch", "title_length"],
        "linear": ["linear_rows", 3],
        "unused": [],
    }
    assert model.outputs == {
        "score": ["batch"],
        "again": ["batch"],
        "query_output": ["batch", "length"],
        "ranks": ["batch"],
        "more_relu": ["batch", 3],
    }
    query, title, table = torch.randint(5, (4, 2)), torch.randint(5, (4, 6)), torch.randn(2, 3)
    expected = net({"query": query, "title": title}, table, None, 2.0, False)
    *leading, more = expected.values()
    torch.testing.assert_close(
        model.run(query, title, table, torch.tensor(0.0)), [*leading, more.relu]
    )


def test_old_clients_keep_their_layout_and_names(tmp_path):
    net = torch.nn.Sequential(
        nn.Conv2d(3, 2, 3, 2, "same"), Function(lambda x: (x, x.mean((2, 3))))
    )
    model = export(
        net,
        tmp_path,
        torch.randn(1, 3, 4, 6),
        {"images:0": [2]},
        channels_last=True,
        input_names=["images:0"],
        output_names={"output_1": "map"},
    )
    assert model.inputs == {"images:0": ["batch", "height", 6, 3]}
    assert model.outputs == {"map": ["batch", "map_height", 3, 2], "output_2": ["batch", 2]}
    x = torch.randn(2, 3, 7, 6)
    image, means = net(x)
    torch.testing.assert_close(model.run(x.permute(0, 2, 3, 1)), [image.permute(0, 2, 3, 1), means])


def test_channels_last_can_name_one_input(tmp_path):
    net = nn.Conv1d(3, 2, 1)
    model = export(
        net, tmp_path, torch.randn(1, 3, 5), channels_last=["input"], dynamic_batch=False
    )
    assert (model.inputs, model.outputs) == ({"input": [1, 5, 3]}, {"output": [1, 2, 5]})


def test_export_during_training_keeps_zeros_and_leaves_the_module_alone(tmp_path, capfd, recwarn):
    net = torch.nn.Sequential(
        nn.Dense(200, 100), nn.BatchNorm1d(100), torch.nn.Dropout(), nn.BatchNorm1d(100).eval()
    )
    net.lock = threading.Lock()  # no deep copy could get past this
    prune.l1_unstructured(net[0], "weight", 0.8)
    x = torch.randn(4, 200)
    net(x).sum().backward()
    state, random_state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    attributes = [dict(vars(layer)) for layer in net.modules()]

    model = export(net, tmp_path, (x,), step=7)

    assert capfd.readouterr() == ("", "")
    assert not recwarn.list
    for layer, before in zip(net.modules(), attributes, strict=True):
        assert vars(layer).keys() == before.keys()
        assert all(vars(layer)[name] is value for name, value in before.items())
    assert "len" not in vars(nn.dense)
    assert all(p.requires_grad and p.grad is not None for p in net.parameters())
    torch.testing.assert_close(net.state_dict(), state, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)

    assert model.operators == ["Gemm"]
    (kernel,) = [weight for weight in model.weights.values() if weight.ndim == 2]
    np.testing.assert_array_equal(kernel == 0, net[0].weight_mask == 0)
    model.assert_matches(net, x)
    assert model.metadata == {"global_step": "7", "torchport_version": torchport.__version__}
    assert b".py" not in model.model.SerializeToString()
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


class FrontEnd(torch.nn.Module):
    global_step = 12
    example_input_array = torch.ones(1, 2)

    def __init__(self):
        super().__init__()
        self.network, self.critic = nn.Dense(2, 3), nn.Dense(3, 1)

    def prediction_module(self):
        return torch.compile(self.network, backend="eager")


def test_a_front_end_gives_its_prediction_path_and_step(tmp_path):
    report = export_onnx(FrontEnd(), str(tmp_path / "new/model.onnx"))
    assert (report.step, report.inputs) == (12, {"input": ["batch", 2]})
    assert "output output [batch, 3]" in str(report)
    assert list(Exported(report.path).weights) == ["weight"]


def test_weights_past_the_limit_get_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "MAX_EMBEDDED_BYTES", 1000)
    net, path = nn.Dense(40, 40), tmp_path / "big.onnx"
    with pytest.warns(TorchportWarning, match=r"big\.onnx\.data.*beside .*big\.onnx"):
        report = export_onnx(net, path, torch.randn(1, 40))
    assert sorted(tmp_path.iterdir()) == [path, report.data_path]
    assert f"{path} and its weights, {path}.data" in str(report)
    Exported(path).assert_matches(net, torch.randn(3, 40))


def test_random_outputs_are_checked_for_shape_only(tmp_path):
    net = Function(lambda x: {"mean": x + 1, "sample": x + torch.randn_like(x)})
    with pytest.warns(TorchportWarning, match=r"\['sample'\] are random"):
        export(net, tmp_path, torch.randn(2, 3))


def test_a_network_that_takes_only_some_sizes_is_checked_at_those(tmp_path):
    net = Function(lambda x: x + torch.nn.functional.interpolate(x[..., ::4], scale_factor=4.0))
    model = export(net, tmp_path, torch.randn(1, 1, 8), {"x": [2]})
    model.assert_matches(net, torch.randn(2, 1, 20))


def differs_in_export(x):
    return {"fine": x + 1, "wrong": x * (3 if torch.compiler.is_exporting() else 2)}


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (differs_in_export, r"'wrong' differs .* on the example inputs"),
        (lambda x: x * 2 if x.shape[0] < 50 else x, r"'output' differs .* 'x' is 50"),
        (lambda x: x * 2 if x.shape[0] % 32 else x, r"'output' differs .* 'x' is 32"),
        (lambda x: x.reshape(4, 3), r"axis 0 \('batch'\).*dynamic_batch=False"),
        (lambda x: x if x.sum() > 0 else -x, r"cannot be traced at test_interface\.py, line"),
        (
            lambda x: torch.linalg.matrix_exp(x[:, :, None] * x[:, None]),
            "linalg_matrix_exp, for which ONNX has no operator",
        ),
        (lambda x: x @ x, r"fails on the example inputs, of the shapes \[\[4, 3\]\]"),
        (lambda x: {"count": 3}, "'output.count' is of type int"),
    ],
)
def test_a_failure_names_its_cause_and_keeps_the_old_file(function, message, tmp_path, capfd):
    path = tmp_path / "model.onnx"
    path.write_text("old")
    net = Function(function)
    with pytest.raises(ExportError, match=message):
        export_onnx(net, path, torch.randn(4, 3))
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")
    assert net.training
    assert capfd.readouterr() == ("", "")


def test_a_false_declared_shape_is_found():
    shapes = {
        "x": ["batch", "length"],
        "true": ["length"],
        "frozen": ["batch", 5],
        "swapped": ["batch"],
    }
    tensors = {"x": (2, 7), "true": (7,), "frozen": (2, 7), "swapped": (7,)}
    wrong = checking.misdeclared(shapes, {name: torch.ones(size) for name, size in tensors.items()})
    assert wrong == ["frozen", "swapped"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"example_inputs": None}, "needs example_inputs"),
        ({"example_inputs": (1, 2)}, r"does not fit Dense\.forward\(input\)"),
        ({"example_inputs": (1,)}, "holds no tensor"),
        ({"example_inputs": torch.ones(0, 2)}, "empty"),
        ({"dynamic_axes": {"inputs": [0]}}, "Did you mean 'input'"),
        ({"dynamic_axes": {"input": [2]}}, "no axis 2"),
        ({"dynamic_axes": [0]}, "must look like"),
        ({"opset": 7}, "from 11 to 23"),
        ({"channels_last": True}, r"channels_last=\['input'\]"),
        ({"output_names": ["a", "b"]}, "a different name to each"),
    ],
)
def test_bad_options_are_named(options, message, tmp_path):
    with pytest.raises(ConfigError, match=message):
        export(nn.Dense(2, 2), tmp_path, **{"example_inputs": torch.ones(1, 2)} | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_is_refused(tmp_path):
    with pytest.raises(ExportError, match="TorchScript"):
        export(torch.jit.script(torch.nn.Linear(2, 2)), tmp_path, torch.ones(1, 2))


def test_a_lazy_module_and_a_folder_are_refused(tmp_path):
    with pytest.raises(ExportError, match="'weight' has no values yet"):
        export(torch.nn.LazyLinear(2), tmp_path, torch.ones(1, 2))
    with pytest.raises(TorchportError, match="is a folder"):
        export_onnx(nn.Dense(2, 2), tmp_path, torch.ones(1, 2))


class Echo(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = torch.nn.Buffer(torch.ones(2, 3))
        self.total = torch.nn.Buffer(torch.zeros(()))
        self.scale = torch.nn.Buffer(torch.tensor(0.5))

    def forward(self, x):
        self.total.add_(x.sum())
        self.last, y = x.clone(), x + self.scale * self.last + self.total
        return y


def test_buffers_that_carry_a_state_become_inputs_and_outputs(tmp_path):
    net = Echo()
    model = export(net, tmp_path, torch.randn(2, 3))
    assert model.inputs == {"x": ["batch", 3], "last": ["batch", 3], "total": []}
    assert list(model.outputs) == ["output", "next_last", "next_total"]
    assert net.total == 0
    states = [net.last, net.total.clone()]
    for x in torch.randn(3, 2, 3):
        y, *states = model.run(x, *states)
        torch.testing.assert_close(y, net(x))


def test_a_buffer_that_no_output_reads_is_no_state(tmp_path):
    net = Function(lambda x: (net.calls.add_(1), x * 2)[1])
    net.calls = torch.nn.Buffer(torch.zeros(()))
    assert list(export(net, tmp_path, torch.randn(2, 3)).inputs) == ["x"]


def test_complex_tensors_are_exported_only_inside_the_model(tmp_path):
    def shifted(x):
        spectrum = torch.fft.rfft(x)
        turned = spectrum.abs().to(torch.complex64) * torch.exp(1j * (spectrum.angle() + 1))
        return torch.fft.irfft((turned[:, None] / (2 - 1j) - 1)[:, 0])

    x = torch.cat([torch.randn(2, 8), torch.zeros(1, 8)])
    export(Function(shifted), tmp_path, x).assert_matches(Function(shifted), x)
    with pytest.raises(ExportError, match="'output' is complex"):
        export(Function(torch.fft.rfft), tmp_path, x)


def test_a_clamp_with_one_bound_keeps_infinities(tmp_path):
    net = Function(lambda x: (x.clamp(min=1), torch.clamp(x, max=0.5)))
    x = torch.tensor([[-torch.inf, 0, 2, torch.inf]] * 2)
    export(net, tmp_path, x).assert_matches(net, x)


def test_amplified_rounding_is_refused_and_explained(tmp_path):
    class Spectrum(torch.nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x).abs().log()

    tone = torch.arange(256.0).mul(torch.pi / 8).sin()[None]  # all other bins are rounding
    with pytest.raises(ExportError, match="The model amplifies rounding"):
        export_onnx(Spectrum(), tmp_path / "x.onnx", tone)


def test_rounding_is_not_blamed_for_a_real_difference(tmp_path):
    net = Function(lambda x: (x * 1e3).sin() + 0.01 * torch.compiler.is_exporting())
    with pytest.raises(ExportError, match="differs between ONNX Runtime and torch") as caught:
        export_onnx(net, tmp_path / "x.onnx", torch.linspace(0, 1, 9))
    assert "amplifies" not in str(caught.value)
