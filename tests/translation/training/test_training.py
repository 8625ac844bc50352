"""A generated `training.py` follows TensorFlow's losses, and ends at its weights."""

import json

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback

import torchport
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from tests.translation.training.cases import CARRIED, case_of, folder_of, translated
from torchport.translated import import_training
from torchport_compat.graph import read_graph

PUBLIC = [
    *("bert-tiny", "cartpole-dqn", "dcscn-x2", "fsrcnn-x3", "lyrics-static-rnn", "mnist-ema"),
    *("phasenet-unet", "stock-rnn", "tf2onnx-regression", "thai-bigru"),
]


class Losses(Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, *_):
        self.values.append(module.last_loss.item())


def batches_of(recorded, inputs):
    return [
        tuple(torch.from_numpy(recorded[f"step{step}_in_{n}"]) for n in range(len(inputs)))
        for step in range(len(recorded["losses"]))
    ]


def fit(module, batches, **options):
    losses = Losses()
    loader = torch.utils.data.DataLoader(batches, batch_size=None)
    make_trainer(losses, max_epochs=1, **options).fit(module, loader)
    return losses.values


@pytest.mark.parametrize("name", CARRIED)
def test_it_trains_on_as_tensorflow_did(name, tmp_path):
    recorded = np.load(folder_of(name) / "train.npz")
    module = translated(name, tmp_path / "port").load()
    losses = fit(module, batches_of(recorded, case_of(name)["inputs"]))
    np.testing.assert_allclose(losses, recorded["losses"], rtol=1e-4)

    # Sorted, since the layouts differ. This covers what no loss shows: statistics and averages.
    graph = read_graph(folder_of(name))
    theirs = [n for n in graph.variables if graph.variables[n].trainable or "/moving_" in n]
    theirs += [n for n in graph.variables if n.startswith("target/")]
    theirs = [n for n in theirs if not n.endswith("Average")]
    for attribute, suffix in [("network", ""), ("averaged", "/ExponentialMovingAverage")]:
        if network := getattr(module, attribute, None):
            last = [
                recorded.get(f"last/{n}{suffix}", recorded[f"last/{n}"]).ravel() for n in theirs
            ]
            ours = [v.flatten() for v in network.state_dict().values() if v.is_floating_point()]
            np.testing.assert_allclose(
                torch.cat(ours).sort()[0], np.sort(np.concatenate(last)), atol=2e-5
            )
    assert hasattr(module, "averaged") == ("averaged" in name)


@pytest.mark.parametrize("name", ["clip_lookups", "bert", "two_kinds"])
def test_accumulating_half_batches_gives_the_same_weights(name, tmp_path):
    training = translated(name, tmp_path / "port")
    batches = batches_of(np.load(folder_of(name) / "train.npz"), case_of(name)["inputs"])
    halves = [half for batch in batches for half in zip(*(x.chunk(2) for x in batch), strict=True)]
    whole, accumulated = training.load(), training.load()
    fit(whole, batches)
    config = torchport.RunConfig(accumulate_grad_batches=2)
    torchport.Estimator(accumulated, None, config).train(lambda: halves, steps=len(batches))
    assert_same_weights(accumulated, whole, atol=1e-5)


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
