"""Values that the example inputs do not show: no elements, ties, and other axes."""

import pytest
import torch

from tests.export.exported import Function, export
from torchport import ops


class Positives(torch.nn.Module):
    def forward(self, x):
        chosen = x[x > 0]
        return chosen.mean(), *ops.unique(chosen)


@pytest.mark.slow
def test_a_selection_may_be_empty(tmp_path):
    model = export(Positives(), tmp_path, torch.rand(4))
    for x in (-torch.ones(3), torch.tensor([2.0, -1, 1, 2])):
        torch.testing.assert_close(model.run(x), list(Positives()(x)), equal_nan=True)


def test_the_mean_of_an_empty_batch_is_nan(tmp_path):
    net = Function(lambda x: (x.mean(0), x.mean(), torch.mean(x, dim=1, keepdim=True)))
    model, x = export(net, tmp_path, torch.rand(4, 2)), torch.ones(0, 2)
    torch.testing.assert_close(model.run(x), list(net(x)), equal_nan=True)


def test_a_stable_sort_keeps_the_order_of_ties(tmp_path):
    net = Function(lambda x: (*x.sort(dim=0, stable=True), x.argsort(descending=True, stable=True)))
    model = export(net, tmp_path, torch.rand(4))
    model.assert_matches(net, torch.arange(200.0) % 3)


class ComputedAxes(torch.nn.Module):
    def forward(self, x, order):
        axes, whole = order.tolist(), (x * 3).int()
        results = [ops.reduce(x, how, axes[:2]) for how in ("sum", "mean", "prod", "amax", "norm")]
        results += [ops.reduce(whole, how, axes[0], keepdim=True) for how in ("mean", "amin")]
        results += [ops.reduce(x > 0, how, axes[0]) for how in ("all", "any")]
        blocks, margins = [axes[0] % 3 + 1], [[0, 2]]
        moved = ops.space_to_batch(x, blocks, margins)
        return *results, x.permute(axes), moved, ops.batch_to_space(moved, blocks, margins)


@pytest.mark.slow
def test_axes_and_blocks_may_come_from_an_input(tmp_path):
    torch.manual_seed(0)
    example = torch.randn(2, 4, 3), torch.tensor([0, 1, 2])
    model = export(ComputedAxes(), tmp_path, example, {"order": []})
    for order in ([2, 0, 1], [1, -1, 0]):
        model.assert_matches(ComputedAxes(), torch.randn(5, 4, 3), torch.tensor(order))
