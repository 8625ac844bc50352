"""What a file says of its training is carried over, or else reported."""

import pytest
import torch
from torch import nn

from tests.migrate.recordings import arrays, load, load_warned, next_losses
from torchport import nn as tf
from torchport import optim
from torchport_compat.errors import TorchportWarning


def stack():
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.Tanh())))


def said(net, name, optimizer):
    with pytest.warns(TorchportWarning):
        return " ".join(load_warned(net, name, optimizer=optimizer).warnings)


@pytest.mark.parametrize("form", ["2-h5", "3-keras"])
@pytest.mark.parametrize(
    ("name", "kind", "settings"),
    [
        ("momentum", "MomentumOptimizer", {"lr": 0.05, "momentum": 0.9}),
        ("nesterov", "torch.optim.SGD", {"lr": 0.05, "momentum": 0.9, "nesterov": True}),
        ("adam", "AdamOptimizer", {"lr": 0.02, "epsilon": 1e-4}),
    ],
)
def test_keras_slots_carry_on_along_the_curve(name, form, kind, settings):
    net, stored = stack(), arrays(f"{name}-{form}")
    optimizer = optim.create(kind, net.parameters(), **settings)
    load(net, f"{name}-{form}", optimizer=optimizer)
    losses = next_losses(net, optimizer, [(stored["x"], stored["y"])] * 10)
    torch.testing.assert_close(losses, stored["losses"].double(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("form", ["2-h5", "3-keras", "3-weights"])
def test_another_rate_is_reported(form):
    net = stack()
    text = said(net, f"adam-{form}", optim.AdamOptimizer(net.parameters(), epsilon=1e-4))
    assert "learning rate is 0.001, but TensorFlow's was 0.02" in text
    assert ("starts from its initial state" in text) == (form == "3-weights")


@pytest.mark.parametrize("form", ["2-h5", "3-keras"])
def test_keras_clipping_and_regularizers_are_reported(form):
    net = stack()
    text = said(net, f"clipped-{form}", optim.GradientDescentOptimizer(net.parameters(), 0.05))
    assert "each to a norm of 0.5" in text
    assert "regularizers on dense" in text


def test_a_graphs_clipping_is_reported_and_so_are_regularizers_that_the_module_lacks():
    net = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
    optimizer = optim.MomentumOptimizer(net.parameters(), 0.05, 0.9)
    text = said(net, "regularized", optimizer)
    assert "to a norm of 0.5" in text
    assert "regularizers on dense/kernel" in text
    tf.add_regularizers(net[0], weight=tf.L2(0.05))
    assert "regularizers" not in said(net, "regularized", optimizer)
