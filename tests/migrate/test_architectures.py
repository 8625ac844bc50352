"""Recorded networks load with no map, give TensorFlow's outputs and follow its losses."""

import pytest
import torch
from torch import nn

from tests.migrate import ports
from tests.migrate.recordings import (
    arrays,
    assert_follows,
    difference,
    load,
    load_warned,
    next_losses,
)
from torchport import nn as tf
from torchport import optim
from torchport_compat.errors import TorchportWarning

# Without the graph, nothing gives these ones' layouts, branches or forget biases.
NEED_THE_GRAPH = {
    ports.crossed_towers,
    ports.channels_first_graph,
    ports.handmade_norm,
    ports.bidirectional_lstm,
    ports.projected_lstm,
}
TF1_CASES = [
    pytest.param(port, graph, id=f"{port.__name__}-{'graph' if graph else 'no graph'}")
    for port in ports.TF1
    for graph in (True, False)
    if graph or port not in NEED_THE_GRAPH
]
TF2_FORMS = {
    ports.convolutional: ["2-checkpoint", "2-h5", "2-saved_model", "3-keras"],
    ports.recurrent: ["2-checkpoint", "2-h5", "3-checkpoint", "3-keras", "3-weights"],
    ports.transformer: ["2-checkpoint", "2-h5", "3-keras"],
}


@pytest.mark.parametrize(("port", "graph"), TF1_CASES)
def test_tf1_run_carries_on(port, graph):
    net, name, (kind, settings) = port(), port.__name__, ports.TF1[port]
    optimizer = optim.create(kind, net.parameters(), **settings)
    options = {"forget_bias": 1.0} if port is ports.stacked_lstm and not graph else {}
    report = load(net, name, graph, optimizer=optimizer, **options)
    assert report.global_step == 10
    assert difference(net, name) < 1e-4
    assert_follows(net, optimizer, name)


def test_towers_with_no_graph_follow_their_first_layers_but_warn():
    with pytest.warns(TorchportWarning, match="different branches"):
        load_warned(net := ports.crossed_towers(), "crossed_towers", graph=False)
    assert difference(net, "crossed_towers") < 1e-4


@pytest.mark.parametrize(
    ("port", "form"), [(port, form) for port, forms in TF2_FORMS.items() for form in forms]
)
def test_tf2_model_gives_its_outputs(port, form):
    net, name = port(), f"{port.__name__}-{form}"
    load(net, name)
    assert difference(net, name) < 1e-4


@pytest.mark.parametrize("name", ["subclassed-2-checkpoint", "subclassed-3-checkpoint"])
def test_keras_adam_carries_on(name):
    net, stored = ports.subclassed(), arrays(name)
    optimizer = optim.create("AdamOptimizer", net.parameters(), **ports.ADAM[1])
    with pytest.warns(TorchportWarning, match="in the order they were made") as caught:
        assert load_warned(net, name, optimizer=optimizer).global_step == 5
    assert len(caught) == 1
    losses = next_losses(net, optimizer, [(stored["x"], stored["y"])] * 20)
    torch.testing.assert_close(losses, stored["losses"], rtol=1e-4, atol=0)


@pytest.mark.parametrize("forget_bias", [0.0, 1.0])
def test_our_lstm_cells_carry_on_whatever_their_forget_bias(forget_bias):
    cells = [tf.LSTMCell(2, 2, forget_bias=forget_bias) for _ in range(2)]
    net = nn.Sequential(tf.RNN(cells), nn.Linear(2, 3))
    optimizer = optim.create("AdamOptimizer", net.parameters(), **ports.ADAM[1])
    load(net, "stacked_lstm", optimizer=optimizer)
    assert_follows(net, optimizer, "stacked_lstm")


def test_our_bidirectional_layer():
    both = tf.Bidirectional(tf.RNN(tf.LSTMCell(3, 2), return_sequences=True))
    net = nn.Sequential(both, ports.Apply(lambda x: x[:, 1]), nn.Linear(4, 3))
    load(net, "bidirectional_lstm")
    assert difference(net, "bidirectional_lstm") < 1e-4


def test_our_cells_take_keras_layouts():
    def sequences(cell):
        return tf.RNN(cell, return_sequences=True)

    net = nn.Sequential(
        nn.Embedding(4, 4),
        *(tf.Bidirectional(sequences(tf.LSTMCell(4, 2))) for _ in range(2)),
        sequences(tf.GRUCell(4, 3, reset_after=True)),
        sequences(tf.GRUCell(3, 3)),
        tf.RNN(tf.RNNCell(3, 3)),
    )
    load(net, "recurrent-2-h5")
    assert difference(net, "recurrent-2-h5") < 1e-4


def test_torch_cells_in_a_loop():
    def run(net, x):
        lower = upper = None
        for step in x.unbind(1):
            lower = net.lower(step, lower)
            upper = net.upper(lower[0], upper)
        return net.head(upper[0])

    net = ports.Net(run, upper=nn.LSTMCell(2, 2), lower=nn.LSTMCell(2, 2), head=nn.Linear(2, 3))
    load(net, "stacked_lstm")
    assert difference(net, "stacked_lstm") < 1e-4


def test_a_cell_written_by_hand_takes_the_fused_kernel_as_it_is():
    def run(net, x):
        for gates in (net.lower, net.upper):
            hidden = memory = x.new_zeros(len(x), 2)
            steps = []
            for step in x.unbind(1):
                i, j, f, o = gates(torch.cat([step, hidden], 1)).chunk(4, 1)
                memory = memory * (f + 1).sigmoid() + i.sigmoid() * j.tanh()
                steps.append(hidden := memory.tanh() * o.sigmoid())
            x = torch.stack(steps, 1)
        return net.head(hidden)

    net = ports.Net(run, lower=nn.Linear(4, 8), upper=nn.Linear(4, 8), head=nn.Linear(2, 3))
    load(net, "stacked_lstm")
    assert difference(net, "stacked_lstm") < 1e-4
