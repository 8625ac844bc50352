"""Initializers count a kernel's inputs and outputs as TensorFlow does."""

import pytest
import torch

from tests.migrate.recordings import arrays
from torchport import nn


@pytest.mark.parametrize("name", ["he_normal", "lecun_uniform", "glorot_uniform"])
def test_a_depthwise_kernel_has_tensorflows_deviation(name):
    torch.manual_seed(0)
    weight = nn.Conv2d(256, 512, 3, groups=256, kernel_initializer=name).weight
    assert weight.std().item() == pytest.approx(arrays("rules")[name].item(), rel=0.05)
