"""Layers whose variables are not simply a kernel and a bias, and the check by translation."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from tests.helpers.weights import assert_same_weights, snapshot
from tests.migrate import ports
from tests.migrate.recordings import difference, load, load_warned
from torchport import nn as tf
from torchport.migrate import MappingError
from torchport_compat.checkpoint.roles import Kind
from torchport_compat.checkpoint.roles.names import NamedVariables
from torchport_compat.checkpoint.tensor_info import TensorInfo
from torchport_compat.errors import TorchportWarning


def sequence(layer):
    return ports.Net(lambda net, x: net.layer(x)[0], layer=layer)


def leaky(*slopes):
    return nn.Sequential(*(x for slope in slopes for x in (nn.Linear(4, 4), nn.LeakyReLU(slope))))


def normalized(norm):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return nn.Sequential(*(x for _ in range(2) for x in (norm(nn.Linear(4, 4)), nn.Tanh())))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        (
            "slopes",
            lambda: nn.Sequential(*(x for _ in "ab" for x in (nn.Linear(4, 4), nn.PReLU(4)))),
        ),
        ("cudnn_gru", lambda: sequence(nn.GRU(3, 4, batch_first=True))),
        ("weight_norm", lambda: normalized(parametrizations.weight_norm)),
        ("weight_norm", lambda: normalized(nn.utils.weight_norm)),
        ("spectral_norm", lambda: parametrizations.spectral_norm(nn.Linear(4, 3))),
        ("spectral_norm", lambda: nn.utils.spectral_norm(nn.Linear(4, 3))),
        ("clipped_cell", lambda: tf.RNN(tf.LSTMCell(3, 4, cell_clip=0.2), return_sequences=True)),
        ("leaky", lambda: leaky(0.2, 0.2, 0.2)),
    ],
)
def test_it_loads_and_agrees_with_the_translation(name, make):
    report = load(net := make(), name)
    assert difference(net, name) < 1e-5
    assert "computes the outputs of the graph's translation" in str(report)


def test_a_setting_that_no_check_knows_is_found_by_the_translation():
    net = leaky(0.2, 0.01, 0.2)
    before = snapshot(net)
    with pytest.raises(TorchportWarning, match=r"first at dense_2 \(.*4"):
        load(net, "leaky", example_inputs=torch.zeros(2, 4))
    assert_same_weights(net, before)
    assert not load(net, "leaky", compare=False).notes


def test_the_report_says_when_the_translation_cannot_run():
    assert "were not compared" in str(load(leaky(0.2, 0.2, 0.2), "leaky", graph=False))
    report = load(leaky(0.2, 0.2), "leaky", name_map={"ignore": ["dense"]})
    assert "was not compared" in str(report)


def test_a_cells_clipping_is_named():
    with pytest.warns(TorchportWarning) as caught:
        load_warned(sequence(nn.LSTM(3, 4, batch_first=True)), "clipped_cell")
    assert ["clips its state" in str(w.message) for w in caught] == [True, False]


def test_keys_that_end_in_a_colon_keep_their_graph():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    with pytest.warns(TorchportWarning, match="TensorFlow's was 0.001"):
        assert not load_warned(net, "colon_keys", compare=False).by_order


def test_a_variable_goes_into_the_only_buffer_that_fits():
    net = ports.Net(lambda net, x: net.layer(x - net.offset), layer=nn.Linear(4, 3))
    net.register_buffer("offset", torch.zeros(1, 4))
    with pytest.warns(TorchportWarning, match="pixel_means went into the buffer offset"):
        load_warned(net, "centered")
    assert difference(net, "centered") < 1e-5


def test_a_draft_can_be_passed_back_and_says_what_it_discards():
    with pytest.raises(MappingError) as caught:
        load(nn.Linear(4, 3), "centered")
    with pytest.warns(TorchportWarning, match="discards the trained weights pixel_means"):
        load_warned(nn.Linear(4, 3), "centered", name_map=caught.value.draft)


def test_mesh_tensorflows_slots_are_no_weights():
    shapes = {"w": (4, 6), "w_slot_vr": (4,), "w_slot_vc": (6,), "other_slot_v": (4,)}
    roles = NamedVariables({n: TensorInfo(s, "float32") for n, s in shapes.items()}).classify()
    assert [r.kind for r in roles.values()] == [Kind.WEIGHT, Kind.SLOT, Kind.SLOT, Kind.WEIGHT]
