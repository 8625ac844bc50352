import copy

import pytest
import torch

from tests.nn.recordings import assert_close
from torchport import nn


def convnet():
    return torch.nn.Sequential(
        nn.Conv2d(6, 3, 3, 2, "same"),
        nn.BatchNorm2d(3, scale=False),
        nn.ConvTranspose2d(3, 2, 3, 2, "same"),
        nn.MaxPool2d(3, 2, "same"),
        nn.AvgPool2d(3, 1, "same"),
        nn.Resize((4, 4)),
        nn.AvgPool2d(3, 2, "same"),
        nn.Flatten(),
        nn.BatchNorm1d(8),
    )


def recurrent():
    cells = [
        nn.LSTMCell(6, 3, forget_bias=1.0),
        nn.GRUCell(3, 3, reset_after=True),
        nn.GRUCell(3, 2),
    ]
    return torch.nn.Sequential(
        torch.nn.Flatten(1, 2), nn.RNN([*cells, nn.RNNCell(2, 2)], stateful=True)
    )


def one_step(net, x):
    output = net(x)
    # Autograd has no thread for XLA if an earlier test's backward pass came before XLA started.
    with torch.autograd.set_multithreading_enabled(False):
        output.sin().mean().backward()
    return output, [parameter.grad for parameter in net.parameters()], net.state_dict()


@pytest.mark.xla
@pytest.mark.parametrize(("make", "shape"), [(convnet, (8, 6, 6, 6)), (recurrent, (2, 1, 3, 6))])
def test_xla_computes_the_same_with_no_fallback_to_the_cpu(make, shape):
    import torch_xla
    from torch_xla.debug import metrics

    torch.manual_seed(0)
    net, x, device = make(), torch.randn(shape), torch_xla.device()
    metrics.clear_all()
    results = one_step(copy.deepcopy(net).to(device), x.to(device))
    torch_xla.sync()
    assert not metrics.executed_fallback_ops()
    assert_close(torch.utils._pytree.tree_map(torch.Tensor.cpu, results), one_step(net, x))
