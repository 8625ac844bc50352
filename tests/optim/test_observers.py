"""Step hooks and the profiler see TensorFlow's optimizers as they see torch's."""

import pytest
import torch
from torch.optim import optimizer as torch_optimizer

from torchport import optim


@pytest.fixture
def optimizer():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    return optim.create("GradientDescentOptimizer", [weight], learning_rate=0.5)


@pytest.mark.parametrize(("when", "expected"), [("pre", 1.0), ("post", 0.5)])
@pytest.mark.parametrize("is_global", [False, True])
def test_a_hook_runs_until_it_is_removed(optimizer, when, expected, is_global):
    register = getattr(optimizer, f"register_step_{when}_hook")
    if is_global:
        register = getattr(torch_optimizer, f"register_optimizer_step_{when}_hook")
    seen = []
    with register(lambda own, *_: seen.append(own.param_groups[0]["params"][0].item())):
        optimizer.step()
    optimizer.step()
    assert seen == [expected]


def test_the_profiler_sees_the_step(optimizer):
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
    names = [event.name for event in profile.function_events]
    assert "Optimizer.step#GradientDescentOptimizer.step" in names
