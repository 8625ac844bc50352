import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import torchport
from tests.helpers.processes import run_in_child
from tests.helpers.weights import assert_same_weights

GENERATOR = torch.Generator().manual_seed(0)
INPUT = torchport.array_input_fn(
    torch.randn(24, 3, 6, 6, generator=GENERATOR), torch.randint(4, (24,), generator=GENERATOR), 8
)


class ReversedGradient(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 1

    @staticmethod
    def backward(_, gradient):
        return -gradient.view(-1).view_as(gradient)


def scaled_through_an_alias(z):
    z.flatten(1).mul_(0.5)
    return z


def reshaped(z):
    return z.view(z.size(0), -1).view_as(z)


def added_to_channels_last(z):
    own = torch.ones(len(z), 6, 6, 4).permute(0, 3, 1, 2)
    return (own + z).permute(0, 2, 3, 1).view(len(z), 4, 6, 6)


BETWEEN = {
    "batch norm": lambda: nn.BatchNorm2d(4),
    "our batch norm": lambda: torchport.nn.BatchNorm2d(4, fused=False),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "dropout": lambda: nn.Dropout(0.3),
    "noise": lambda: lambda z: z + torch.randn_like(z),
    "alias": lambda: scaled_through_an_alias,
    "view": lambda: reshaped,
    "own layout": lambda: added_to_channels_last,
    "custom function": lambda: ReversedGradient.apply,
    "in place": lambda: lambda z: F.relu(z.add_(1), inplace=True),
    "recomputed": lambda: lambda z: checkpoint(reshaped, z.relu(), use_reentrant=False),
}


class Net(nn.Module):
    def __init__(self, between):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.between = nn.Conv2d(3, 4, 3, padding=1), between()
        self.last, self.head = nn.ConvTranspose2d(4, 4, 2, groups=2), nn.Linear(64, 4)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        x = self.last(F.max_pool2d(self.between(self.first(x)), 2))
        return self.head(x.view(len(x), -1))


def train(net, folder=None, max_steps=6, **settings):
    module = torchport.ClassificationEstimatorModule(
        net, optimizer="GradientDescentOptimizer", optimizer_params={"learning_rate": 0.1}
    )
    torchport.Estimator(module, folder, {"seed": 0, **settings}).train(INPUT, max_steps=max_steps)
    return net


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_the_layout_changes_only_the_rounding(between):
    fast, plain = train(Net(between)), train(Net(between), channels_last=False)
    assert_same_weights(fast, plain, atol=1e-5)
    assert fast.calls == 6
    assert all(parameter.is_contiguous() for parameter in fast.parameters())


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Conv2d(3, 1, 1), nn.Conv2d(1, 4, (3, 5), (1, 4), (1, 0))],
        lambda: [nn.Conv2d(3, 4, (1, 6)), nn.ConvTranspose2d(4, 1, (3, 5), (1, 4), (1, 0))],
        lambda: [nn.Conv2d(3, 6, 1, stride=2)],
        lambda: [nn.Conv2d(3, 16, (1, 6)), nn.Conv2d(16, 3, (3, 1), 2, (2, 1), (1, 2))],
    ],
    ids=["one channel across its width", "its transpose", "strided 1x1", "a padded column"],
)
def test_convolutions_that_torch_gets_wrong_in_that_layout_stay_contiguous(layers):
    def net():
        torch.manual_seed(0)
        body = nn.Sequential(*layers(), nn.Flatten())
        return nn.Sequential(body, nn.Linear(body(torch.ones(1, 3, 6, 6)).numel(), 4))

    assert_same_weights(train(net()), train(net(), channels_last=False), atol=1e-5)


def saved_layouts(net, **settings):
    """Whether each activation that the backward pass gets is channels-last."""
    layouts = set()

    def note(saved):
        if saved.ndim == 4 and len(saved) == 8:
            with torch._C.DisableTorchFunctionSubclass():
                layouts.add(saved.is_contiguous(memory_format=torch.channels_last))
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        train(net, max_steps=1, **settings)
    return layouts


@pytest.mark.parametrize("channels_last", [True, False])
def test_the_kernels_get_the_layout_that_was_asked_for(channels_last):
    assert saved_layouts(Net(BETWEEN["batch norm"]), channels_last=channels_last) == {channels_last}


OUR_LAYERS = {
    "convolution": lambda: torchport.nn.Conv2d(4, 4, 3, padding="same"),
    "strided convolution": lambda: torchport.nn.Conv2d(4, 4, 3, 2, "same"),
    "dilated convolution": lambda: torchport.nn.Conv2d(4, 4, 3, 1, "same", dilation=2),
    "depthwise convolution": lambda: torchport.nn.Conv2d(4, 4, 3, 2, "same", groups=4),
    "pointwise convolution": lambda: torchport.nn.Conv2d(4, 4, 1),
    "transposed convolution": lambda: torchport.nn.ConvTranspose2d(4, 4, 2, 2, "same"),
    "batch norm": lambda: torchport.nn.BatchNorm2d(4),
    "unfused batch norm": lambda: torchport.nn.BatchNorm2d(4, fused=False),
    "max pool": lambda: torchport.nn.MaxPool2d(3, 1, "same"),
    "overhanging max pool": lambda: torchport.nn.MaxPool2d(3, 2, "same"),
    "average pool": lambda: torchport.nn.AvgPool2d(3, 1, "same"),
    "overhanging average pool": lambda: torchport.nn.AvgPool2d(3, 2, "same"),
}


@pytest.mark.parametrize("layer", OUR_LAYERS.values(), ids=OUR_LAYERS)
def test_our_own_layers_keep_the_layout(layer):
    def net():
        torch.manual_seed(0)
        body = [nn.Conv2d(3, 4, 3, padding=1), layer(), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
        return nn.Sequential(*body, nn.Flatten())

    assert saved_layouts(net()) == {True}
    assert_same_weights(train(net()), train(net(), channels_last=False), atol=1e-5)


def test_an_activation_that_is_kept_is_an_ordinary_tensor_to_its_user():
    kept = []
    train(Net(lambda: lambda z: kept.append(z) or z), max_steps=1)
    assert copy.deepcopy(kept[0].detach()).view(-1).numpy().shape == (8 * 4 * 36,)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_sees_contiguous_memory():
    def compare():
        scripted = torch.jit.script(scaled_through_an_alias)
        assert_same_weights(
            train(Net(lambda: scripted)), train(Net(lambda: scripted), channels_last=False)
        )

    run_in_child(compare)


def test_resuming_is_exact(tmp_path):
    dropout = BETWEEN["dropout"]
    train(Net(dropout), tmp_path, max_steps=2)
    assert_same_weights(train(Net(dropout), tmp_path), train(Net(dropout)))
