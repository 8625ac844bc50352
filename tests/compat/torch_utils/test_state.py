import random

import numpy as np
import pytest
import torch
from torch import nn

import torchport
from torchport_compat.torch_utils.state import dry_run, preserve_state
from torchport_compat.torch_utils.wrappers import unwrap


class Restless(nn.Module):
    """Changes everything that a forward pass can."""

    def __init__(self, head):
        super().__init__()
        self.embedding = nn.Embedding(5, 4, max_norm=0.1)
        self.rnn = torchport.nn.RNN(torchport.nn.GRUCell(4, 4), stateful=True)
        self.norm, self.head = nn.BatchNorm1d(4), head
        self.register_buffer("replaced", torch.zeros(1))
        self.calls, self.seen, self.total = 0, [], torch.zeros(1)

    def forward(self, ids):
        self.calls, self.cache, self.replaced = self.calls + 1, ids, self.replaced + 1
        self.seen.append(random.random() + np.random.rand() + torch.rand(1).item())
        self.total += 1
        return self.head(self.norm(self.rnn(self.embedding(ids))))


IDS = torch.tensor([[0, 1], [2, 3], [4, 0]])


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def test_everything_is_put_back_even_after_an_error():
    net = Restless(nn.Linear(4, 1))
    net.head.eval().weight.grad = torch.ones(1, 4)
    before = {name: tensor.clone() for name, tensor in net.state_dict().items()}
    with preserve_state(net):
        expected = draw()

    def run():
        with preserve_state(net):
            net.train()(IDS).sum().backward()
            net.requires_grad_(False)
            raise KeyError

    with pytest.raises(KeyError):
        run()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert (net.calls, net.seen, net.total, net.rnn.states) == (0, [], 0, None)
    assert not hasattr(net, "cache")
    assert (net.training, net.head.training) == (True, False)
    assert net.head.weight.grad.tolist() == [[1, 1, 1, 1]]
    assert net.head.bias.grad is None
    assert net.head.bias.requires_grad
    assert draw() == expected


def test_lazy_layers_stay_built_and_trainable():
    nets = [Restless(nn.LazyLinear(1)) for _ in range(2)]
    for net in nets:
        with torch.inference_mode(), dry_run(net):
            net(IDS)
        assert (net.head.in_features, net.rnn.states, net.replaced) == (4, None, 0)
    assert not torch.equal(nets[0].head.weight, nets[1].head.weight)
    nets[0](IDS).sum().backward()
    assert nets[0].head.weight.grad is not None


def test_a_graph_from_before_the_block_still_runs_backward():
    norm = nn.BatchNorm1d(2)
    loss = norm(torch.randn(4, 2)).square().sum()
    with preserve_state(norm):
        norm(torch.randn(4, 2))
    loss.backward()
    assert norm.num_batches_tracked == 1


def test_unwrap_sees_through_nested_wrappers():
    net = nn.Linear(1, 1)
    assert unwrap(nn.DataParallel(torch.compile(net, backend="eager"))) is unwrap(net) is net
