"""The comparison on loading passes correct ports and warns of wrong ones, whatever else ran."""

import pytest
import torch
from torch import nn

from tests.migrate.ports import Net
from tests.migrate.recordings import load
from torchport import optim
from torchport_compat.errors import TorchportWarning


def network(hidden=nn.Tanh, *rest):
    return nn.Sequential(nn.Linear(4, 6), hidden(), nn.Linear(6, 3), *rest)


def sampled(hidden):
    return network(hidden, nn.Linear(3, 2))


def online(hidden):
    return Net(lambda net, x: net.online(x), online=network(hidden), target=network())


def convolutional(hidden):
    return nn.Sequential(nn.Conv2d(1, 3, 1), hidden(), nn.Flatten(), nn.Linear(12, 3))


def normed(hidden):
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, 1e-3, 0.01), hidden(), nn.Linear(6, 3))


@pytest.mark.parametrize(
    ("name", "make", "options", "note"),
    [
        ("softmax", network, {}, "layers agree"),
        ("sampled", sampled, {}, "as far as dense_1"),
        ("two_networks", online, {}, "as far as online/dense_1"),
        ("two_networks", network, {"scope": "target"}, "as far as target/dense_1"),
        ("fixed_batch", network, {"example_inputs": torch.zeros(1, 4)}, "computes the outputs"),
        ("flat_images", convolutional, {"example_inputs": torch.zeros(1, 1, 2, 2)}, "computes the"),
        ("training_norm", normed, {}, "the batch's statistics"),
    ],
)
def test_only_the_wrong_port_warns(name, make, options, note):
    assert note in str(load(make(nn.Tanh), f"beside_{name}", **options))
    with pytest.raises(TorchportWarning, match="differs from the graph's translation"):
        load(make(nn.Sigmoid), f"beside_{name}", **options)


@pytest.mark.parametrize("last", [nn.Identity, nn.LeakyReLU])
def test_the_last_activation_is_compared_too(last):
    load(network(nn.Tanh, nn.LeakyReLU(0.2)), "beside_last_leaky")
    with pytest.raises(TorchportWarning, match="first at dense_1/LeakyRelu"):
        load(network(nn.Tanh, last()), "beside_last_leaky")


def load_with_adam(name, rate):
    net = network()
    load(net, f"beside_{name}", optimizer=optim.AdamOptimizer(net.parameters(), rate))


@pytest.mark.parametrize("name", ["decayed_rate", "stored_rate"])
def test_a_rate_that_is_no_constant_is_compared_at_the_step(name):
    load_with_adam(name, lambda step: 0.1 * 0.5 ** (step / 2))
    with pytest.raises(TorchportWarning, match=r"rate is 0.1, but TensorFlow's was 0.025"):
        load_with_adam(name, 0.1)


@pytest.mark.parametrize(("name", "text"), [("nadam", "was Nadam"), ("constrained", "constrained")])
def test_what_else_the_step_did_is_reported(name, text):
    with pytest.raises(TorchportWarning, match=text):
        load_with_adam(name, 0.001)
