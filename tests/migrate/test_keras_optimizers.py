"""A port that was written by hand takes the slots of any of Keras's optimizers."""

import numpy as np
import pytest
from torch import nn

from tests.helpers.keras_runs import batches_of, file_of, losses_of
from torchport import load_tf_checkpoint, optim
from torchport.optim import keras
from torchport_compat.errors import TorchportWarning

_OLDER = {"epsilon_in_root": False}


class Words(nn.Module):
    def __init__(self, *, sparse=False):
        super().__init__()
        self.embedding, self.dense = nn.Embedding(24, 3, sparse=sparse), nn.Linear(3, 2)

    def forward(self, words):
        return self.dense(self.embedding(words).amax(1))


def assert_follows(run, net, optimizer, before_step=lambda: None):
    losses = []
    for words, targets in batches_of(run):
        optimizer.zero_grad()
        (loss := (net(words) - targets).square().mean()).backward()
        before_step()
        optimizer.step()
        losses.append(loss.item())
    np.testing.assert_allclose(losses, losses_of(run), rtol=1e-4)


@pytest.mark.parametrize(
    ("run", "kind", "rate", "settings"),
    [
        ("2.2.4-sgd", keras.SGD, 0.1, {"momentum": 0.9}),
        ("2.0.5-rmsprop", keras.RMSprop, 0.02, {"epsilon": 1e-3, **_OLDER}),
        ("legacy-sgd", keras.SGD, 0.1, {"momentum": 0.9}),
        ("legacy-rmsprop", keras.RMSprop, 0.02, {"epsilon": 1e-3, **_OLDER}),
        ("legacy-adagrad", keras.Adagrad, 0.1, {"epsilon": 1e-2, **_OLDER}),
        ("legacy-adadelta", keras.Adadelta, 1.0, {"epsilon": 1e-3}),
        ("legacy-adamax", keras.Adamax, 0.05, {}),
        ("legacy-nadam", keras.Nadam, 0.05, {"schedule_decay": 0.004}),
        ("2-h5-amsgrad", keras.Adam, 0.05, {"beta_2": 0.5, "amsgrad": True}),
        ("2-h5-adadelta", keras.Adadelta, 1.0, {"epsilon": 1e-3}),
        ("2-keras-adagrad", keras.Adagrad, 0.1, {"epsilon": 1e-2}),
        ("2-keras-adamax", keras.Adamax, 0.05, {}),
        (
            "2-keras-centered",
            keras.RMSprop,
            0.02,
            {"epsilon": 1e-3, "momentum": 0.5, "centered": 1},
        ),
    ],
)
def test_it_trains_on_as_keras_2_did(run, kind, rate, settings):
    net = Words(sparse=run.startswith("legacy"))
    optimizer = kind(net.parameters(), rate, **settings)
    assert not load_tf_checkpoint(net, file_of(run), optimizer=optimizer).warnings
    assert_follows(run, net, optimizer)


@pytest.mark.parametrize("run", ["3-h5-nadam", "3-keras-nadam"])
def test_keras_3_counts_each_lookup(run):
    net = Words()
    optimizer, lookups = keras.Nadam(net.parameters(), 0.05), optim.LookupGradients(net.embedding)
    with pytest.warns(TorchportWarning, match="call `count_lookups`"):
        load_tf_checkpoint(net, file_of(run), optimizer=optimizer)
    assert_follows(run, net, optimizer, lambda: optimizer.count_lookups(lookups))


def test_adamw_is_carried_and_its_clipping_is_reported():
    net = Words()
    optimizer = keras.AdamW(net.parameters(), 0.05, weight_decay=0.2)
    lookups = optim.LookupGradients(net.embedding)
    with pytest.warns(TorchportWarning, match="to a global norm of 0.2"):
        load_tf_checkpoint(net, file_of("2-keras-adamw"), optimizer=optimizer)
    assert_follows(
        "2-keras-adamw",
        net,
        optimizer,
        lambda: optim.clip_by_global_norm(net.parameters(), 0.2, lookups),
    )


def test_the_arithmetic_of_another_version_is_reported():
    net = Words()
    optimizer = keras.RMSprop(net.parameters(), 0.02, epsilon=1e-3)
    with pytest.warns(TorchportWarning, match="epsilon_in_root is True, but .* was False"):
        load_tf_checkpoint(net, file_of("2.2.4-rmsprop"), optimizer=optimizer)
