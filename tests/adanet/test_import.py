"""Model directories that TensorFlow's AdaNet wrote."""

import json
import shutil

import numpy as np
import pytest
import torch

from tests.adanet.searches import (
    FIXTURES,
    HELD_OUT,
    PAUSE,
    STEPS,
    X,
    assert_iteration_matches,
    assert_same_ensemble,
    batches,
    dnn,
    logits_of,
    optimizer,
    recorded_settings,
    search,
)
from torchport import adanet, array_input_fn
from torchport.adanet.tf_reports import read_tf_reports
from torchport.demo import load_digits
from torchport_compat.errors import CheckpointError, ConfigError, TorchportWarning


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def copy_run(name, folder):
    return shutil.copytree(FIXTURES / f"{name}_run", folder)


@pytest.mark.parametrize("name", ["scalar", "two_heads"])
def test_a_run_paused_in_mid_iteration_carries_on_as_tensorflow_did(name, tmp_path):
    folder, recorded = copy_run(name, tmp_path / "run"), dict(np.load(FIXTURES / f"{name}.npz"))
    before = contents(folder)
    settings, labels = recorded_settings(name)
    estimator, key = search(folder, **settings), "kind/logits" if name == "two_heads" else "logits"
    np.testing.assert_allclose(logits_of(estimator, key), recorded["paused_logits"], atol=1e-5)
    assert estimator.evaluate(batches(HELD_OUT, labels))["global_step"] == PAUSE

    estimator = search(folder, **settings).train(batches(labels=labels), steps=3 * STEPS - PAUSE)
    assert_iteration_matches(estimator.module, recorded)
    np.testing.assert_allclose(logits_of(estimator, key), recorded["logits"], atol=1e-4)

    estimator.train(batches(labels=labels), steps=STEPS)
    assert json.loads((folder / "architecture-3.json").read_text())["global_step"] == 4 * STEPS
    assert before.items() <= contents(folder).items()
    assert_same_ensemble(search(folder, **settings), estimator)


def test_the_originals_reports_are_read():
    reports = read_tf_reports(FIXTURES / "two_heads_run/report")
    assert {n: sorted(each.name for each in reports[n]) for n in reports} == {
        0: ["width_4", "width_5"],
        1: ["previous_ensemble", "width_6", "width_7"],
    }
    report = next(each for each in reports[0] if each.name == "width_4")
    assert report.hparams == {"width": 4, "deep": False}
    assert report.attributes == {"kind": "dense", "scale": 0.5}
    assert report.included_in_final_ensemble
    assert report.metrics["loss"] == pytest.approx(
        report.metrics["loss/kind"] + 0.5 * report.metrics["loss/size"]
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"generator": dnn(initial_num_layers=5)}, "the generator offers"),
        ({"generator": dnn(layer_size=7)}, "shape"),
        ({"mixture_weight_type": "vector"}, "Check mixture_weight_type"),
        ({"ensemble_strategies": [adanet.SoloStrategy()]}, "has the candidates"),
        ({"report_materializer": adanet.ReportMaterializer(batches())}, "report_dir"),
    ],
)
def test_settings_that_are_not_the_runs_are_refused_every_time(changes, message, tmp_path):
    estimator = search(
        copy_run("scalar", tmp_path / "run"), **recorded_settings("scalar")[0] | changes
    )
    for _ in range(2):
        with pytest.raises((CheckpointError, ConfigError), match=message):
            estimator.ensemble(X)


def test_missing_and_damaged_files_are_named(tmp_path):
    folder, settings = copy_run("two_heads", tmp_path / "run"), recorded_settings("two_heads")[0]
    with pytest.raises(ConfigError, match="give a batch of features"):
        search(folder, **settings).ensemble()
    (folder / "architecture-1.json").write_text('{"subnetworks": 3}')
    with pytest.raises(CheckpointError, match=r"architecture-1\.json is not an architecture"):
        search(folder, **settings).ensemble(X)
    reports = folder / "report/iteration_reports.tfrecord"
    reports.write_bytes(reports.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="at offset 544: the file is cut short"):
        search(folder, **settings).ensemble(X)


def test_mixture_slots_that_the_optimizer_cannot_take_are_not_dropped_silently(tmp_path):
    ensembler = adanet.ComplexityRegularizedEnsembler(lambda p: torch.optim.SGD(p, 0.1))
    estimator = search(copy_run("scalar", tmp_path / "run"), steps=STEPS, ensemblers=[ensembler])
    with pytest.warns(TorchportWarning, match="SGD cannot take"):
        estimator.ensemble(X)


@pytest.mark.parametrize("force_grow", [False, True])
def test_the_reference_run_gives_its_logits_and_grows(force_grow, shared, tmp_path):
    folder = tmp_path / "run"
    shutil.copytree(shared / "reference/runs/adanet", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    io = np.load(folder / "io.npz")
    estimator = search(
        folder,
        dnn(optimizer("GradientDescentOptimizer", 0.1), layer_size=16),
        steps=150,
        head=adanet.MultiClassHead(10),
        adanet_lambda=0.001,
        adanet_beta=0.001,
        use_bias=True,
        force_grow=force_grow,
    )
    images, labels = load_digits()
    training = array_input_fn(images[:1500].reshape(-1, 64), labels[:1500], batch_size=50)
    estimator.train(training, max_steps=450)  # it is there already
    (batch,) = estimator.predict([io["x"]], yield_single_examples=False)
    np.testing.assert_allclose(batch["logits"], io["logits"], atol=1e-5)
    np.testing.assert_allclose(batch["probabilities"], io["probabilities"], atol=1e-5)

    previous = estimator.train(training, steps=1).module.candidates[0]
    expected = io["logits_grown" if force_grow else "logits"]
    np.testing.assert_allclose(previous(torch.from_numpy(io["x"])).detach(), expected, atol=1e-5)
