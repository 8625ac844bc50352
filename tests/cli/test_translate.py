import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.process import process_state
from tests.translation.training.cases import folder_of
from torchport.demo import copy_run, load_digits
from torchport.demo.digits import DATA
from torchport.translated import import_training


def test_a_pruned_run_is_translated_moved_and_trained_to_its_end(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_run("tf_run")
    command = "translate tf_run -o port --recipe tf_run/recipe.yaml --steps-per-epoch 30"
    status, out, err = cli(*command.split())
    assert (status, err) == (0, "")
    for text in [
        "IteratorGetNext:1",
        "nn.BatchNorm2d(8",
        "momentum=0.9",
        "not been compared with TensorFlow",
        "torchport verify port recording.npz --batch-statistics",
    ]:
        assert text in out
    shutil.rmtree("tf_run")
    port = shutil.move("port", tmp_path / "moved")
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=B,E4,E7,E9,F,I,UP"]
    subprocess.run([*ruff, "--no-cache", "."], cwd=port, check=True)

    images, labels = load_digits()
    names = import_training(port).Training.__doc__.removeprefix("A batch is (").rstrip(").")
    arrays = [images[:1500, ..., None], np.eye(10, dtype="float32")[labels[:1500]]]
    np.savez("data.npz", **dict(zip(names.split(", "), arrays, strict=True)))
    fit = [sys.executable, "-m", "torchport", "fit", "-c", port / "fit.yaml"]
    subprocess.run([*fit, "--data.batch_size=50", "--data.shuffle=false"], check=True)
    weights = torch.load("fit-run/torchport-300.ckpt", weights_only=True)["state_dict"]
    assert (weights["network.logits.weight"] == 0).float().mean() == pytest.approx(0.75, abs=0.002)
    network = runpy.run_path(port / "model.py")["load"]()
    logits = network(torch.from_numpy(images[1500:, ..., None])).detach()
    np.testing.assert_allclose(logits, np.load(DATA / "tensorflow.npz")["logits"], atol=1e-4)


def test_a_graph_in_training_mode_is_verified_with_batch_statistics(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out = cli("translate", folder_of("batch_norm"), "-o", "port")[1]
    command = shlex.split(next(line for line in out.splitlines() if "recording.npz" in line))[1:]
    recorded = np.load(folder_of("batch_norm") / "train.npz")
    np.savez("recording.npz", x=recorded["step0_in_0"], y=recorded["first_output"])
    assert (cli(*command, "--batch-statistics")[0], cli(*command)[0]) == (0, 1)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("dropout", "--feed keep_prob=1"),
        ("batch_norm", "--feed is_training=false"),
        ("sparse_adam", "--data your_batch.npz"),
        ("batch_norm", "--feed is_training=false --train-feed is_training=true"),
        ("fed_rate", "--inputs x:0 labels:0 rate:0 --outputs logits/BiasAdd:0 --train-op"),
    ],
)
def test_the_recorder_is_told_of_switches_and_integers(cli, tmp_path, name, words):
    assert words in cli("translate", folder_of(name), "-o", tmp_path)[1]


def test_without_its_recipe_a_pruned_run_keeps_its_masks(cli, tmp_path):
    assert "holds 2 masks fixed" in cli("translate", DATA / "tf_run", "-o", tmp_path)[1]
    module = import_training(tmp_path).load()
    before = module.network.logits.weight.detach().clone()
    batch = torch.rand(4, 8, 8, 1), torch.eye(10)[:4]
    torchport.Estimator(module).train(lambda: [batch] * 3, steps=3)
    assert torch.equal(module.network.logits.weight == 0, before == 0)
    assert not torch.equal(module.network.logits.weight, before)

    recipe = torchport.RecipeCallback(DATA / "tf_run/recipe.yaml", steps_per_epoch=30)
    torchport.Estimator(module).train(lambda: [batch] * 40, steps=40, hooks=[recipe])
    assert (module.network.logits.weight == 0).sum() > (before == 0).sum()


def test_the_command_that_it_suggests_works(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, _, err = cli("translate", folder_of("adversarial"), "-o", "port")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    (command,) = (line for line in err.splitlines() if line.startswith("  torchport"))
    status, out, _ = cli(*shlex.split(command)[1:])
    assert status == 0
    assert "--train-op Momentum or --train-op judging" in out


def test_training_that_cannot_be_carried_is_an_error_only_if_asked_for(cli, tmp_path):
    command = ["translate", folder_of("custom_gradient"), "--output", "logits/BiasAdd", "-o"]
    status, _, err = cli(*command, tmp_path / "asked", "--train-op", "Momentum")
    assert (status, list(tmp_path.iterdir())) == (1, [])
    assert "'IdentityN' has a custom gradient" in err
    status, _, err = cli(*command, tmp_path)
    assert status == 0
    assert "warning: Only the network was translated." in err
    assert not (tmp_path / "training.py").exists()


def test_a_fixed_rate_and_an_untouched_process(cli, tmp_path):
    before = process_state()
    assert cli("translate", folder_of("fed_rate"), "-o", tmp_path, "--fix", "rate:0=.25")[0] == 0
    assert process_state() == before
    assert "learning_rate=0.25" in (tmp_path / "training.py").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--fix", "rate"], "Cannot read --fix 'rate'"),
        (["--fix", "rate=fast"], "Cannot read --fix 'rate=fast'"),
        (["--fix", "rat=1"], "Did you mean 'rate'"),
        (["--steps-per-epoch", "30"], "Give the recipe too"),
        (["--recipe", DATA / "tf_run/recipe.yaml"], "net/conv2/kernel"),
    ],
)
def test_bad_options_write_nothing(cli, tmp_path, options, message):
    status, out, err = cli("translate", folder_of("fed_rate"), "-o", tmp_path / "port", *options)
    assert (status, out, list(tmp_path.iterdir())) == (1, "", [])
    assert message in err


def test_inspect_lists_a_graphs_parts(cli):
    status, out, _ = cli("inspect", "--graph", folder_of("bert"))
    text = " ".join(out.split())
    assert status == 0
    for part in [
        "x:0 float32 [?, 6] labels:0 int64 [?]",
        "logits/BiasAdd:0 float32 [?, 3]",
        "hidden MatMul, BiasAdd kernel [6, 8], bias [8]",
        "loss Mean:0",
        "polynomial_decay(0.02, step, 20, 0, 1), now 0.006",
        "clipped to a global norm of 0.4, for 4 variables",
    ]:
        assert part in text
