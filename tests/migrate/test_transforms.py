"""Transforms can be undone, and the order of names is read as people mean it."""

import pytest
import torch

from tests.migrate import ports
from tests.migrate.recordings import load, recording
from torchport_compat import open_checkpoint
from torchport_compat.mapping import to_tensorflow, to_torch
from torchport_compat.mapping.names import compare_parts, split_role


@pytest.mark.parametrize(
    "steps",
    [
        [],
        [{"permute": [2, 0, -2]}],
        [{"flip": [0, 2]}, {"reshape": [-1, 4]}, {"permute": [1, 0]}],
        [{"reorder": [1, 2, 0, 1]}],
        [{"channels_first": [1, 3]}],
        [{"channels_first": [-2, 2, 6, 18, 2]}],
        [{"add": [0, 2, 1.0]}, {"permute": [1, 0, 2]}],
    ],
)
def test_to_tensorflow_undoes_to_torch(steps):
    values = torch.arange(144.0).reshape(2, 18, 4)
    transform = {"shape": [2, 18, 4], "steps": steps}
    moved = to_torch(values, transform)
    assert torch.equal(moved, values) == (not steps)
    assert torch.equal(to_tensorflow(moved, transform), values)


def test_channels_first_is_the_order_of_a_torch_flatten():
    image = torch.rand(2, 3, 4)  # height, width, channels
    transform = {"shape": [24], "steps": [{"channels_first": [0, 4]}]}
    assert torch.equal(to_torch(image.flatten(), transform), image.permute(2, 0, 1).flatten())


def test_a_part_of_a_fused_kernel_goes_back_to_that_part():
    net = ports.stacked_lstm()
    carried = load(net, "stacked_lstm").carried()
    variable = "net/rnn/multi_rnn_cell/cell_1/basic_lstm_cell/kernel"
    assert carried["names"][variable] == ["rnn.weight_ih_l1", "rnn.weight_hh_l1"]
    parts = [
        to_tensorflow(net.get_parameter(name), carried["transforms"][name])
        for name in carried["names"][variable]
    ]
    kernel = torch.from_numpy(open_checkpoint(recording("stacked_lstm"))[variable])
    assert torch.equal(torch.cat(parts), kernel)


@pytest.mark.parametrize(
    ("early", "late"),
    [
        ("dense", "dense_1"),
        ("weights_2", "weights_10"),
        ("conv1_2", "conv2_1"),
        ("Conv2d_1_pointwise", "Conv2d_2_depthwise"),
        ("res2a", "res2b"),
        ("input_layer", "layer_0"),
        ("hidden_3", "logits"),
        ("fw", "bw"),
    ],
)
def test_names_that_say_which_came_first(early, late):
    assert (compare_parts(early, late), compare_parts(late, early)) == (-1, 1)


@pytest.mark.parametrize("names", [("left", "right"), ("head_a", "head_b"), ("actor1", "critic2")])
def test_the_alphabet_is_not_an_order(names):
    assert compare_parts(*names) == 0


@pytest.mark.parametrize(
    ("leaf", "role", "layer"),
    [
        ("W_conv1", "kernel", "conv_1"),
        ("bd2", "bias", "d_2"),
        ("recurrent_kernel_1", "recurrent", "1"),
        ("bias_weights", "bias", "weights"),
        ("kernel_b", "kernel", "b"),
        ("Variable_3", None, "variable_3"),
    ],
)
def test_roles_in_names(leaf, role, layer):
    assert split_role(leaf) == (role, layer)
