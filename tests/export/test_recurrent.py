from collections import Counter

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from tests.export.exported import Branches, export
from tests.nn.recordings import GatedCell, assert_close, build_rnn, cases, numbered
from torchport import nn
from torchport.export import ExportError

SHAPES = [(1, 1, 2), (4, 9, 2)]


def test_built_in_cells_become_onnx_operators_and_match_tensorflow(tmp_path):
    names = [
        "keras-plain", "keras-plain-linear", "keras-lstm-hard-sigmoid", "keras-lstm-backwards",
        "keras-gru-hard-sigmoid", "keras-bidirectional-last", "keras-stacked-last", "tf1-lstm",
    ]  # fmt: skip
    net = Branches(*map(build_rnn, names))
    model = export(net, tmp_path, torch.randn(1, 1, 2), {"x": [1]})
    counts = Counter(model.operators)
    assert [counts[operator] for operator in ("RNN", "LSTM", "GRU", "Scan")] == [3, 3, 4, 0]
    assert model.outputs["output_1_1"] == ["batch", "length", 4]
    for shape in SHAPES:
        model.assert_matches(net, torch.randn(shape))
    _, recorded = cases("recurrent")["tf1-lstm"]
    assert_close(model.run(recorded["x"])[-3:], numbered(recorded, "result"))


def test_stock_layers_become_onnx_operators(tmp_path):
    net = Branches(
        torch.nn.LSTM(2, 3, num_layers=2, batch_first=True, bidirectional=True, dropout=0.5),
        torch.nn.GRU(2, 3, batch_first=True, bias=False),
        torch.nn.RNN(2, 3, batch_first=True, nonlinearity="relu", bidirectional=True),
        torch.nn.LSTM(2, 3, batch_first=True, proj_size=2, bidirectional=True),
    )
    model = export(net, tmp_path, torch.randn(2, 5, 2), {"x": {1: "time"}})
    counts = Counter(model.operators)
    assert [counts[operator] for operator in ("LSTM", "GRU", "RNN", "Scan")] == [2, 1, 1, 2]
    assert model.outputs["output_1_1"] == ["batch", "time", 6]
    assert model.outputs["output_1_2_1"] == [4, "batch", 3]
    for shape in SHAPES:
        model.assert_matches(net, torch.randn(shape))


def test_a_time_major_layer_takes_its_state_as_an_input(tmp_path):
    net = torch.nn.GRU(2, 3, num_layers=2)
    axes = {"input": {0: "time", 1: "batch"}, "hx": {1: "batch"}}
    model = export(net, tmp_path, (torch.randn(5, 1, 2), torch.randn(2, 1, 3)), axes)
    assert model.inputs == {"input": ["time", "batch", 2], "hx": [2, "batch", 3]}
    model.assert_matches(net, torch.randn(7, 4, 2), torch.randn(2, 4, 3))


class TokenCell(torch.nn.Module):
    """Has a buffer, a plain tensor, a literal, an integer input and a state that it passes on."""

    state_size = (3, 2)

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(2, 3)
        self.inner = torch.nn.GRUCell(3, 3)
        self.register_buffer("gain", torch.tensor(0.5))
        self.offset = torch.ones(3)

    def forward(self, token, states):
        hidden = self.inner(self.embedding(token), states[0]) * self.gain + self.offset
        return hidden.view(len(token), -1) * torch.tensor([1.0, 2.0, 3.0]), [hidden, states[1]]


class Scans(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.RNN([GatedCell(), nn.RNNCell(4, 2, activation=torch.sin)], True, True)
        self.tokens = nn.RNN(TokenCell(), go_backwards=True)

    def forward(self, x):
        return self.stack(x), self.tokens((x[..., 0] > 0).long())


def test_a_users_cell_becomes_a_scan(tmp_path):
    net = Scans()
    model = export(net, tmp_path, torch.randn(1, 3, 2), {"x": [1]})
    assert model.operators.count("Scan") == 3
    for shape in SHAPES:
        model.assert_matches(net, torch.randn(shape))


class Padded(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.both = nn.Bidirectional(nn.RNN(nn.LSTMCell(2, 3), True, True))
        self.stack = nn.RNN([GatedCell(), nn.GRUCell(4, 2), nn.RNNCell(2, 2)], return_state=True)

    def forward(self, x, lengths, state):
        return self.both(x, [state] * 4, lengths), self.stack(x, lengths=lengths)


def test_lengths_and_initial_states_are_inputs(tmp_path):
    net = Padded()
    examples = (torch.randn(2, 4, 2), torch.tensor([4, 2]), torch.randn(2, 3))
    model = export(net, tmp_path, examples, {"x": [1]})
    model.assert_matches(net, torch.randn(4, 6, 2), torch.tensor([3, 0, 6, 1]), torch.randn(4, 3))


class Packed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(2, 3, batch_first=True, bidirectional=True)
        self.gru = torch.nn.GRU(6, 2)

    def forward(self, x, lengths):
        packed, states = self.lstm(pack_padded_sequence(x, lengths.cpu(), True, False))
        unpack = torch.nn.utils.rnn.pad_packed_sequence
        return (
            unpack(self.gru(packed)[0], padding_value=-1),
            unpack(packed, True, 0, x.shape[1]),
            states,
        )


def test_packed_sequences_become_sequence_lengths(tmp_path):
    net = Packed()
    model = export(net, tmp_path, (torch.randn(2, 4, 2), torch.tensor([2, 4])), {"x": [1]})
    assert model.outputs["output_2_1"] == ["batch", "length", 6]
    model.assert_matches(net, torch.randn(3, 7, 2), torch.tensor([3, 5, 1]))


def test_a_stateful_layers_states_become_inputs_and_outputs(tmp_path):
    net = torch.nn.Sequential()
    net.rnn = nn.RNN(nn.LSTMCell(2, 3), return_sequences=True, stateful=True)
    net(torch.randn(5, 4, 2))
    carried = net.rnn.states
    model = export(net, tmp_path, torch.randn(1, 4, 2), {"input": [1]})
    assert net.rnn.states is carried
    assert model.inputs == {
        "input": ["batch", "length", 2],
        "rnn_state_1": ["batch", 3],
        "rnn_state_2": ["batch", 3],
    }
    assert list(model.outputs) == ["output", "rnn_next_state_1", "rnn_next_state_2"]
    states = carried
    for length in (2, 6):
        x = torch.randn(5, length, 2)
        output, *states = model.run(x, *states)
        assert_close(output, net(x).detach())


class PythonLoop(torch.nn.Module):
    def forward(self, x):
        return sum(step.tanh() for step in x.unbind(1))


def test_a_python_loop_over_time_is_refused_and_not_frozen(tmp_path):
    with pytest.raises(ExportError, match=r"axis 1 \('length'\) of the input 'x' at 3.*nn\.RNN"):
        export(PythonLoop(), tmp_path, torch.randn(2, 3, 2), {"x": [1]})
    assert not list(tmp_path.iterdir())


class PackedWithState(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(2, 3, batch_first=True)

    def forward(self, x, lengths, state):
        return self.gru(pack_padded_sequence(x, lengths, True, False), state[None])[1][0]


def test_an_initial_state_stays_with_its_packed_sequence(tmp_path):
    net = PackedWithState()
    examples = torch.randn(2, 4, 2), torch.tensor([2, 4]), torch.randn(2, 3)
    model = export(net, tmp_path, examples, {"x": [1]})
    model.assert_matches(net, torch.randn(3, 7, 2), torch.tensor([3, 7, 1]), torch.randn(3, 3))
