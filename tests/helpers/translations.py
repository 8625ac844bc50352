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

import torchport
from torchport.translation.ir import FORWARD, Request
from torchport.translation.pipeline import translate_graph
from torchport_compat.graph import Ref, read_graph

MODELS = "translation/models.tar.xz"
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


def compare_export(source, folder):
    """Export a model's translation at its first recorded size, and run the ONNX file at both."""
    import onnxruntime

    report, recorded = translate_model(source, folder, check=False), np.load(source / "io.npz")
    net = imported(folder / "model.py").load()
    places = zip(signature(net.forward).parameters, report.arguments, strict=True)
    places = {name: report.inputs.index(spec) for name, spec in places}
    a, b = ({name: recorded[f"{size}_in_{n}"] for name, n in places.items()} for size in "ab")
    free = {key: np.flatnonzero(np.not_equal(a[key].shape, b[key].shape)).tolist() for key in a}
    path = torchport.export_onnx(
        net, folder / "model.onnx", tuple(a.values()), free, dynamic_batch=False
    ).path
    session = onnxruntime.InferenceSession(path)
    for size, feed in zip("ab", (a, b), strict=True):
        for index, output in enumerate(session.run(None, feed)):
            expected = recorded[f"{size}_out_{index}"]
            limit = 1e-4 * np.abs(expected).max(initial=1) if expected.dtype.kind == "f" else 0
            assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(output, expected, rtol=0, atol=limit)


def assert_translates(source, folder):
    report = translate_model(source, folder)
    assert_recorded_outputs(imported(folder / "model.py").load(), source, report)
    assert report.warnings == []
    assert report.check.passed or not report.layers
    ruff = [sys.executable, "-m", "ruff", "check", "--no-cache", folder / "model.py", "--config"]
    linted = subprocess.run([*ruff, Path(__file__).parents[2] / "pyproject.toml", "--ignore=I"])
    assert linted.returncode == 0
    return report


def assert_recorded_outputs(net, source, report):
    recorded = np.load(source / "io.npz")
    is_reset = json.loads((source / "case.json").read_text()).get("stateful")  # else it carries on
    for size in "ab":
        given = [recorded[f"{size}_in_{report.inputs.index(spec)}"] for spec in report.arguments]
        with torch.no_grad():
            outputs = (deepcopy(net) if is_reset else net)(*map(torch.tensor, given))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        assert len(outputs) == sum(key.startswith(f"{size}_out_") for key in recorded)
        for index, output in enumerate(outputs):
            expected = torch.tensor(recorded[f"{size}_out_{index}"])
            limit = 1e-4 * max(1, expected.abs().max()) if expected.is_floating_point() else 0
            torch.testing.assert_close(output, expected, rtol=0, atol=float(limit))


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


def compare_case_export(stem, folder, free=True):
    """Export an op, with every axis free that it allows, and run the file on what was recorded."""
    import onnxruntime

    module, inputs, recorded = translate_case(stem)
    feed = dict(zip(signature(module.forward).parameters, inputs, strict=True))
    axes = _free_axes(module, feed) if free else {}
    path = torchport.export_onnx(module, folder / "op.onnx", feed, axes, dynamic_batch=False).path
    outputs = onnxruntime.InferenceSession(path).run(None, {k: x.numpy() for k, x in feed.items()})
    if not stem.name.startswith(RANDOM_OPS):
        for index, output in enumerate(outputs):
            _compare(torch.tensor(output), recorded[f"out_{index}"], f"out_{index}", 1e-4)


def _free_axes(module, feed):
    """The first input's axes that can be doubled, alone or with those of its size in the others."""
    (first, example), free = next(iter(feed.items())), {name: {} for name in feed}
    for axis, size in enumerate(example.shape):
        alike = [key for key, x in feed.items() if x.shape[axis : axis + 1] == (size,)]
        for names in (alike, [first]) if size > 1 else ():
            given = [torch.cat([x, x], axis) if key in names else x for key, x in feed.items()]
            with suppress(Exception):
                module(*given)
                for name in names:
                    free[name][axis] = f"axis{axis}"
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
