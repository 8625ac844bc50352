"""Translating the models and the ops that tools/record recorded."""

import json
import runpy
import subprocess
import sys
from contextlib import suppress
from copy import deepcopy
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import yaml

import torchport
from torchport.translation.ir import FORWARD, Request
from torchport.translation.pipeline import translate_graph
from torchport_compat.graph import Ref, read_graph

MODELS = "translation/models.tar.xz"
KERAS_MODELS = "translation/keras.tar.xz", "translation/keras_tf2.tar.xz"
OPS = "translation/ops.tar.xz"
RANDOM_OPS = ("Random", "TruncatedNormal", "Multinomial")


def translate_model(source, folder, **options):
    """Translate the network that a folder's `case.json` names."""
    case = json.loads((source / "case.json").read_text())
    named = {key: case.get(key) for key in ("inputs", "outputs", "fixed")}
    return torchport.translate(source / case["path"], folder, train_op=False, **named | options)


def imported(file):
    """The globals of a generated file."""
    return SimpleNamespace(**runpy.run_path(str(file)))


def compare_export(source, folder, **options):
    """Export a model's translation at its first recorded size, and run the ONNX file at both."""
    import onnxruntime

    report, recorded = translate_model(source, folder, check=False), np.load(source / "io.npz")
    net = imported(folder / "model.py").load()
    places = zip(signature(net.forward).parameters, report.arguments, strict=True)
    places = {name: report.inputs.index(spec) for name, spec in places}
    a, b = ({name: recorded[f"{size}_in_{n}"] for name, n in places.items()} for size in "ab")
    free = {key: np.flatnonzero(np.not_equal(a[key].shape, b[key].shape)).tolist() for key in a}
    path = torchport.export_onnx(
        net, folder / "model.onnx", tuple(a.values()), free, dynamic_batch=False, **options
    ).path
    session = onnxruntime.InferenceSession(path)
    # States are further inputs and outputs. They start as they were saved.
    saved = {name.replace(".", "_"): x.numpy() for name, x in net.state_dict().items()}
    states = {
        x.name: saved.get(x.name, np.zeros(x.shape, "float32"))
        for x in session.get_inputs()[len(a) :]
    }
    is_reset = json.loads((source / "case.json").read_text()).get("stateful")  # else it carries on
    for size, feed in zip("ab", (a, b), strict=True):
        outputs = session.run(None, feed | states)
        count = len(outputs) - len(states)
        states = states if is_reset else dict(zip(states, outputs[count:], strict=True))
        for index, output in enumerate(outputs[:count]):
            expected = recorded[f"{size}_out_{index}"]
            limit = 1e-4 * np.abs(expected).max(initial=1) if expected.dtype.kind == "f" else 0
            assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(output, expected, rtol=0, atol=limit)


def assert_translates(source, folder):
    report = translate_model(source, folder)
    assert_recorded_outputs(imported(folder / "model.py").load(), source, report)
    assert report.warnings == []
    assert report.check.passed or not report.layers or "layer by layer" in report.check.reason
    ruff = [sys.executable, "-m", "ruff", "check", "--no-cache", folder / "model.py", "--config"]
    linted = subprocess.run([*ruff, Path(__file__).parents[2] / "pyproject.toml", "--ignore=I"])
    assert linted.returncode == 0
    return report


def assert_map_loads(folder, path):
    """The map fills all but the graph's constants, which no checkpoint holds."""
    net, written = (imported(folder / "model.py").load() for _ in range(2))
    kept = yaml.safe_load((folder / "map.yaml").read_text()).get("keep") or ()
    for key, tensor in net.state_dict().items():
        if key not in kept and not key.endswith("num_batches_tracked"):
            tensor.fill_(7)
    torchport.load_tf_checkpoint(net, path, name_map=folder / "map.yaml")
    torch.testing.assert_close(net.state_dict(), written.state_dict(), rtol=0, atol=0)


def assert_recorded_outputs(net, source, report, labels="ab"):
    recorded = np.load(source / "io.npz")
    is_reset = json.loads((source / "case.json").read_text()).get("stateful")  # else it carries on
    for size in labels:
        given = [recorded[f"{size}_in_{report.inputs.index(spec)}"] for spec in report.arguments]
        with torch.no_grad():
            outputs = (deepcopy(net) if is_reset else net)(*map(torch.tensor, given))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert len(outputs) == sum(key.startswith(f"{size}_out_") for key in recorded)
        for index, output in enumerate(outputs):
            expected = torch.tensor(recorded[f"{size}_out_{index}"])
            limit = 1e-4 * max(1, expected.abs().max()) if expected.is_floating_point() else 0
            named = f"{size}, output {index}: {{}}".format
            torch.testing.assert_close(output, expected, rtol=0, atol=float(limit), msg=named)


def translate_case(stem, lift=False):
    """The translated module, the inputs that it takes, and all the recorded tensors."""
    recorded = dict(np.load(stem.with_suffix(".npz")))
    inputs, outputs = ([Ref(key) for key in recorded if key.startswith(x)] for x in ("in_", "out_"))
    request = Request(inputs, outputs)
    found = translate_graph(read_graph(stem.with_suffix(".pb")), request, lift=lift, check=False)
    recorded["taken"] = [ref.node for ref in found.arguments[FORWARD]]
    return found.module(), [torch.tensor(recorded[key]) for key in recorded["taken"]], recorded


def compare_case(stem, lift=False, tolerance=1e-5):
    module, inputs, recorded = translate_case(stem, lift)
    floats = {
        key.replace("in_", "grad_"): x.requires_grad_()
        for key, x in zip(recorded["taken"], inputs, strict=True)
        if x.is_floating_point()
    }
    outputs = module(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    assert len(outputs) == sum(key.startswith("out_") for key in recorded)
    for index, output in enumerate(outputs):
        _compare(output, recorded[f"out_{index}"], f"out_{index}", tolerance)
    if floats := {key: x for key, x in floats.items() if key in recorded}:
        (_weighted_sum(outputs) + torch.zeros((), requires_grad=True)).backward()
        for key, x in floats.items():
            gradient = torch.zeros_like(x) if x.grad is None else x.grad
            _compare(gradient, recorded[key], key, tolerance)


def compare_case_export(stem, folder):
    """Export an op, with every axis free that it allows, and run the file on what was recorded."""
    import onnxruntime

    module, inputs, recorded = translate_case(stem)
    if not inputs:  # the translation is a constant
        return
    module, inputs = _OnRealTensors(module, inputs), [_real(x) for x in inputs]
    feed = {f"in_{index}": x for index, x in enumerate(inputs)}
    axes = dict(zip(feed, _free_axes(module, inputs), strict=True))
    report = torchport.export_onnx(
        module, folder / "op.onnx", (inputs,), axes, dynamic_batch=False, input_names=list(feed)
    )
    session = onnxruntime.InferenceSession(report.path)
    outputs = session.run(None, {name: x.numpy() for name, x in feed.items()})
    for index, output in enumerate(() if stem.name.startswith(RANDOM_OPS) else outputs):
        expected = _real(torch.tensor(recorded[f"out_{index}"])).numpy()
        _compare(torch.tensor(output), expected, f"out_{index}", 1e-4)


class _OnRealTensors(torch.nn.Module):
    """Takes and gives each complex tensor as its two parts."""

    def __init__(self, module, inputs):
        super().__init__()
        self.module, self.are_complex = module, [x.is_complex() for x in inputs]

    def forward(self, inputs):
        pairs = zip(inputs, self.are_complex, strict=True)
        outputs = self.module(*(torch.view_as_complex(x) if own else x for x, own in pairs))
        return [_real(x) for x in (outputs if isinstance(outputs, tuple) else [outputs])]


def _real(x):
    return torch.view_as_real(x) if x.is_complex() else x


def _free_axes(module, inputs):
    """The first input's axes that can be doubled, alone or with those of its size in the others."""
    free, first = [{} for _ in inputs], inputs[0]
    is_shape = first.dim() == 1 and not first.is_floating_point()
    for axis, size in enumerate(() if is_shape else first.shape):
        alike = [n for n, x in enumerate(inputs) if x.shape[axis : axis + 1] == (size,)]
        for chosen in ([0], alike) if size > 1 else ():
            given = [torch.cat([x, x], axis) if n in chosen else x for n, x in enumerate(inputs)]
            with suppress(Exception):
                module(given)
                for index in chosen:
                    free[index][axis] = f"axis{axis}"
                break
    return free


def _compare(found, expected, name, tolerance):
    expected = torch.tensor(expected)
    is_exact = not (expected.is_floating_point() or expected.is_complex())
    finite = torch.zeros(0) if is_exact else expected[expected.isfinite()].abs()
    scale = min(finite.max().item(), 10) if finite.numel() else 0
    limits = {"rtol": 0 if is_exact else tolerance, "atol": tolerance * max(scale, not is_exact)}
    torch.testing.assert_close(
        found.detach(), expected, equal_nan=True, msg=lambda text: f"{name}: {text}", **limits
    )


def _weighted_sum(outputs):
    total = 0
    for output in outputs:
        parts = [output.real, output.imag] if output.is_complex() else [output]
        for offset, part in enumerate(part for part in parts if part.is_floating_point()):
            weights = (torch.arange(part.numel()) + offset).float().cos()
            total = total + (part.flatten().float() * weights).sum()
    return total
