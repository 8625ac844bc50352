"""A load that may be wrong says so, and what it advises gives TensorFlow's outputs."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.migrate import ports
from tests.migrate.recordings import difference, load, load_warned, recording
from torchport import load_tf_checkpoint
from torchport import nn as tf
from torchport.migrate import MappingError
from torchport_compat.errors import TorchportWarning


def assert_warns_and_differs(net, name, message, **options):
    with pytest.warns(TorchportWarning, match=message):
        load_warned(net, name, compare=False, **options)
    assert difference(net, name) > 1e-3


def assert_agrees(net, name, **options):
    load(net, name, **options)
    assert difference(net, name) < 1e-5


def last_step(layer):
    return ports.Net(lambda net, x: net.layer(x)[0][:, -1], layer=layer)


def test_branches_are_told_apart_by_their_activations_or_else_named():
    def run(net, x):
        return net.head(net.value(x).tanh() * net.gate(x).sigmoid())

    net = ports.Net(run, gate=nn.Linear(4, 4), value=nn.Linear(4, 4), head=nn.Linear(4, 3))
    assert_warns_and_differs(net, "gated", "value, gate .* different branches", graph=False)
    assert_agrees(net, "gated", graph=False, name_map={"net/dense": "gate"})
    assert_agrees(net, "gated")


@pytest.mark.parametrize("form", ["2-checkpoint", "2-h5", "3-keras"])
def test_keras_towers_are_not_interleaved(form):
    def tower():
        return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh())

    net = ports.Net(lambda net, x: net.a(x) - net.b(x), a=tower(), b=tower())
    with pytest.warns(TorchportWarning, match="different branches"):
        load_warned(net, f"towers-{form}")
    assert difference(net, f"towers-{form}") < 1e-5


@pytest.mark.parametrize("graph", [True, False])
def test_names_that_are_shifted_by_one(graph):
    def stack(*names):
        def run(net, x):
            for layer in net.children():
                x = layer(x).tanh()
            return x

        return ports.Net(run, **{name: nn.Linear(3, 3) for name in names})

    shifted = stack("hidden1", "hidden2", "hidden3")
    assert_warns_and_differs(shifted, "named_stack", "hidden2 to run before", graph=graph)
    assert_agrees(stack("hidden0", "hidden1", "hidden2"), "named_stack", graph=graph)


def test_images_that_are_flattened_straight_away():
    def net(flatten):
        return nn.Sequential(ports.channels_first(), flatten, nn.Linear(60, 3))

    assert_warns_and_differs(net(nn.Flatten()), "flat_images", "could not be checked")
    assert_agrees(net(tf.Flatten()), "flat_images")
    assert_agrees(nn.Sequential(nn.Flatten(), nn.Linear(60, 3)), "flat_images")


def _written_in_place(x):
    flat = x.new_empty(len(x), 12)
    for channel in range(2):
        flat[:, 6 * channel : 6 * channel + 6] = x[:, channel].flatten(1)
    return flat


BY_HAND = {
    "joined": lambda x: torch.cat([plane.flatten(1) for plane in x.unbind(1)], 1),
    "sliced": lambda x: torch.cat([plane.flatten(1) for plane in x.split(1, 1)], 1),
    "joined, then flattened": lambda x: torch.cat(x.unbind(1), 1).flatten(1),
    "stacked": lambda x: torch.stack(x.unbind(1), 1).flatten(1),
    "stacked pixels": lambda x: torch.stack(x.flatten(2).unbind(2), 2).flatten(1),
    "in place": _written_in_place,
}


@pytest.mark.parametrize("way", BY_HAND)
def test_a_flatten_written_by_hand_is_named(way):
    net = ports.square_flatten(BY_HAND[way])
    assert_warns_and_differs(net, "square_flatten", r"hidden\.weight could not be checked")


@pytest.mark.parametrize("axes", [(0, 3, 1, 2), (0, 3, 2, 1)])
def test_a_graph_that_moves_channels_before_rows(axes):
    def run(net, x):
        x = net.conv(x.movedim(-1, 1)).tanh().permute(axes).flatten(2)
        return net.head(x).tanh().mean(1)

    assert_agrees(ports.Net(run, conv=nn.Conv2d(2, 4, 1), head=nn.Linear(12, 3)), "columns")


def test_pixel_shuffles():
    def net(before, after):
        return nn.Sequential(
            *(ports.channels_first(), nn.Conv2d(2, 8, 1), nn.Tanh(), before, nn.PixelShuffle(2)),
            *(nn.Conv2d(2, 3, 1), nn.Tanh(), nn.PixelUnshuffle(2), after),
            *(nn.Flatten(), nn.Linear(48, 3)),
        )

    before, after, neither = nn.ChannelShuffle(4), nn.ChannelShuffle(3), nn.Identity()
    assert_warns_and_differs(net(neither, after), "subpixel", r"ChannelShuffle\(4\) just before")
    assert_warns_and_differs(net(before, neither), "subpixel", r"ChannelShuffle\(3\) just after")
    assert_agrees(net(before, after), "subpixel")


def test_a_cell_with_another_activation():
    stock = last_step(nn.LSTM(2, 3, batch_first=True))
    assert_warns_and_differs(stock, "relu_lstm", 'activation="relu"')
    assert_agrees(tf.RNN(tf.LSTMCell(2, 3, activation="relu")), "relu_lstm")


def test_weights_from_an_old_keras_may_have_hard_gates():
    name = "lstm-1-weights"
    for net in (last_step(nn.LSTM(2, 3, batch_first=True)), tf.RNN(tf.LSTMCell(2, 3))):
        assert_warns_and_differs(net, name, r"Keras 2\.2\.4-tf has hard_sigmoid gates")
    assert_agrees(tf.RNN(tf.LSTMCell(2, 3, recurrent_activation="hard_sigmoid")), name)


def test_a_keras_archive_gives_the_settings_of_renamed_layers():
    def net(gates):
        cell = tf.LSTMCell(2, 3, recurrent_activation=gates)
        return nn.Sequential(tf.RNN(cell), tf.BatchNorm1d(3, center=False))

    for gates in ("sigmoid", "hard_sigmoid"):  # Keras 3 changed the slope
        assert_warns_and_differs(net(gates), "configured-3-keras", "functional.hardsigmoid")
    assert_agrees(net(F.hardsigmoid), "configured-3-keras")


@pytest.mark.parametrize("graph", [True, False])
def test_averaged_moments_are_a_batch_norm(graph):
    blocks = [(nn.Linear(3, 3), nn.Tanh(), nn.BatchNorm1d(3, 1e-3, 0.5)) for _ in range(2)]
    assert_agrees(nn.Sequential(*blocks[0], *blocks[1]), "averaged_moments", graph=graph)


def test_the_graph_orders_biases_whose_names_say_nothing():
    def run(net, x):
        return net.encode(x).tanh() @ net.encode.weight + net.shift

    assert_agrees(
        ports.Net(run, shift=nn.Parameter(torch.zeros(3)), encode=nn.Linear(3, 3)), "tied"
    )


def test_two_copies_of_a_network_point_to_the_scope():
    with pytest.raises(MappingError, match="only one of critic, generator, give it as the scope"):
        load_tf_checkpoint(nn.Linear(2, 2), recording("two_adams", graph=False))


def all_convolutional(dilation=2, flatten=nn.Flatten):
    dilated = nn.Conv2d(2, 2, 3, padding="same", dilation=dilation)
    return nn.Sequential(ports.channels_first(), dilated, nn.Tanh(), flatten(), nn.Linear(24, 3))


def test_a_forgotten_dilation():
    message = r"dilation is \[1, 1\], but TensorFlow's was \[2, 2\]"
    assert_warns_and_differs(all_convolutional(dilation=1), "all_convolutional", message)


@pytest.mark.parametrize("graph", [True, False])
@pytest.mark.parametrize("flatten", [nn.Flatten, tf.Flatten])
def test_a_dense_layer_stands_for_a_convolution_as_large_as_its_input(flatten, graph):
    assert_agrees(all_convolutional(flatten=flatten), "all_convolutional", graph=graph)


def test_an_encoder_comes_before_its_decoder():
    net = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(3, 3), nn.Tanh())))
    assert_agrees(net, "two_scopes", graph=False)
