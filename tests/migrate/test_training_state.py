"""Slots, counts of updates and masks, and warnings where settings differ from the graph's."""

import io
import shutil

import pytest
import torch
from torch import nn

from tests.helpers.weights import assert_same_weights, snapshot
from tests.migrate import ports
from tests.migrate.recordings import assert_follows, load, load_warned, recording
from torchport import load_tf_checkpoint, optim
from torchport import nn as tf
from torchport.migrate import MappingError
from torchport_compat import open_checkpoint
from torchport_compat.errors import TorchportWarning
from torchport_compat.mapping import to_tensorflow, to_torch

pytestmark = pytest.mark.filterwarnings("error::torchport_compat.errors.TorchportWarning")


def stored(name, variable):
    return torch.from_numpy(open_checkpoint(recording(name))[variable])


def adam(net, **settings):
    return optim.create("AdamOptimizer", net.parameters(), **settings)


@pytest.mark.parametrize(
    ("port", "make"),
    [
        (ports.square_flatten, lambda p: torch.optim.SGD(p, 0.02, momentum=0.9)),
        (ports.conv_batch_norm, lambda p: torch.optim.SGD(p, 0.02, momentum=0.9, nesterov=True)),
        (ports.depthwise_separable, lambda p: torch.optim.Adagrad(p, 0.05)),
        (ports.volume, lambda p: torch.optim.Adadelta(p, 1.0, rho=0.95, eps=1e-4)),
    ],
)
def test_torch_optimizers_with_the_same_arithmetic_carry_on(port, make):
    net = port()
    optimizer = make(net.parameters())
    load(net, port.__name__, optimizer=optimizer)
    assert_follows(net, optimizer, port.__name__)


def test_torch_adam_gets_the_slots_and_a_warning():
    net = ports.deep_dense()
    optimizer = torch.optim.Adam(net.parameters(), 0.01, eps=1e-4)
    with pytest.warns(TorchportWarning, match="epsilon after the bias correction"):
        load_warned(net, "deep_dense", optimizer=optimizer)
    state = optimizer.state[net[0].weight]
    assert torch.equal(state["exp_avg_sq"], stored("deep_dense", "net/dense/kernel/Adam_1").T)
    net(torch.ones(1, 3)).sum().backward()
    optimizer.step()
    assert state["step"] == 11


@pytest.mark.parametrize(
    ("port", "make"),
    [
        (ports.square_flatten, lambda p: optim.create("AdamOptimizer", p)),
        (ports.square_flatten, lambda p: optim.create("GradientDescentOptimizer", p, lr=0.02)),
        (ports.square_flatten, lambda p: torch.optim.SGD(p, momentum=0.9, dampening=0.5)),
        (ports.deep_dense, lambda p: torch.optim.Adam(p, amsgrad=True)),
        (ports.slim_scopes, lambda p: torch.optim.RMSprop(p, momentum=0.5)),
        (ports.slim_scopes, lambda p: optim.create("RMSPropOptimizer", p, lr=1, centered=True)),
        (ports.residual, lambda p: optim.create("RMSPropOptimizer", p, lr=1)),
    ],
)
def test_slots_that_cannot_be_carried_are_not_dropped_in_silence(port, make):
    net = port()
    optimizer = make(net.parameters())
    with pytest.warns(TorchportWarning) as caught:
        report = load_warned(net, port.__name__, graph=False, optimizer=optimizer)
    assert any("were not carried over" in str(warning.message) for warning in caught)
    assert not optimizer.state
    assert not report.slots


def test_a_checkpoint_without_slots_says_so():
    net = nn.Linear(3, 3)
    with pytest.warns(
        TorchportWarning, match="AdamOptimizer can take, so it starts from its initial state"
    ):
        load_tf_checkpoint(net, recording("twins"), scope="left", optimizer=adam(net))


def updates(optimizer):
    (count,) = {state["step"] for state in optimizer.state.values()}
    return count


def test_the_step_stands_in_for_powers_that_have_underflowed():
    net = nn.Linear(2, 3)
    load_tf_checkpoint(net, recording("underflow"), optimizer=(optimizer := adam(net)))
    assert updates(optimizer) == 500_000


def test_other_betas_are_noticed_without_a_graph():
    net = ports.deep_dense()
    with pytest.warns(TorchportWarning, match="The run used other betas"):
        load_warned(net, "deep_dense", graph=False, optimizer=adam(net, beta1=0.5))


def test_each_adam_gets_its_own_count():
    net = nn.ModuleDict({"critic": nn.Linear(2, 2), "generator": nn.Linear(2, 2)})
    optimizers = [adam(net.generator), adam(net.critic)]
    load_tf_checkpoint(net, recording("two_adams", graph=False), optimizer=optimizers)
    assert list(map(updates, optimizers)) == [3, 7]


def test_one_adam_of_two_is_found_by_the_graph_or_given_its_count(tmp_path):
    def count(path, **options):
        net = nn.Linear(2, 2)
        load_tf_checkpoint(net, path, scope="critic", optimizer=(one := adam(net)), **options)
        return updates(one)

    shutil.copytree(
        recording("two_adams"), tmp_path / "text", ignore=lambda *_: ["model.ckpt-10.meta"]
    )
    assert count(recording("two_adams")) == count(tmp_path / "text") == 7
    assert count(recording("two_adams", graph=False), updates=7) == 7
    with pytest.warns(TorchportWarning, match="Nothing says which of beta1_power, beta1_power_1"):
        count(recording("two_adams", graph=False))


def test_a_scheduled_rate_starts_at_the_step():
    net = ports.deep_dense()
    optimizer = adam(net, learning_rate=lambda step: 1 / (step + 10))
    load(net, "deep_dense", graph=False, optimizer=optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.05


def test_masks_are_applied_and_carried_in_torch_layout():
    net = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(12, 4))
    report = load_tf_checkpoint(net, recording("pruned"), example_inputs=(torch.ones(1, 2, 3, 3),))
    torch.save(report.carried(), file := io.BytesIO())
    carried = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for scope, operation, name in (("conv", "Conv2D", "0.weight"), ("fc", "MatMul", "2.weight")):
        kernel = stored("pruned", f"net/{scope}/kernel")
        mask = stored("pruned", f"net/{scope}/{operation}_nm_ks/0123/nm_mask")
        transform = carried["transforms"][name]
        assert torch.equal(to_tensorflow(net.get_parameter(name), transform), kernel * mask)
        assert torch.equal(to_tensorflow(carried["unmasked"][name], transform), kernel)
        assert torch.equal(carried["masks"][name], to_torch(mask, transform).bool())
    assert (carried["global_step"], carried["names"]["net/fc/bias"]) == (40, "2.bias")


def test_a_mask_with_no_clear_owner_is_an_error_until_the_map_names_it():
    net = nn.ParameterDict({name: nn.Parameter(torch.ones(3, 3)) for name in ("w1", "w2")})
    rules = [{"from": "w*", "to": "w*", "transform": "none"}]
    with pytest.raises(MappingError, match=r"nm_mask.*under `masks`"):
        load_tf_checkpoint(net, recording("loose_mask"), name_map={"rules": rules})
    name_map = {"rules": rules, "masks": {"MatMul_1_nm_ks/0123/nm_mask": "w2"}}
    assert list(load_tf_checkpoint(net, recording("loose_mask"), name_map=name_map).masks) == ["w2"]


@pytest.mark.parametrize(
    ("port", "index", "layer", "message"),
    [
        (ports.conv_batch_norm, 2, nn.BatchNorm2d(4), "2: epsilon is 1e-05.* was 0.001"),
        (ports.conv_batch_norm, 9, nn.BatchNorm1d(24), "9: epsilon is 1e-05.* was 0.001"),
        (ports.conv_batch_norm, 2, nn.BatchNorm2d(4, 1e-3, 0.9), "2: momentum is 0.9.*means 0.1"),
        (ports.conv_batch_norm, 9, tf.BatchNorm1d(24), "9: momentum is 0.01.*0.9 means 0.1"),
        (ports.text_convolution, 1, nn.LayerNorm(4), "1: epsilon is 1e-05.* was 1e-12"),
        (ports.conv_batch_norm, 1, nn.Conv2d(2, 4, 3, 2, 1, bias=False), r"1: the pad.*\(0, 1\)"),
        (ports.autoencoder, 10, nn.ConvTranspose2d(3, 3, 3, 2, 1, 1), "10: the padding.*SAME"),
        (ports.handmade_norm, 2, nn.MaxPool2d(3, 2, 1), r"pool.*MaxPool.*SAME.*\(0, 1\)"),
        (ports.handmade_norm, 5, nn.AvgPool2d(3, 2, 1), "padding counts in the average"),
    ],
)
def test_a_layer_that_disagrees_with_the_graph(port, index, layer, message):
    net = port()
    net[index] = layer
    with pytest.warns(TorchportWarning, match=message):
        report = load_warned(net, port.__name__, compare=False)
    assert len(report.warnings) == 1


def test_valid_padding_and_strides_are_checked():
    for layer, message in (
        (nn.Conv2d(4, 4, 2, groups=4, bias=False, padding=1), "VALID"),
        (nn.Conv2d(4, 4, 2, 2, groups=4, bias=False), r"stride is \[2, 2\]"),
    ):
        net = ports.convolutional()
        net[6], net[14] = layer, nn.Sequential(nn.AdaptiveAvgPool2d((5, 4)), nn.Flatten())
        with pytest.warns(TorchportWarning, match=message):
            load_warned(net, "convolutional-2-h5", compare=False)


def test_gates_of_another_activation_are_noticed():
    net = ports.recurrent()
    net.d = tf.RNN(tf.GRUCell(3, 3, recurrent_activation="hard_sigmoid"), True)
    with pytest.warns(TorchportWarning, match="gates use sigmoid, and the module's hard_sigmoid"):
        load_warned(net, "recurrent-2-h5", compare=False)


@pytest.mark.parametrize(
    ("port", "changes", "message"),
    [
        (ports.deep_dense, {"epsilon": 1e-8}, "epsilon is 1e-08, but TensorFlow's was 0.0001"),
        (ports.square_flatten, {"learning_rate": 0.1}, "learning rate is 0.1.* was 0.02"),
        (ports.square_flatten, {"momentum": 0.5}, "momentum is 0.5.* was 0.9"),
        (ports.conv_batch_norm, {"use_nesterov": False}, "use_nesterov is False.* was True"),
        (ports.residual, {"decay": 0.99}, "decay is 0.99.* was 0.9"),
        (ports.two_branches, {"l2_regularization_strength": 0}, "l2_regularization_strength is 0"),
    ],
)
def test_an_optimizer_that_disagrees_with_the_graph(port, changes, message):
    net, (kind, settings) = port(), ports.TF1[port]
    optimizer = optim.create(kind, net.parameters(), **settings | changes)
    with pytest.warns(TorchportWarning, match=message):
        load_warned(net, port.__name__, optimizer=optimizer)


@pytest.mark.parametrize(
    ("graph", "message"), [(True, "gates use hard_sigmoid"), (False, "nothing says which")]
)
def test_torch_lstm_lacks_the_gates_of_keras_in_tf1(graph, message):
    net = ports.keras_lstm()
    net[2] = nn.LSTM(2, 3)
    with pytest.warns(TorchportWarning, match=message):
        load_warned(net, "keras_lstm", graph, compare=False)


def test_an_embedding_that_should_be_sparse_is_named():
    net = ports.keras_lstm()
    net[1].sparse = False
    optimizer = optim.create("MomentumOptimizer", net.parameters(), **ports.MOMENTUM[1])
    with pytest.warns(TorchportWarning, match="1: TensorFlow updated only the rows"):
        load_warned(net, "keras_lstm", optimizer=optimizer)


def test_a_second_bias_that_would_train_is_named():
    net = ports.stacked_lstm().requires_grad_(True)
    with pytest.warns(TorchportWarning, match=r"rnn\.bias_hh_l0, rnn\.bias_hh_l1.*twice as fast"):
        load_warned(net, "stacked_lstm", optimizer=adam(net, **ports.ADAM[1]))


def test_a_warning_made_into_an_error_leaves_everything_untouched():
    net = ports.deep_dense()
    before, optimizer = snapshot(net), adam(net)
    with pytest.raises(TorchportWarning):
        load(net, "deep_dense", optimizer=optimizer)
    assert_same_weights(net, before)
    assert not optimizer.state
