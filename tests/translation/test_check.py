"""The self-check notices a wrong lift, and the report claims no more than was shown."""

import gc
import sys

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.archives import unpacked
from tests.helpers.graphs import GraphBuilder
from tests.helpers.translations import MODELS, assert_recorded_outputs, imported, translate_model
from torchport.translation.code import code
from torchport.translation.lifting import driver
from torchport.translation.lifting.context import expression
from torchport_compat.errors import TorchportWarning


def lift_relu_as(template):
    def lift(op, context):
        if op.kind != "Relu":
            return None
        return {op.outputs[0]: expression(code(template, *op.inputs), op.outputs)[0]}

    return driver.each_op(lift)


@pytest.mark.parametrize(
    "template",
    [
        "F.relu({}) * 1.01",
        "F.relu({}).detach()",
        "F.relu({})[:2]",
        "F.relu({})[0, 0, 0, 0, 0]",
        "F.dropout(F.relu({}), 0.5, self.training)",
    ],
    ids=["outputs", "gradients", "second size", "raises", "training mode"],
)
def test_a_wrong_lift_is_dropped_and_the_others_stay(monkeypatch, tmp_path, template):
    monkeypatch.setitem(driver.LIFTS, "activations", lift_relu_as(template))
    source = unpacked(MODELS) / "file-meta"
    with pytest.warns(TorchportWarning, match="dropped the activations, since"):
        report = translate_model(source, tmp_path)
    assert [layer.path for layer in report.layers] == ["conv1", "norm1", "logits"]
    assert_recorded_outputs(imported(tmp_path / "model.py").load(), source, report)


def test_a_lift_is_kept_if_only_rounding_switches_its_relus(monkeypatch, tmp_path):
    monkeypatch.setitem(driver.LIFTS, "activations", lift_relu_as("F.relu({} + 64.0 - 64.0)"))
    graph = GraphBuilder()
    tiny = graph.constant("tiny", np.float32(1e-6))
    graph.add("Relu", "y", graph.add("Mul", "small", graph.placeholder("x", None, 4), tiny))
    report = torchport.translate(graph.save(tmp_path / "graph.pb"), tmp_path / "port")
    assert (report.check.passed, report.warnings) == (True, [])
    assert "64.0" in (tmp_path / "port/model.py").read_text()


def test_the_report_says_what_was_chosen_made_and_checked(tmp_path):
    report = torchport.translate(unpacked(MODELS) / "file-saved-model/export", tmp_path)
    lines = [" ".join(line.split()) for line in str(report).splitlines()]
    assert "Inputs (the signature 'serving_default'):" in lines
    assert "images:0 float32 [?, 8, 8, 3]" in lines
    assert "3 layers, with 100.0% of the 209 weights:" in lines
    assert "logits nn.Dense(16, 5) 85" in lines
    assert any("agree with an op-by-op translation at two sizes" in line for line in lines)
    assert any(line.startswith("This has not been compared with TensorFlow") for line in lines)
    assert lines[-3].startswith("torchport verify ")
    assert lines[-1].startswith("torchport export ")


def test_the_report_says_when_there_was_no_check(tmp_path):
    report = translate_model(unpacked(MODELS) / "file-meta", tmp_path, check=False)
    assert "The self-check was switched off." in str(report)


def test_a_check_that_saw_no_numbers_does_not_pass(tmp_path):
    graph = GraphBuilder()
    x = graph.add("Log", "log", graph.add("Neg", "negative", graph.placeholder("x", None, 4)))
    graph.dense("dense", x, 4, 2)
    with pytest.warns(TorchportWarning, match=r"did not run.*no output is finite"):
        report = torchport.translate(graph.save(tmp_path / "graph.pb"), tmp_path / "port")
    assert report.check.passed is None


def test_the_check_leaves_the_weights_and_the_process_alone(tmp_path):
    thresholds = gc.get_threshold()
    source, state = unpacked(MODELS) / "keras-cnn", torch.get_rng_state()
    for check in (True, False):
        translate_model(source, tmp_path / str(check), check=check)
    assert torch.equal(state, torch.get_rng_state())
    assert gc.get_threshold() == thresholds
    for name in ("model.py", "weights.safetensors"):
        assert (tmp_path / "True" / name).read_bytes() == (tmp_path / "False" / name).read_bytes()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_shown_only_on_a_terminal(monkeypatch, capsys, tmp_path, is_terminal):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("TERM", "xterm")
    translate_model(unpacked(MODELS) / "file-meta", tmp_path, progress=True)
    out, err = capsys.readouterr()
    assert not out
    assert ("Writing" in err) == is_terminal
