import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.nn.recordings import GatedCell, assert_close, build_rnn, cases, names, numbered
from torchport import nn
from torchport_compat.errors import ConfigError

X = torch.randn(3, 5, 2, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("unroll", [False, True])
@pytest.mark.parametrize("name", names("recurrent"))
def test_outputs_states_and_gradients_are_tensorflows(name, unroll):
    case, recorded = cases("recurrent")[name]
    layer = build_rnn(name, unroll=unroll)
    x, *states = [t.clone().requires_grad_() for t in [recorded["x"], *numbered(recorded, "state")]]
    if "stateful" in name:
        layer(x)
    results = layer(x, initial_state=states or None, lengths=case.get("lengths"))
    gradients = torch.autograd.grad(
        results, [x, *states, *layer.parameters()], numbered(recorded, "upstream")
    )
    assert_close(results, numbered(recorded, "result"))
    assert_close(
        gradients,
        [recorded["d_x"], *numbered(recorded, "d_state"), *numbered(recorded, "d_weight")],
    )


@pytest.mark.parametrize("name", [name for name in names("recurrent") if "stateful" not in name])
def test_training_follows_tensorflows_losses(name):
    case, recorded = cases("recurrent")[name]
    layer = build_rnn(name)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    for expected in recorded["losses"]:
        output = layer(recorded["x"], numbered(recorded, "state") or None, case.get("lengths"))[0]
        loss = (output - recorded["upstream0"]).square().mean()
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("tf1-lstm", {"aten::lstm"}),
        ("keras-stacked", {"aten::rnn_tanh", "aten::lstm", "aten::gru"}),
        ("keras-plain-relu", {"aten::rnn_relu"}),
    ],
)
def test_fused_kernels_run_where_the_arithmetic_is_the_same(name, kernels):
    layer = build_rnn(name)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        layer(X)
    assert kernels <= {event.key for event in profiler.key_averages()}


@pytest.mark.parametrize(
    ("cell", "kernel"),
    [
        (nn.LSTMCell(2, 4, forget_bias=1.0), "aten::lstm"),
        (nn.GRUCell(2, 4, reset_after=True), "aten::gru"),
        (nn.RNNCell(2, 4), "aten::rnn_tanh"),
    ],
)
def test_a_fused_kernel_takes_lengths_and_ignores_the_padding(cell, kernel):
    lengths = torch.tensor([5, 0, 2])
    padded = torch.where((torch.arange(5) < lengths[:, None])[..., None], X, torch.nan)
    layer = nn.RNN(cell, return_sequences=True, return_state=True)
    states = [torch.randn(3, 4, requires_grad=True) for _ in layer.state_shapes]

    def run(x):
        results = layer(x, states, lengths)
        loss = sum(result.sin().sum() for result in results)
        return [*results, *torch.autograd.grad(loss, [*states, *cell.parameters()])]

    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        fused = run(padded)
    assert kernel in {event.key for event in profiler.key_averages()}
    layer.unroll = True
    torch.testing.assert_close(fused, run(X))


def test_a_subclass_or_a_hook_is_not_bypassed():
    class Muted(nn.LSTMCell):
        def forward(self, inputs, states):
            output, states = super().forward(inputs, states)
            return 0 * output, states

    assert not nn.RNN(Muted(2, 4))(X).any()
    cell, calls = nn.LSTMCell(2, 4), []
    cell.register_forward_hook(lambda *_: calls.append(1))
    nn.RNN([cell])(X)
    assert len(calls) == 5


def test_a_users_cell_is_stepped_through_alone_or_in_a_stack():
    cell, top = GatedCell(), nn.GRUCell(4, 3)
    states, outputs = [torch.zeros(3, 4), torch.zeros(3, 1), torch.zeros(3, 3)], []
    for time in range(5):
        output, states = nn.StackedRNNCells([cell, top])(X[:, time], states)
        outputs.append(output)
    layer = nn.RNN([cell, top], return_sequence=True, return_state=True)
    assert_close(layer(X), [torch.stack(outputs, 1), *states])
    assert_close(nn.RNN(cell)(X), states[0] * states[1])


def test_the_last_output_of_a_padded_sequence_is_that_of_its_last_step():
    layer = nn.Bidirectional(nn.RNN(GatedCell()))
    alone = [layer(X[row : row + 1, :length]) for row, length in enumerate([2, 5, 1])]
    assert_close(layer(X, lengths=torch.tensor([2, 5, 1])), torch.cat(alone))


def test_the_initial_state_may_follow_the_inputs_in_a_list():
    layer, state = nn.RNN(nn.GRUCell(2, 4)), torch.ones(3, 4)
    assert torch.equal(layer([X, state]), layer(X, initial_state=state))
    assert not torch.equal(layer([X, state]), layer(X))


def test_a_stateful_layer_carries_on_in_any_mode_until_it_is_reset():
    cell = nn.LSTMCell(2, 4)
    whole, layer = nn.RNN(cell, True)(X), nn.RNN(cell, True, stateful=True)
    with torch.inference_mode():
        layer.eval()(X[:, :2])
    halfway = layer.states
    rest = layer.train()(X[:, 2:])
    rest.sum().backward()
    assert_close(rest, whole[:, 2:])
    layer.reset_states(halfway)
    assert_close(layer(X[:, 2:]), whole[:, 2:])
    with pytest.raises(ConfigError, match="batch size of 3, but got a batch of 2"):
        layer(X[:2])
    layer.reset_states()
    assert_close(layer(X[:2]), whole[:2])


def test_carried_states_are_saved_and_loaded():
    first, second = (
        torch.nn.Sequential(nn.RNN(nn.LSTMCell(2, 4), stateful=True)) for _ in range(2)
    )
    fresh = first.state_dict()
    start = first(X)
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(X), first(X))
    second.load_state_dict(fresh)
    assert torch.equal(second(X), start)


def test_cells_start_as_keras_does():
    cell = nn.LSTMCell(3, 2)
    assert cell.bias.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert_close(cell.recurrent_kernel @ cell.recurrent_kernel.T, torch.eye(2))
    assert not nn.LSTMCell(3, 2, forget_bias=1.0).bias.any()
    assert nn.GRUCell(3, 2, reset_after=True).bias.shape == (2, 6)


def test_the_backward_layer_has_its_own_weights_and_penalties():
    layer = nn.Bidirectional(nn.RNN(nn.RNNCell(2, 4, kernel_regularizer=nn.L1(1))), None)
    kernels = [layer.forward_layer.cell.kernel, layer.backward_layer.cell.kernel]
    assert not torch.equal(*kernels)
    assert_close(nn.regularization_loss(layer), torch.cat(kernels).abs().sum())
    assert [output.shape for output in layer(X)] == [(3, 4), (3, 4)]


class ForgetfulCell(GatedCell):
    def forward(self, inputs, states):
        return super().forward(inputs, states)[0]


def lstm(**options):
    return nn.RNN(nn.LSTMCell(2, 4), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.RNN(torch.nn.LSTMCell(2, 4)), "is not a cell"),
        (lambda: nn.RNN([]), "at least one cell"),
        (lambda: nn.RNN(ForgetfulCell())(X), r"must return \(output, states\)"),
        (lambda: nn.LSTMCell(2, 4, activation="tahn"), "Did you mean 'tanh'"),
        (lambda: lstm()(X, torch.zeros(3, 4)), r"\[\[3, 4\], \[3, 4\]\]"),
        (lambda: lstm()(X[:, 0]), r"\[batch, time, 2\]"),
        (lambda: lstm()(X[:, :0]), "a step or more"),
        (lambda: lstm()(X, lengths=torch.tensor([1, 2])), "each of the 3 sequences"),
        (lambda: lstm().reset_states(), "stateful=True"),
        (lambda: nn.Bidirectional(nn.LSTMCell(2, 4)), r"RNN\(cell\)"),
        (lambda: nn.Bidirectional(lstm(), "max"), "merge_mode"),
        (lambda: nn.Bidirectional(lstm(), backward_layer=lstm()), "go_backwards"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
