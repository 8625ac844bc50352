import pytest
import torch
from torch import nn

import torchport
from tests.runtime.toy import assert_same_weights

GENERATOR = torch.Generator().manual_seed(0)
INPUT = torchport.array_input_fn(
    torch.randn(24, 3, 6, 6, generator=GENERATOR), torch.randint(4, (24,), generator=GENERATOR), 8
)
NORMS = {
    "batch": lambda: nn.BatchNorm2d(4),
    "ours": lambda: torchport.nn.BatchNorm2d(4, fused=False),
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
}


class Net(nn.Module):
    def __init__(self, flatten, norm="batch"):
        super().__init__()
        torch.manual_seed(0)
        self.features = nn.Sequential(
            *(nn.Dropout(0.2), nn.Conv2d(3, 4, 3, padding=1), NORMS[norm](), nn.ReLU()),
            *(nn.MaxPool2d(2), nn.Dropout(0.2), nn.ConvTranspose2d(4, 4, 2, groups=2)),
        )
        self.head, self.flatten, self.layouts = nn.Linear(64, 4), flatten, set()

    def forward(self, x):
        x = self.features(x)
        flat = getattr(x, self.flatten)(len(x), -1)
        self.layouts.add("contiguous" if x.is_contiguous() else "channels-last")
        return self.head(flat)


def train(net, folder=None, max_steps=6, **settings):
    module = torchport.ClassificationEstimatorModule(
        net, optimizer="GradientDescentOptimizer", optimizer_params={"learning_rate": 0.1}
    )
    torchport.Estimator(module, folder, {"seed": 0, **settings}).train(INPUT, max_steps=max_steps)
    return net


@pytest.mark.parametrize("norm", NORMS)
def test_the_layout_changes_only_the_rounding(norm):
    fast, plain = Net("reshape", norm), Net("reshape", norm)
    for net in (fast, plain):
        net.features[5].p = 0  # its mask is drawn in the order of memory
    train(fast), train(plain, channels_last=False)
    assert (fast.layouts, plain.layouts) == ({"channels-last"}, {"contiguous"})
    assert_same_weights(fast, plain, atol=1e-5)
    assert all(parameter.is_contiguous() for parameter in fast.parameters())


def test_a_network_that_needs_contiguous_memory_trains_as_written():
    assert_same_weights(train(Net("view")), train(Net("view"), channels_last=False))


@pytest.mark.parametrize("flatten", ["view", "reshape"])
def test_resuming_is_exact(flatten, tmp_path):
    train(Net(flatten), tmp_path, max_steps=2)
    assert_same_weights(train(Net(flatten), tmp_path), train(Net(flatten)))
