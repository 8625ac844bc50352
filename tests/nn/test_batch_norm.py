import copy
import multiprocessing
import pickle

import pytest
import torch
from torch import distributed

from tests.nn.recordings import assert_close, build_layer, cases, channels_first, names
from torchport import nn


@pytest.mark.parametrize("name", names("layers", "batch-norm"))
def test_three_updates_are_tensorflows(name):
    _, recorded = cases("layers")[name]
    layer = build_layer(name)
    with torch.no_grad():
        for parameter, key in ((layer.weight, "gamma"), (layer.bias, "beta")):
            if parameter is not None:
                parameter.copy_(recorded[key])
    for batch, expected, gradient in zip(
        recorded["x"], recorded["output"], recorded["d_x"], strict=True
    ):
        x = channels_first(batch).requires_grad_()
        output = layer(x)
        output.backward(channels_first(recorded["upstream"]))
        assert_close(output, channels_first(expected))
        assert_close(x.grad, channels_first(gradient))
    assert_close(layer.running_mean, recorded["mean"])
    assert_close(layer.running_var, recorded["variance"])
    evaluated = layer.eval()(channels_first(recorded["x"][0]))
    assert_close(evaluated, channels_first(recorded["evaluated"]))


@pytest.mark.parametrize(("fused", "variance"), [(True, 1.01), (False, 1.0)])
def test_one_update_on_zero_and_two(fused, variance):
    layer = nn.BatchNorm1d(1, fused=fused)
    layer(torch.tensor([[0.0], [2.0]]))
    assert layer.running_mean.item() == pytest.approx(0.01)
    assert layer.running_var.item() == pytest.approx(variance)


class ActivatedNorm(torch.nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).tanh()


def make_net():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        nn.Conv2d(2, 3, 1),
        nn.BatchNorm2d(3, momentum=0.5),
        torch.nn.Tanh(),
        ActivatedNorm(3, momentum=None),
        torch.nn.BatchNorm2d(3, affine=False, track_running_stats=False),
        nn.Flatten(),
        nn.Dense(12, 4),
        nn.BatchNorm1d(4, scale=False, momentum=0.5),
        torch.nn.Tanh(),
        torch.nn.BatchNorm1d(4),
    )


def one_step(net, rows):
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(6, 2, 2, 2, generator=generator) + 5
    upstream = torch.randn(6, 4, generator=generator)
    output = net(x[rows])
    output.backward(upstream[rows])
    return output.detach(), [parameter.grad for parameter in net.parameters()], net.state_dict()


def one_step_as_rank(rank, split, folder):
    store = distributed.FileStore(str(folder / "store"), 2)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    rows = slice(split, None) if rank else slice(split)
    torch.save(one_step(nn.synchronize_batch_norm(make_net()), rows), folder / f"{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.parametrize("split", [3, 1, 0])
def test_two_processes_equal_one_on_the_joined_batch(split, tmp_path):
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=one_step_as_rank, args=(r, split, tmp_path), daemon=True)
        for r in (0, 1)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
    assert [process.exitcode for process in ranks] == [0, 0]
    outputs, gradients, states = zip(
        *(torch.load(tmp_path / f"{r}.pt") for r in (0, 1)), strict=True
    )
    output, gradient, state = one_step(make_net(), slice(None))
    assert_close(torch.cat(outputs), output)
    assert_close([a + b for a, b in zip(*gradients, strict=True)], gradient)
    assert_close(states, (state, state))


def test_synchronizing_changes_nothing_in_one_process():
    net = make_net()
    parameters = list(net.parameters())
    nn.synchronize_batch_norm(nn.synchronize_batch_norm(net))
    assert all(a is b for a, b in zip(parameters, net.parameters(), strict=True))
    expected = one_step(make_net(), slice(None))
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), net):
        torch.testing.assert_close(one_step(twin, slice(None)), expected, atol=0, rtol=0)
