"""A generated `training.py` follows TensorFlow's losses, and ends at its weights."""

import copy
import json
import os

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.fitting import assert_resumes_exactly, fit
from tests.helpers.weights import assert_same_weights
from tests.translation.training.cases import CARRIED, batches_of, case_of, folder_of, translated
from torchport.runtime import XLAAccelerator
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport.translated import import_training

PUBLIC = [
    *("bert-tiny", "cartpole-dqn", "dcscn-x2", "fsrcnn-x3", "lyrics-static-rnn", "mnist-ema"),
    *("phasenet-unet", "stock-rnn", "tf2onnx-regression", "thai-bigru"),
]


@pytest.mark.parametrize("name", CARRIED)
def test_it_trains_on_as_tensorflow_did(name, tmp_path):
    recorded, port = np.load(folder_of(name) / "train.npz"), tmp_path / "port"
    module = translated(name, port).load()
    losses = fit(module, batches_of(recorded, case_of(name)["inputs"]))
    np.testing.assert_allclose(losses, recorded["losses"], rtol=1e-4)

    # This covers what no loss shows: the last update, statistics and averages.
    assert hasattr(module, "averaged") == name.startswith(("averag", "resource_av", "tutorial"))
    for attribute in ("network", "averaged"):
        if network := getattr(module, attribute, None):
            last = copy.deepcopy(network)
            options = {"name_map": port / "map.yaml", "moving_averages": attribute == "averaged"}
            torchport.load_tf_checkpoint(last, folder_of(name) / "last", **options)
            ours, theirs = (
                dict(x.named_parameters()) if name == "slim_clones" else x.state_dict()
                for x in (network, last)
            )
            torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


def run_of(name, tmp_path):
    training = translated(name, tmp_path / "port")
    return training, batches_of(np.load(folder_of(name) / "train.npz"), case_of(name)["inputs"])


def halved(batches):
    return [half for batch in batches for half in zip(*(x.chunk(2) for x in batch), strict=True)]


@pytest.mark.parametrize("name", ["clip_lookups", "clip_lookups_by_value", "bert", "two_kinds"])
def test_accumulating_half_batches_gives_the_same_weights(name, tmp_path):
    training, batches = run_of(name, tmp_path)
    whole, accumulated = training.load(), training.load()
    fit(whole, batches)
    fit(accumulated, halved(batches), accumulate_grad_batches=2)
    assert_same_weights(accumulated, whole, atol=1e-5)


@pytest.mark.parametrize(
    "name",
    [
        *("clip_lookups", "clip_lookups_by_value", "sparse_momentum", "factorization"),
        *("bert", "two_losses", "averaged", "deep_q", "reports_less"),
    ],
)
def test_two_processes_give_the_weights_and_the_losses_of_one(name, tmp_path):
    training, batches = run_of(name, tmp_path)
    alone, together = training.load(), training.load()
    losses = fit(alone, batches)
    with forked_ranks(2, threads=1):
        own = halved(batches)[int(os.environ["LOCAL_RANK"]) :: 2]
        shared = fit(together, own, strategy="ddp", devices=2, use_distributed_sampler=False)
    assert_same_weights(together, alone, atol=1e-5)
    np.testing.assert_allclose(shared, losses, rtol=1e-4)


@pytest.mark.parametrize(
    "name", ["bert", "averaged", "kept_state", "two_kinds", "scheduled_momentum", "pruned"]
)
def test_resuming_is_exact(name, tmp_path):
    training, batches = run_of(name, tmp_path)
    assert_resumes_exactly(training.load, batches, tmp_path / "run")


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("slim_clones", "from only some of the layer's calls"),
        ("with_metrics", "also writes accuracy/total, accuracy/count and 1 more"),
        ("stored_rate", "does not change the variable rate, so it stays at 0.15"),
        ("pruned_decayed", "A penalty reads the weights under the pruning masks"),
        ("deep_q", "outside the training op, such as copy, change target/hidden/kernel"),
        ("kept_state", "Each step sets state from its last batch"),
    ],
)
def test_what_differs_is_reported_by_name(name, note, tmp_path):
    assert note in str(torchport.translate(folder_of(name), tmp_path))


@pytest.mark.xla
@pytest.mark.parametrize("name", ["clip_lookups", "bert"])
def test_it_trains_on_under_xla(name, tmp_path):
    training, batches = run_of(name, tmp_path)
    losses = fit(training.load(), batches, accelerator=XLAAccelerator())
    np.testing.assert_allclose(losses, np.load(folder_of(name) / "train.npz")["losses"], rtol=1e-4)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_runs_train_on(name, shared, tmp_path):
    folder = shared / "graphs" / name
    case, recorded = json.loads((folder / "case.json").read_text()), np.load(folder / "train.npz")
    train = case["train"]
    names = {key: train[key] for key in ("inputs", "loss", "fixed")}
    port = tmp_path / "port"
    torchport.translate(
        folder / case["path"], port, outputs=case["outputs"], train_op=train["op"], **names
    )
    losses = fit(import_training(port).load(), batches_of(recorded, train["inputs"]))
    np.testing.assert_allclose(losses, recorded["losses"], rtol=1e-4)
