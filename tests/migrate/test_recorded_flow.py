"""A TensorFlow 2 graph and a Keras configuration say what feeds what, as a `.meta` does."""

import pytest
import torch
from torch import nn

from tests.migrate.ports import Flattening, stack
from tests.migrate.recordings import difference, load, load_warned
from torchport import nn as tf_nn
from torchport_compat.errors import TorchportWarning


def assert_loads(net, name):
    report = load(net, f"flow_{name}")
    assert difference(net, f"flow_{name}") < 1e-5
    return report


@pytest.mark.parametrize("name", ["backwards-2-saved", "backwards-3-saved", "looped-2-saved"])
def test_a_subclassed_model_is_matched_in_the_order_it_runs(name):
    report = assert_loads(stack(), name)
    assert not report.by_order
    assert "computes the outputs of the graph's translation" in str(report)


@pytest.mark.parametrize(
    "name", ["transposed-2-saved", "transposed-3-saved", "einsum-2-saved", "permuted-2-untraced"]
)
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_axes_that_move_before_a_flatten_are_followed(name, order):
    assert_loads(Flattening(order), name)


def test_a_transpose_by_computed_axes_warns():
    with pytest.warns(TorchportWarning, match="may move the channels"):
        load_warned(Flattening((0, 1, 2, 3)), "flow_computed-2-saved")


def test_a_saved_model_says_how_it_was_compiled():
    net = Flattening((0, 1, 2, 3))
    with pytest.warns(TorchportWarning, match="clipped the gradients each to a norm of 0.5"):
        load_warned(
            net, "flow_permuted-2-untraced", optimizer=torch.optim.SGD(net.parameters(), 0.05)
        )


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = (
            nn.ModuleList([nn.Linear(4, width), nn.Linear(width, 4), nn.Linear(4, 4)])
            for width in (3, 5)
        )

    def forward(self, x):
        left = right = x
        for layer in self.one:
            left = layer(left).tanh()
        for layer in self.two:
            right = layer(right).tanh()
        return right - left


@pytest.mark.parametrize("form", ["2-h5", "2-saved", "2-untraced", "3-keras", "3-saved"])
def test_layers_of_one_shape_follow_those_that_feed_them(form):
    assert_loads(Towers(), f"towers-{form}")


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.two = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.one(x).tanh() * self.two(x).sigmoid()


@pytest.mark.parametrize("form", ["2-h5", "3-keras"])
def test_activations_tell_a_gate_from_its_value(form):
    assert_loads(Gated(), f"gated-{form}")


class Sequence(nn.Module):
    def __init__(self, epsilon=1e-3):
        super().__init__()
        self.conv = tf_nn.Conv1d(4, 4, 3, padding="same")
        self.norm = nn.BatchNorm1d(4, epsilon, 0.01)
        self.lstm = nn.LSTM(4, 2, batch_first=True, bidirectional=True)
        self.attend = nn.MultiheadAttention(4, 2, batch_first=True)
        self.level = nn.LayerNorm(4, 1e-3)
        self.gru, self.head = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 4)

    def forward(self, x):
        y = self.lstm(self.norm(self.conv(x.mT)).mT)[0]
        y = self.level(torch.add(y, self.attend(y, y, y)[0]))
        return self.head(self.gru(y)[1][0])


@pytest.mark.parametrize("form", ["2-saved", "3-saved"])
def test_a_saved_model_with_loops_loads_and_has_its_settings_checked(form):
    assert_loads(Sequence(), f"sequence-{form}")
    with pytest.warns(TorchportWarning, match="norm: epsilon is 1e-05, but TensorFlow's was 0.001"):
        load_warned(Sequence(1e-5), f"flow_sequence-{form}")
