"""A Trainer's clipping keeps each lookup of an embedding apart, as TensorFlow's does."""

import pytest
import torch
from torch import nn

import torchport
from tests.migrate.recordings import arrays


class Lookup(torchport.EstimatorModule):
    def create_loss(self, net_outputs, labels):
        return (net_outputs * torch.tensor([2.0, -0.25])).sum()


@pytest.mark.parametrize("algorithm", ["norm", "value"])
@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("padding", [[], [2, 2]])
def test_repeated_ids_are_clipped_before_they_are_added(algorithm, sparse, padding):
    table = nn.Embedding(3, 2, padding_idx=2, sparse=sparse, _weight=torch.zeros(3, 2))
    module = Lookup(table, optimizer="GradientDescentOptimizer", optimizer_params={"lr": 1})
    config = {"gradient_clip_val": 1, "gradient_clip_algorithm": algorithm}
    batches = [(torch.tensor([0, 0, 0, 1, *padding]), None)]
    torchport.Estimator(module, config=config).train(batches, steps=2)
    torch.testing.assert_close(table.weight.detach(), 2 * arrays("rules")[algorithm])
    assert not table._forward_hooks
