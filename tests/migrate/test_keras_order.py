"""Keras's files store layers in orders of their own, which must not decide a match."""

import h5py
import pytest
from torch import nn

from tests.migrate.ports import Flattening, stack
from tests.migrate.recordings import arrays, difference, load, load_warned, recording
from torchport import load_tf_checkpoint, verify
from torchport.migrate import MappingError
from torchport_compat.errors import TorchportWarning


@pytest.mark.parametrize("name", ["mixed-3-keras", "mixed-3-weights"])
def test_addresses_do_not_order_a_long_model(name):
    others = [lambda: nn.BatchNorm1d(4, 1e-3, 0.01), lambda: nn.LayerNorm(4, 1e-3), nn.Dropout]
    layers = (x for i in range(45) for x in (nn.Linear(4, 4), nn.Tanh(), others[i % 3]()))
    net = nn.Sequential(*layers)
    load(net, name)
    assert difference(net, name) < 1e-4


@pytest.mark.parametrize("form", ["2-h5", "2-keras", "3-h5", "3-keras"])
def test_the_configuration_orders_a_nested_model_with_frozen_layers(form):
    load(net := stack(), f"nested-{form}")
    assert difference(net, f"nested-{form}") < 1e-5


@pytest.mark.parametrize("name", ["attributes-3-keras", "attributes-3-weights", "nested-3-weights"])
def test_the_order_of_making_is_taken_with_a_warning(name):
    with pytest.warns(TorchportWarning, match="does not say in which order they run"):
        load_warned(net := stack(), name)
    assert difference(net, name) < 1e-5


def test_attributes_with_no_names_are_ambiguous(tmp_path):
    path = tmp_path / "model.weights.h5"
    path.write_bytes((recording("attributes-3-weights") / path.name).read_bytes())
    with h5py.File(path, "r+") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    with pytest.raises(MappingError, match="ambiguous"):
        load_tf_checkpoint(stack(), path, example_inputs=arrays("attributes-3-weights")["x"])


@pytest.mark.parametrize("name", ["permuted-2-h5", "permuted-3-keras"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_permute_before_the_flatten_is_followed(name, order):
    load(net := Flattening(order), name)
    assert difference(net, name) < 1e-5


def test_channels_between_the_positions_give_a_warning():
    with pytest.warns(TorchportWarning, match="may move the channels"):
        load_warned(Flattening((0, 1, 2, 3)), "between-3-keras")


@pytest.mark.parametrize("name", ["nested-2-h5", "nested-3-keras"])
def test_a_keras_file_is_compared_through_its_translation(name):
    report = load(net := stack(), name)
    assert "computes the outputs" in str(report)
    assert verify(net, recording(name)).passed
    net[1] = nn.Sigmoid()
    assert not verify(net, recording(name)).passed
    with pytest.warns(TorchportWarning, match="differs from the graph's translation"):
        load_warned(net, name)


def test_a_warning_gives_a_layers_own_name_beside_its_key():
    with pytest.warns(TorchportWarning, match=r"dense_2 \(stored as layers/dense\)"):
        load_warned(stack(), "nested-3-weights")
