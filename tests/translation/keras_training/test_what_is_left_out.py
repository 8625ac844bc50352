"""What has no counterpart is named, and the options of `translate` work as for a training op."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.fitting import evaluate, fit
from tests.helpers.keras_runs import batches_of, file_of, losses_of, results_of
from tests.translation.keras_training.running import edited, translated
from torchport.translated import import_training
from torchport_compat.errors import ConfigError, TorchportWarning

NETWORK = ["map.yaml", "model.py", "weights.safetensors"]
PIECEWISE = {"class_name": "PiecewiseConstantDecay", "config": {"boundaries": 3}}
RECIPE = """
- !GMPruningModifier
  params: [dense/kernel]
  init_sparsity: 0.5
  final_sparsity: 0.5
  start_epoch: 0
  end_epoch: 10
  update_frequency: 1
"""


def setting(**changes):
    return lambda config: config["optimizer_config"]["config"].update(changes)


def layer(index, **changes):
    return lambda config: config["config"]["layers"][index]["config"].update(changes)


def stored(kind, **config):
    return {"class_name": kind, "config": config}


@pytest.mark.parametrize(
    ("run", "edit", "message"),
    [
        ("3-keras-custom", None, "the loss 'cubed' has no translation. Pass --allow-missing"),
        ("legacy-ftrl", None, "the optimizer 'Ftrl' is none of"),
        ("3-keras-accumulated", None, "Adam has gradient_accumulation_steps=2"),
        ("legacy-sgd", setting(learning_rate=stored("WarmUp")), "the schedule 'WarmUp'"),
        ("legacy-sgd", setting(momentum="high"), "momentum must be"),
        ("legacy-sgd", lambda c: c.update(loss=["mse", "mae"]), "loss has 2 entries"),
        ("legacy-sgd", lambda c: c.update(loss=stored("Huber", reduction="none")), "'none'"),
        ("legacy-sgd", lambda c: c.update(loss=stored("Huber", delta="x")), "Huber has delta=x"),
        ("legacy-piecewise", setting(learning_rate=PIECEWISE), "not as Keras writes them"),
        ("2.2.4-sgd", lambda c: c.update(loss="huber_loss"), "the loss 'huber_loss'"),
        ("tf1-sgd", lambda c: c.update(loss="cosine_similarity"), "the loss 'cosine_similarity'"),
    ],
)
def test_training_that_cannot_be_carried_is_named(run, edit, message, tmp_path):
    path = edited(run, tmp_path, edit) if edit else file_of(run)
    with pytest.warns(TorchportWarning, match=message):
        assert torchport.translate(path, tmp_path / "port", check=False).files == NETWORK


@pytest.mark.parametrize("key", ["kernel_regularizer", "kernel_constraint"])
def test_the_users_regularizers_and_constraints_are_named(key, tmp_path):
    path = edited("legacy-sgd", tmp_path, layer(-1, **{key: stored("Mine")}), "model_config")
    with pytest.warns(TorchportWarning, match="'Mine' of dense/kernel has no translation"):
        assert torchport.translate(path, tmp_path / "port", check=False).files == NETWORK


def test_a_metric_that_is_unknown_is_named_and_does_not_stop_training(tmp_path):
    metrics = ["f1", stored("AUC", curve="PR"), "mae"]
    path = edited("legacy-sgd", tmp_path, lambda config: config.update(metrics=metrics))
    with pytest.warns(TorchportWarning, match="leaves out the metrics .*: 'f1', 'AUC'"):
        torchport.translate(path, tmp_path / "port", check=False)
    assert list(import_training(tmp_path / "port").load().metrics) == ["mae"]


def test_slots_that_do_not_fit_start_anew(tmp_path):
    path = edited("2.2.4-adamax", tmp_path, layer(1, trainable=False), "model_config")
    with pytest.warns(TorchportWarning, match="does not fit the trainable weights"):
        torchport.translate(path, tmp_path / "port", check=False)
    module = import_training(tmp_path / "port").load()
    assert (module.global_step, module.named_optimizers["Adamax"].state) == (4, {})


@pytest.mark.parametrize("run", ["legacy-custom", "3-keras-custom"])
def test_the_users_loss_and_metric_are_left_to_write(run, tmp_path):
    report = torchport.translate(file_of(run), tmp_path, allow_missing=True, check=False)
    assert "Left for you to write in training.py: signed, cubed." in str(report)
    training = import_training(tmp_path)
    with pytest.raises(NotImplementedError, match=r"Write cubed in training\.py"):
        training.load().score(*batches_of(run)[0])
    training.cubed = lambda y_true, y_pred: (y_true - y_pred).abs() ** 3
    training.signed = lambda y_true, y_pred: y_true - y_pred
    module = training.load()
    assert evaluate(module, batches_of(run)[0]) == pytest.approx(results_of(run), rel=1e-4)
    np.testing.assert_allclose(fit(module, batches_of(run)), losses_of(run), rtol=1e-4)


def test_the_users_schedule_is_left_to_write(tmp_path):
    path = edited("legacy-sgd", tmp_path, setting(learning_rate=stored("WarmUp", steps=3)))
    torchport.translate(path, tmp_path / "port", allow_missing=True, check=False)
    training = import_training(tmp_path / "port")
    assert "WarmUp, with {'steps': 3}" in training.learning_rate.__doc__
    training.learning_rate = lambda step: 0.1
    losses = fit(training.load(), batches_of("legacy-sgd"))
    np.testing.assert_allclose(losses, losses_of("legacy-sgd"), rtol=1e-4)


def test_names_in_the_file_stay_text(tmp_path):
    text = 'x"""\\\nraise SystemExit # {}'
    changes = {"loss": text, "metrics": [stored("MeanAbsoluteError", name=text), text, "keys"]}
    path = edited("legacy-sgd", tmp_path, lambda config: config.update(changes))
    torchport.translate(path, tmp_path / "port", allow_missing=True, check=False)
    metrics = import_training(tmp_path / "port").load().metrics
    assert list(metrics) == [text, f"{text}_1", "keys_metric"]


@pytest.mark.parametrize(
    ("path", "options", "note"),
    [
        (file_of("legacy-sgd", "last"), {}, "holds no optimizer, so there is no training.py"),
        (file_of("legacy-sgd"), {"outputs": ["embedding"]}, "Only the whole model gets"),
        (file_of("legacy-sgd"), {"train_op": False}, ""),
    ],
)
def test_only_the_network_is_written(path, options, note, tmp_path):
    report = torchport.translate(path, tmp_path, check=False, **options)
    assert (report.files, note in str(report)) == (NETWORK, True)


def test_a_recipe_prunes_at_the_stored_rate(tmp_path):
    options = {"recipe": RECIPE, "steps_per_epoch": 2}
    with pytest.raises(ConfigError, match="A recipe needs training"):
        torchport.translate(file_of("legacy-sgd", "last"), tmp_path, **options)
    module = translated("legacy-sgd", tmp_path, **options).load()
    fit(module, batches_of("legacy-sgd"))
    assert 0.5 <= (module.network.dense.weight == 0).float().mean() < 0.7
    assert module.named_optimizers["SGD"].param_groups[0]["lr"] == 0.1


@pytest.mark.slow
def test_the_commands_translate_and_fit(cli, tmp_path, monkeypatch):
    status, out, _ = cli("translate", file_of("3-keras-two_heads"), "-o", tmp_path)
    assert status == 0
    assert "categorical_crossentropy of kind, from its logits, times 2" in out
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "E,F,B", "--ignore"]
    subprocess.run([*ruff, "E501", "--no-cache", tmp_path / "training.py"], check=True)
    monkeypatch.chdir(tmp_path)
    columns = (torch.cat(column) for column in zip(*batches_of("3-keras-two_heads"), strict=True))
    np.savez(
        "data.npz", **dict(zip(("a", "b", "size_target", "kind_target"), columns, strict=False))
    )
    status, _, err = cli("fit", "-c", "fit.yaml", "--trainer.max_steps", 7)
    assert status == 0, err
