"""Keras's masks and dropout in `RNN`. tests/translation holds the masks to Keras's outputs."""

import pytest
import torch

from torchport import nn
from torchport_compat.errors import ConfigError


@pytest.mark.parametrize("backwards", [False, True])
def test_a_masked_step_is_skipped_and_repeats_the_output(backwards):
    layer = nn.RNN(nn.GRUCell(2, 3), return_sequences=True, go_backwards=backwards)
    x, mask = torch.randn(1, 5, 2), torch.tensor([[False, True, False, True, False]])
    first, second = layer(x[:, [1, 3]])[0]
    expected = torch.stack([torch.zeros(3), first, first, second, second])
    torch.testing.assert_close(layer(x, mask=mask)[0], expected)


def test_a_wrong_mask_is_refused():
    layer, x = nn.RNN(nn.GRUCell(2, 3)), torch.zeros(1, 5, 2)
    with pytest.raises(ConfigError, match=r"booleans of the shape \[1, 5\]"):
        layer(x, mask=torch.ones(1, 5))
    with pytest.raises(ConfigError, match="not both"):
        layer(x, lengths=torch.tensor([2]), mask=torch.ones(1, 5, dtype=torch.bool))


@pytest.mark.parametrize(("shared", "share"), [(True, 0.5), (False, 0.5**4)])
def test_dropout_has_a_mask_for_each_gate_that_lasts_the_whole_sequence(shared, share):
    torch.manual_seed(0)
    layer = nn.RNN(nn.LSTMCell(8, 3), dropout=0.5, shared_dropout=shared)
    x = torch.randn(500, 3, 8, requires_grad=True)
    layer(x).sum().backward()
    unseen = x.grad[:, 1:] == 0  # at the first step the forget gate has nothing to act on
    assert unseen[:, 0].equal(unseen[:, 1])
    assert unseen.float().mean() == pytest.approx(share, abs=0.03)
    torch.testing.assert_close(layer.eval()(x), nn.RNN(layer.cell)(x))


@pytest.mark.parametrize("cell", [nn.RNNCell(2, 3), nn.LSTMCell(2, 3), nn.GRUCell(2, 3)])
def test_recurrent_dropout_hides_the_state_from_the_kernel(cell):
    x = torch.randn(4, 5, 2)
    dropped = nn.RNN(cell, recurrent_dropout=1.0)(x)
    torch.nn.init.zeros_(cell.recurrent_kernel)
    torch.testing.assert_close(dropped, nn.RNN(cell)(x))
