import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchport
from tests.export.exported import Exported
from tests.recipes.compression import Front, loader, trained
from tests.recipes.helpers import modifier, pruner, recipe
from tools.record._compression_cases import CASES, Convolutional, Dense, Textual, batches, build
from torchport import export_onnx
from torchport.export import ExportError

IMAGES = batches(Convolutional)[0][0]
QUANTIZE = modifier("Quantization", start_epoch=0)


def kernels(path):
    """The operators that ONNX Runtime runs."""
    options, optimized = onnxruntime.SessionOptions(), path.with_suffix(".optimized.onnx")
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(optimized)
    onnxruntime.InferenceSession(path, options)
    return {node.op_type for node in onnx.load(optimized).graph.node}


def matrices(exported):
    return [w for w in exported.weights.values() if sum(size > 1 for size in w.shape) > 1]


@pytest.mark.parametrize(
    ("name", "kind", "fused"),
    [
        ("legacy", Convolutional, {"QLinearConv", "QGemm"}),
        ("legacy_bits", Convolutional, {"QLinearConv", "QGemm"}),
        ("scheme", Convolutional, {"QLinearConv", "MatMulInteger"}),
        ("scheme_channels", Convolutional, {"QLinearConv"}),
        ("legacy_tensorrt", Convolutional, set()),
        ("scheme_text", Textual, {"MatMulInteger"}),
    ],
)
def test_weights_are_int8_and_products_run_in_integer_kernels(name, kind, fused, tmp_path):
    net, x = trained(CASES[name].recipe, build(kind), loader(kind), 2), batches(kind)[0][0]
    report = export_onnx(net, tmp_path / "model.onnx", (x,))
    exported, running = Exported(report.path), kernels(report.path)
    assert [w.dtype for w in matrices(exported)] == [np.int8] * report.quantized
    assert report.quantized == (4 if kind is Textual else 5)
    assert running >= fused
    if name in ("legacy", "legacy_bits", "scheme", "scheme_text"):
        assert not running & {"Conv", "FusedConv", "Gemm", "MatMul", "BatchNormalization"}
    expected = net.eval()(x).detach()
    step = (expected.max() - expected.min()) / (63 if name == "legacy_bits" else 255)
    if name != "legacy_tensorrt":  # whose signed weights may overflow
        assert (exported.run(x)[0] - expected).abs().mean() < step
    assert not list(tmp_path.glob(".*"))


def test_the_command_exports_a_checkpoint_sparse_and_quantized(cli, tmp_path):
    text = recipe(pruner("[fc.weight]", end_epoch=1), QUANTIZE)
    module = Front(Dense(), recipe_path=text)
    torchport.Estimator(module, tmp_path / "run").train(batches(Dense), max_steps=6)
    model = ["--model", "tools.record._compression_cases:Dense", "--input-shape", "2,8"]
    status, out, _ = cli("export", tmp_path / "run", *model, "-o", tmp_path / "model.onnx")
    assert (status, "int8 weights in 2 operators" in out) == (0, True)
    (stored,) = (w for w in matrices(Exported(tmp_path / "model.onnx")) if w.shape == (12, 8))
    assert not stored[module.model.fc.weight == 0].any()


class Faulty(Dense):
    """Exports with a hidden layer that is off by a few steps, or an output off by less than one."""

    hidden_error = output_error = 0.0

    def forward(self, x):
        is_exporting = torch.compiler.is_exporting()
        hidden = self.fc(x).tanh() + self.hidden_error * is_exporting
        return self.out(hidden) + self.output_error * is_exporting


@pytest.mark.parametrize("fault", [{"hidden_error": 0.02}, {"output_error": 0.002}])
def test_a_wrong_model_is_still_refused(fault, tmp_path):
    net = trained(recipe(QUANTIZE), build(Faulty), loader(Dense))
    vars(net).update(fault)
    with pytest.raises(ExportError, match="differs between ONNX Runtime and torch"):
        export_onnx(net, tmp_path / "model.onnx", batches(Dense)[0][:1])
    assert not list(tmp_path.iterdir())


def test_a_deep_network_passes_though_roundings_differ_and_large_products_do_not_overflow(tmp_path):
    torch.manual_seed(0)
    tf = torchport.nn
    blocks = [(tf.Conv2d(n, 32, 3, 1, "same"), tf.BatchNorm2d(32), nn.Tanh()) for n in (2, 32, 32)]
    layers = [layer for block in blocks for layer in block]
    net = nn.Sequential(*layers, tf.Conv2d(32, 4, 3, 2, "same"), nn.Flatten())
    nn.init.zeros_(layers[1].weight[:2])
    trained(recipe(QUANTIZE), net, loader(Convolutional))
    report = export_onnx(net, tmp_path / "model.onnx", (IMAGES,), opset=13)
    assert 1e-4 < report.difference < 0.04
    assert "Conv" not in kernels(report.path)


class Sequence(nn.Module):
    def __init__(self):
        super().__init__()
        self.twice, self.last = nn.Linear(4, 4), nn.Linear(3, 4)
        self.rnn = torchport.nn.RNN(torchport.nn.GRUCell(4, 3))

    def forward(self, x):
        return self.last(self.rnn(self.twice(self.twice(x.reshape(-1, 2, 4)).relu()))[:, None])[
            :, 0
        ]


def test_layers_that_run_twice_round_only_their_weights_or_recur(tmp_path):
    text = recipe(modifier("Quantization", scheme_overrides="{last: {input_activations: null}}"))
    with pytest.warns(UserWarning, match="will stay float"):
        net = trained(text, build(Sequence), loader(Dense))
    example = batches(Dense)[0][:1]
    assert export_onnx(net, tmp_path / "model.onnx", example).quantized == 3
    with pytest.raises(ExportError, match="needs opset 13"):
        export_onnx(net, tmp_path / "model.onnx", example, opset=12)


def test_a_grouped_convolution_on_bright_and_dark_channels_does_not_overflow(tmp_path):
    net = nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.Flatten())
    nn.init.uniform_(net[0].weight, 0.8, 1, generator=torch.manual_seed(0))
    x = IMAGES.abs() / 10 + torch.tensor([1.0, -1.0])[:, None, None]
    trained(recipe(QUANTIZE), net, DataLoader(TensorDataset(x, torch.arange(8)), 8))
    assert export_onnx(net, tmp_path / "model.onnx", (x,)).difference < 0.01


class Convolving(nn.Module):
    """No result of these goes into a quantizer."""

    def __init__(self):
        super().__init__()
        self.line = nn.Conv1d(2, 3, 4, stride=3, padding=2)
        self.plane = nn.Conv2d(2, 3, (3, 2), (2, 1), padding=(0, 2), dilation=(1, 3))
        self.space = nn.Conv3d(2, 3, (1, 2, 3), stride=2, bias=False)
        self.long = nn.Conv1d(2, 3, 9)

    def forward(self, x):
        rows = x.flatten(2)
        maps = self.line(rows), self.plane(x), self.space(x[:, :, None]), self.long(rows)
        return torch.cat([each.flatten(1) for each in maps], 1)


def test_a_convolution_with_a_float_result_is_a_product_of_patches_at_any_size(tmp_path):
    weights = {"symmetric": True, "strategy": "channel", "num_bits": 7}  # which never overflow
    text = recipe(modifier("Quantization", scheme={"weights": weights}))
    net = trained(text, build(Convolving), loader(Convolutional))
    report = export_onnx(net, tmp_path / "model.onnx", {"x": IMAGES}, {"x": {3: "width"}}, opset=13)
    running = [n.op_type for n in onnx.load(report.path).graph.node if "Integer" in n.op_type]
    assert running == ["MatMulInteger"] * 3 + ["ConvInteger"]
    exported, x = Exported(report.path), IMAGES[..., :5]
    torch.testing.assert_close(exported.run(x)[0], net.eval()(x), atol=1e-4, rtol=0)
    assert (3, 2, 3, 2) in [weight.shape for weight in matrices(exported)]


class Looping(Dense):
    def forward(self, x):
        steps = self.fc(x).reshape(-1, 2, 6).transpose(1, 2)
        total = torch.zeros_like(steps[0])
        for row in range(len(x)):
            total = total / 2 + steps[row]
        return self.out(total.flatten() + self.fc(x))


def test_a_loop_may_take_a_quantized_result(tmp_path):
    net = trained(recipe(QUANTIZE), build(Looping), loader(Dense))
    report = export_onnx(net, tmp_path / "model.onnx", batches(Dense)[0][:1])
    assert "Loop" in Exported(report.path).operators


def test_weights_that_trained_in_floats_are_served_in_floats(tmp_path):
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ConvTranspose2d(3, 1, 2), nn.Flatten())
    with pytest.warns(UserWarning, match="1.weight will stay float"):
        trained(recipe(QUANTIZE), net, loader(Convolutional))
    assert export_onnx(net, tmp_path / "model.onnx", (IMAGES,)).quantized == 1
    assert "ConvTranspose" in kernels(tmp_path / "model.onnx")
