"""The `training.py` of a compiled model follows Keras's losses, and ends at its weights."""

import copy
import json
import os

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.fitting import assert_resumes_exactly, evaluate, fit
from tests.helpers.keras_runs import RUNS, batches_of, file_of, losses_of, results_of
from tests.helpers.weights import assert_same_weights, weights
from tests.translation.keras_training.running import translated
from torchport.runtime import XLAAccelerator
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport.translated import import_training

QUICK = ["2.2.4-regularized", "legacy-sgd", "2-keras-smoothed", "3-keras-adam", "3-keras-two_heads"]
CARRIED = [run for run in RUNS if not run.endswith(("-custom", "-ftrl", "-accumulated"))]
# Before 2.3, and in TensorFlow 1, Keras did not report a metric by the name that it was given.
_RENAMED = {
    "acc": "accuracy",
    "size_mean_squared_error": "size_mse",
    "size_weighted_mean_absolute_percentage_error": "size_mape",
    "kind_weighted_categorical_accuracy": "kind_categorical_accuracy",
}


def by_short_names(results):
    return {_RENAMED.get(name, name): value for name, value in results.items()}


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[pytest.mark.slow] * (run not in QUICK)) for run in CARRIED]
)
def test_it_evaluates_and_trains_on_as_keras_did(run, tmp_path):
    module, batches = translated(run, tmp_path).load(), batches_of(run)
    expected = by_short_names(results_of(run))
    if run == "2.2.4-two_heads":  # it did not save its weighted metrics
        del expected["size_mape"], expected["kind_categorical_accuracy"]
    assert evaluate(module, batches[0]) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    np.testing.assert_allclose(fit(module, batches), losses_of(run), rtol=1e-4)

    # This covers what no loss shows: the last update, constraints and statistics.
    last = copy.deepcopy(module.network)
    torchport.load_tf_checkpoint(last, file_of(run, "last"), name_map=tmp_path / "map.yaml")
    if run in ("2.2.4-regularized", "2.3.1-regularized"):  # they corrected statistics otherwise
        assert_same_weights(weights(module.network), weights(last), atol=2e-5)
    else:
        assert_same_weights(module.network, last, atol=2e-5)


def halved(batches):
    return [half for batch in batches for half in zip(*(x.chunk(2) for x in batch), strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "run", ["3-keras-adam", "3-keras-clipvalue", "legacy-nadam", "2-keras-smoothed"]
)
def test_two_processes_and_accumulated_halves_train_as_one_batch(run, tmp_path):
    training, batches = translated(run, tmp_path), batches_of(run)
    whole, accumulated, together = (training.load() for _ in range(3))
    fit(whole, batches)
    fit(accumulated, halved(batches), accumulate_grad_batches=2)
    assert_same_weights(accumulated, whole, atol=1e-5)
    with forked_ranks(2, threads=1):
        own = halved(batches)[int(os.environ["LOCAL_RANK"]) :: 2]
        shared = fit(together, own, strategy="ddp", devices=2, use_distributed_sampler=False)
    assert_same_weights(together, whole, atol=1e-5)
    np.testing.assert_allclose(shared, losses_of(run), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("run", ["3-keras-nadam", "3-keras-ema", "3-keras-warm_up"])
def test_resuming_is_exact(run, tmp_path):
    training, batches = translated(run, tmp_path / "port"), batches_of(run)
    assert_resumes_exactly(training.load, batches, tmp_path / "run")


@pytest.mark.xla
@pytest.mark.parametrize("run", ["3-keras-adam", "3-keras-nadam"])
def test_it_trains_on_under_xla(run, tmp_path):
    losses = fit(translated(run, tmp_path).load(), batches_of(run), accelerator=XLAAccelerator())
    np.testing.assert_allclose(losses, losses_of(run), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["emg-rnn/model/model.keras", "tiny-resnet/model/pretrainedResnet.h5"]
)
def test_public_models_train_on(name, shared, fixtures, tmp_path):
    run = json.loads((fixtures / "translation/keras_public_training.json").read_text())[name]
    assert not torchport.translate(shared / "graphs" / name, tmp_path, check=False).warnings
    module, random, batches = import_training(tmp_path).load(), np.random.RandomState(0), []
    for layer in module.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    for _ in run["losses"]:
        x = torch.from_numpy(random.randn(*run["shape"])).float()
        y = torch.from_numpy(random.randint(run["classes"], size=len(x)))
        batches.append((x, y if run["is_sparse"] else torch.eye(run["classes"])[y]))
    np.testing.assert_allclose(fit(module, batches), run["losses"], rtol=1e-4)
