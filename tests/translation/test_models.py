"""Whole models against TensorFlow's outputs at two sizes.

The project's own were recorded by tools/record/graphs.py. The public ones are in the shared folder.
"""

import json
import warnings

import pytest
import torch

import torchport
from tests.helpers.archives import folders_in, unpacked
from tests.helpers.translations import (
    MODELS,
    assert_map_loads,
    assert_recorded_outputs,
    assert_translates,
    compare_export,
    imported,
    translate_model,
)

PUBLIC = """bert-tiny cartpole-dqn dcscn-x2 deeplab-mobilenet espcn-x2 fsrcnn-x3 gan-mnist
    gan-mnist-frozen kws-ds-cnn kws-lstm-peephole lyrics-static-rnn mnist-ema phasenet-unet
    ptrnet-tsptw serving-deep-image stock-keras-bilstm stock-rnn tf2onnx-autoencoder tf2onnx-gru
    tf2onnx-regression thai-bigru chemvae-encoder emg-rnn mini-xception retail-transformer
    tiny-resnet""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", folders_in(MODELS))
def test_a_model_gives_tensorflows_outputs(name, tmp_path):
    assert_translates(unpacked(MODELS) / name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_model_gives_tensorflows_outputs_in_little_source(name, shared, tmp_path):
    report = assert_translates(shared / "graphs" / name, tmp_path)
    lines = (tmp_path / "model.py").read_text().count("\n")
    assert lines < (300 if name == "deeplab-mobilenet" else 150)
    if name != "tf2onnx-regression":  # which is two numbers
        assert sum(layer.weights for layer in report.layers) > 0.9 * report.weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["basic-pitch", "dtln", "half-plus-two-tf2", "tiny-kws"])
def test_a_public_saved_model_translates_loads_and_exports(name, shared, tmp_path):
    source, folder = shared / "graphs" / name, tmp_path / "port"
    assert_translates(source, folder)
    assert_map_loads(folder, source / "model")
    compare_export(source, tmp_path / "export")


@pytest.mark.parametrize("name", ["file-frozen", "resnet", "transformer"])
def test_the_module_in_memory_is_the_one_that_is_written(name, tmp_path):
    source = unpacked(MODELS) / name
    case = json.loads((source / "case.json").read_text())
    state = torch.get_rng_state()
    net = torchport.load_tf_model(source / case.pop("path"), **case)
    assert torch.equal(state, torch.get_rng_state())
    assert not any(module.training for module in net.modules())
    assert_recorded_outputs(net, source, translate_model(source, tmp_path))
    written = imported(tmp_path / "model.py").load()
    torch.testing.assert_close(net.state_dict(), written.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "name", ["file-meta", "partitioned", "resnet", "rnn-lstm-all-options", "tied-autoencoder"]
)
def test_the_map_loads_the_runs_checkpoints(name, tmp_path):
    source = unpacked(MODELS) / name
    report = translate_model(source, tmp_path, check=False)
    net = imported(tmp_path / "model.py").Net().eval()
    torchport.load_tf_checkpoint(net, source / "run", name_map=tmp_path / "map.yaml")
    assert_recorded_outputs(net, source, report)


@pytest.mark.parametrize(
    "name", ["batch-norm-flag", "batch-norm-moving-average", "dropouts", "rnn-stacked-dropout"]
)
def test_flags_and_rates_that_are_not_fixed_follow_the_mode(name, tmp_path):
    source = unpacked(MODELS) / name
    with warnings.catch_warnings(action="ignore"):
        report = translate_model(source, tmp_path, fixed=None)
    assert all("That is a guess" in text for text in report.warnings)
    assert report.check.passed
    net = imported(tmp_path / "model.py").load()
    assert_recorded_outputs(net, source, report)
    with pytest.raises(AssertionError, match="not close"):
        assert_recorded_outputs(net.train(), source, report)
