"""Carrying on, and starting from, runs that TensorFlow and SparseML wrote."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchport
from tests.helpers.callbacks import Losses
from tests.helpers.digits import IMAGES, LABELS, MOMENTUM, TEST, TRAIN, classifier
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from torchport import Estimator
from torchport.demo import DigitsNet, copy_run
from torchport.demo.digits import DATA
from torchport_compat.errors import CheckpointError, TorchportError, TorchportWarning

ADAM = {"optimizer": "AdamOptimizer", "optimizer_params": {"learning_rate": 0.01}}


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path / "run")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def zeros(module):
    return module.model.classifier.weight == 0


@pytest.mark.parametrize("optimizer", [MOMENTUM, ADAM], ids=["momentum", "adam"])
@pytest.mark.parametrize("devices", [1, 2])
def test_the_run_goes_on_along_tensorflows_curve(optimizer, devices, fixtures, tmp_path):
    recorded = DATA if optimizer is MOMENTUM else fixtures / "estimator/adam"
    run, expected = tmp_path / "run", np.load(recorded / "tensorflow.npz")
    shutil.copytree(recorded / "tf_run", run)
    before, curve = contents(run), Losses()
    config = torchport.RunConfig(devices=devices, sync_batchnorm=True)
    train = torchport.array_input_fn(IMAGES[:1500, None], LABELS[:1500], 50 // devices)

    def estimator():
        module = classifier(recipe_path=run / "recipe.yaml", keep_learning_rate=True, **optimizer)
        return torchport.Estimator(module, run, config)

    assert estimator().latest_checkpoint() == run / "model.ckpt-120"
    assert estimator().evaluate(TEST) == pytest.approx(
        {
            "loss": expected["loss"].item(),
            "accuracy": expected["accuracy"].item(),
            "global_step": 120,
        },
        rel=1e-5,
    )
    logits = [example["net_outputs"] for example in estimator().predict(TEST)]
    np.testing.assert_allclose(logits, expected["logits"], atol=1e-4, rtol=0)
    estimator().train(train, [curve], steps=7)
    estimator().train(train, [curve], max_steps=140)
    np.testing.assert_allclose(curve.values, expected["next_losses"][:20], rtol=1e-4)
    assert estimator().latest_checkpoint() == run / "torchport-140.ckpt"
    assert before.items() <= contents(run).items()


def test_the_public_sparseml_run_gives_its_masked_logits(shared, tmp_path):
    run = shutil.copytree(shared / "reference/runs/sparseml", tmp_path / "run")
    run.chmod(0o755)
    io, same = np.load(run / "io.npz"), torchport.nn.Conv2d
    net = nn.Sequential(
        *(same(1, 8, 3, padding="same"), nn.ReLU(), same(8, 16, 3, 2, "same"), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(256, 10)),
    )
    estimator = torchport.Estimator(classifier(net), run)
    test = torchport.array_input_fn(io["x"].transpose(0, 3, 1, 2), io["labels"], 64)
    logits = [example["net_outputs"] for example in estimator.predict(test)]
    np.testing.assert_allclose(logits, io["eval_logits"], atol=1e-4, rtol=0)
    assert estimator.evaluate(test) == pytest.approx(
        {
            "loss": io["eval_loss"].item(),
            "accuracy": io["eval_accuracy"].item(),
            "global_step": 140,
        },
        rel=1e-5,
    )


def test_the_recipes_rate_takes_effect_with_a_warning_and_its_range_ends_the_run(run):
    module = classifier(recipe_path=run / "recipe.yaml")
    with pytest.warns(TorchportWarning, match="keep_learning_rate"):
        torchport.Estimator(module, run).train(TRAIN)
    assert module.global_step == 300
    assert module.summaries()["learning_rate"] == pytest.approx(0.05 * 0.3**2)


def test_masks_are_held_without_a_recipe(run):
    first = torchport.Estimator(classifier(), run)
    first.evaluate(TEST)
    pruned = zeros(first.module)
    first.train(TRAIN, steps=3)
    second = torchport.Estimator(classifier(), run).train(TRAIN, steps=3)
    assert pruned.any()
    assert torch.equal(zeros(second.module), pruned)


def test_a_network_that_does_not_fit_is_refused_and_nothing_is_written(run):
    net, before = DigitsNet(), sorted(run.iterdir())
    net.classifier = nn.Linear(256, 12)
    with pytest.raises(TorchportError, match=r"net/logits/kernel.*classifier\.weight"):
        torchport.Estimator(classifier(net), run).train(TRAIN, steps=1)
    assert sorted(run.iterdir()) == before


@pytest.mark.parametrize("kind", ["tensorflow", "native"])
@pytest.mark.parametrize("through", ["warm_start_from", "checkpoint_path", "stock trainer"])
def test_a_warm_start_takes_weights_and_masks_but_no_step(kind, through, run, tmp_path):
    source = torchport.Estimator(classifier(), run)
    if kind == "native":
        source.train(TRAIN, steps=1)
    expected = source.evaluate(TEST)
    module = classifier(checkpoint_path=None if through == "warm_start_from" else run)
    if through == "stock trainer":
        make_trainer(max_steps=2).fit(module, TRAIN)
    else:
        start = run if through == "warm_start_from" else None
        estimator = torchport.Estimator(module, tmp_path / "new", warm_start_from=start)
        assert estimator.evaluate(TEST) == {**expected, "global_step": 0}
        estimator.train(TRAIN, steps=2)
    assert module.global_step == 2
    assert torch.equal(zeros(module), zeros(source.module))


def test_a_warm_start_gives_way_to_the_runs_own_checkpoint(run, tmp_path):
    first = torchport.Estimator(classifier(checkpoint_path=run), tmp_path / "new")
    expected = first.train(TRAIN, steps=2).evaluate(TEST)
    shutil.rmtree(run)
    assert (
        torchport.Estimator(classifier(checkpoint_path=run), tmp_path / "new").evaluate(TEST)
        == expected
    )


@pytest.mark.parametrize(("kind", "scope"), [("tensorflow", "net/conv2"), ("native", "features.3")])
def test_base_name_scope_takes_only_that_part(kind, scope, run):
    source = torchport.Estimator(classifier(), run)
    source.train(TRAIN, steps=1) if kind == "native" else source.evaluate(TEST)
    module = classifier(checkpoint_path=run, base_name_scope=scope)
    head = module.model.classifier.weight.clone()
    torchport.Estimator(module).evaluate(TEST)
    assert torch.equal(module.model.features[3].weight, source.module.model.features[3].weight)
    assert torch.equal(module.model.classifier.weight, head)
    with pytest.raises(TorchportError, match="nowhere"):
        torchport.Estimator(classifier(checkpoint_path=run, base_name_scope="nowhere")).evaluate(
            TEST
        )


def test_a_new_head_is_left_out_with_a_warning(run):
    net = DigitsNet()
    net.classifier = nn.Linear(256, 12)
    with pytest.warns(TorchportWarning, match=r"classifier\.weight"):
        torchport.Estimator(classifier(net, checkpoint_path=run)).evaluate(TEST)


def test_sparse_transfer_learning_keeps_the_zeros_of_a_checkpoint_without_masks(tmp_path):
    source = classifier()
    with torch.no_grad():
        source.model.classifier.weight[:, ::2] = 0
    path = torchport.runtime.Engine(source).save(tmp_path / "sparse.ckpt")
    module = classifier(checkpoint_path=path, sparse_transfer_learn=True)
    torchport.Estimator(module).train(TRAIN, steps=3)
    assert torch.equal(zeros(module), zeros(source))
    assert not torch.equal(module.model.classifier.weight, source.model.classifier.weight)


def test_a_missing_warm_start_is_named(tmp_path):
    with pytest.raises(CheckpointError, match="absent"):
        torchport.Estimator(classifier(), warm_start_from=tmp_path / "absent").train(TRAIN)


def test_a_warm_start_gives_way_to_weights_that_were_loaded(tmp_path):
    module, other = classifier(checkpoint_path=copy_run(tmp_path)), classifier()
    module.load_state_dict(other.state_dict())
    assert Estimator(module).evaluate(TEST) == Estimator(other).evaluate(TEST)


def test_a_run_comes_back_from_spawned_processes(tmp_path):
    """`ddp_fork` is `ddp_spawn` without the imports."""
    rows = TensorDataset(*TRAIN.data)
    alone, spawned = (classifier(checkpoint_path=copy_run(tmp_path / name)) for name in "ab")
    make_trainer(max_steps=3).fit(alone, DataLoader(rows, 50))
    make_trainer(max_steps=3, strategy="ddp_fork", devices=1).fit(
        spawned,
        DataLoader(rows, 50, sampler=torch.utils.data.DistributedSampler(rows, 1, 0, False)),
    )
    assert spawned.global_step == 3
    for module in (alone, spawned):  # this needs the slots and the masks too
        make_trainer(max_steps=5).fit(module, TRAIN)
    assert_same_weights(spawned, alone, atol=1e-6)
