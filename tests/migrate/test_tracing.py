"""One run of the module shows how it flattens, and leaves it as it was."""

import random

import lightning
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.helpers.weights import assert_same_weights, snapshot
from tests.migrate import ports
from tests.migrate.recordings import difference, first_batch, load, load_warned
from torchport import nn as tf
from torchport.migrate import MappingError
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.mapping.trace import trace_module

CHANNELS_FIRST = {
    "nn.Flatten": nn.Flatten(),
    "view": lambda x: x.contiguous().view(-1, 12),
    "reshape": lambda x: torch.reshape(x, (x.shape[0], -1)),
    "in two steps": lambda x: x.flatten(2).flatten(1),
    "dropout": lambda x: F.dropout(F.dropout2d(x, training=False).flatten(1), training=False),
    "pools": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 1), (2, 3)).flatten(1),
    "there and back": lambda x: x.permute(0, 2, 3, 1).permute(0, 3, 1, 2).flatten(1),
    "example by example": lambda x: torch.stack(x.unbind(0)).flatten(1),
    "split and joined": lambda x: torch.cat(x.chunk(2, 1), 1).flatten(1),
    "padded and cropped": lambda x: F.pad(x, (1, 1))[..., 1:-1].flatten(1) * 1 + 0,
    "memory format": lambda x: x.contiguous(memory_format=torch.channels_last).flatten(1),
    "rows, then channels": lambda x: x.transpose(1, 2).flatten(1),
    "unflattened again": lambda x: x.flatten(1).view(-1, 2, 2, 3).flatten(1),
    "pixel by pixel": lambda x: (
        x.movedim(1, -1).reshape(-1, 2).clone().view(-1, 2, 3, 2).movedim(-1, 1).flatten(1)
    ),
    "double precision": lambda x: x.double().flatten(1).float(),
}
CHANNELS_LAST = {
    "our Flatten": tf.Flatten(),
    "permute": lambda x: x.permute(0, 2, 3, 1).reshape(len(x), -1),
    "movedim": lambda x: nn.Flatten()(x.movedim(1, -1)),
    "transpose": lambda x: x.flatten(2).mT.flatten(1),
    "einsum": lambda x: torch.einsum("nchw->nhwc", x).flatten(1),
}


@pytest.mark.parametrize("way", [*CHANNELS_FIRST, *CHANNELS_LAST])
@pytest.mark.parametrize("examples", [1, 2])
def test_every_way_to_flatten(way, examples):
    net = ports.square_flatten((CHANNELS_FIRST | CHANNELS_LAST)[way])
    inputs = (first_batch("square_flatten")[:examples],)
    report = load(net, "square_flatten", graph=False, example_inputs=inputs)
    assert difference(net, "square_flatten") < 1e-5
    assert ("channels_first" in str(report)) == (way in CHANNELS_FIRST)


def test_a_dense_layer_stands_for_a_pointwise_convolution():
    def run(net, x):
        x = F.avg_pool2d(x.movedim(-1, 1), 1).movedim(1, -1)
        return net.head(net.hidden(net.each(x).tanh().movedim(-1, 1).flatten(1)).tanh())

    net = ports.Net(run, each=nn.Linear(2, 2), hidden=nn.Linear(12, 12), head=nn.Linear(12, 3))
    load(net, "square_flatten")
    assert difference(net, "square_flatten") < 1e-5


def test_a_graph_that_flattens_channels_first_needs_steps_the_other_way():
    net = ports.channels_first_graph(tf.Flatten)
    load(net, "channels_first_graph")
    assert difference(net, "channels_first_graph") < 1e-5


def test_a_reshape_that_is_channels_last_already_is_left_alone():
    net = ports.autoencoder()
    net[9] = ports.Apply(lambda x: x.view(-1, 2, 3, 3).permute(0, 3, 1, 2))
    load(net, "autoencoder")
    assert difference(net, "autoencoder") < 1e-5


@pytest.mark.parametrize(
    "flatten",
    [
        lambda x: x.flatten(1)[:, torch.arange(12)],
        lambda x: F.unfold(x, (2, 3)).squeeze(-1),
    ],
    ids=["indexed", "unfolded"],
)
def test_a_flatten_that_cannot_be_followed_is_named(flatten):
    with pytest.warns(TorchportWarning, match=r"hidden\.weight could not be checked"):
        load_warned(ports.square_flatten(flatten), "square_flatten")


def test_without_inputs_the_flatten_is_said_to_be_unchecked():
    net = ports.square_flatten(tf.Flatten())
    with pytest.warns(TorchportWarning, match="could not be checked whether the flatten"):
        report = load_warned(net, "square_flatten", example_inputs=None)
    assert "could not be checked" in str(report)
    assert difference(net, "square_flatten") < 1e-5


def test_without_inputs_a_sequential_shows_its_flatten():
    net = ports.conv_batch_norm()
    with pytest.warns(TorchportWarning, match="taken from the nn.Sequential"):
        load_warned(net, "conv_batch_norm", example_inputs=None)
    assert difference(net, "conv_batch_norm") < 1e-5


class Restless(nn.Module):
    """Changes all that a forward can change."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(2, 3, max_norm=0.1), nn.BatchNorm1d(3)
        self.rnn = tf.RNN(tf.RNNCell(3, 3), stateful=True)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("last", torch.zeros(3))
        self.seen = 0

    def forward(self, x):
        self.calls += 1
        self.seen += 1
        self.last = self.table(torch.tensor(1)) + torch.rand(3) + random.random() + np.random.rand()
        return self.rnn(self.norm.train()(x.mul_(2))[:, None])


def random_numbers():
    return torch.rand(()).item(), random.random(), np.random.rand()


def seed():
    torch.manual_seed(0), random.seed(0), np.random.seed(0)


def test_the_run_leaves_no_trace():
    net, x = Restless(), torch.ones(4, 3)
    net.norm.eval()
    before, modes = snapshot(net), [layer.training for layer in net.modules()]
    seed()
    expected = random_numbers()
    seed()
    with pytest.raises(MappingError):
        load(net, "deep_dense", example_inputs=(x,))
    assert random_numbers() == expected
    assert_same_weights(net, before)
    assert [layer.training for layer in net.modules()] == modes
    assert (net.seen, net.rnn.states, x.max()) == (0, None, 1)


@pytest.mark.parametrize(
    "form",
    [lambda x: x, lambda x: [x], lambda x: (x.double().numpy(),), lambda x: {"x": x}],
    ids=["tensor", "list", "numpy", "keywords"],
)
def test_forms_of_example_inputs(form):
    net = ports.square_flatten()
    with torch.inference_mode():
        load(net, "square_flatten", example_inputs=form(first_batch("square_flatten")))
    assert difference(net, "square_flatten") < 1e-5


def test_lazy_layers_are_made_by_the_run():
    net = ports.square_flatten()
    net.hidden = nn.LazyLinear(12)
    with pytest.raises(ConfigError, match=r"lazy parameters hidden\.weight"):
        load(net, "square_flatten", example_inputs=None)
    load(net, "square_flatten")
    assert difference(net, "square_flatten") < 1e-5


def test_a_lightning_module_with_no_forward_and_its_own_example():
    module = lightning.LightningModule()
    module.net, module.example_input_array = ports.square_flatten(), first_batch("square_flatten")
    report = load(module, "square_flatten", example_inputs=None)
    assert report.names["net/dense/kernel"] == "net.hidden.weight"
    assert difference(module.net, "square_flatten") < 1e-5


def test_wrappers_and_other_precisions():
    net = ports.square_flatten().double()
    inputs = (first_batch("square_flatten").double(),)
    report = load(nn.DataParallel(net), "square_flatten", example_inputs=inputs)
    assert report.names["net/dense/kernel"] == "hidden.weight"
    assert difference(net.float(), "square_flatten") < 1e-5


class Summing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = torch.nn.Linear(2, 2)

    def forward(self, xs, training):
        assert training is False
        return self.dense(sum(xs))


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("form", [lambda xs: (xs,), lambda xs: {"xs": xs}, list])
def test_example_inputs_mean_what_they_mean_to_export(form, count):
    trace = trace_module(Summing(), form([torch.ones(3, 2)] * count))
    assert trace.forms == {"dense.weight": "dense"}
