"""The kernel that a convolution takes never shows in its result."""

import copy
import random

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tests.helpers.processes import run_in_child
from torchport import nn, ops
from torchport.nn.conv_kernels import needs_contiguous

LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2),
    lambda x: x.mT.contiguous().mT,
    lambda x: x.repeat_interleave(2, 1).contiguous(memory_format=torch.channels_last)[:, ::2],
]


def kernel_of(output):
    return type(output.grad_fn).__name__


@pytest.mark.parametrize("seed", range(5))
def test_a_small_convolution_has_torchs_values_gradients_and_layout(seed):
    choose = random.Random(seed).choice
    kernels = set()
    for _ in range(60):
        window, stride = (choose([1, 2, 3]), choose([2, 3, 5])), (choose([1, 2]), choose([1, 3]))
        channels, padding = (choose([1, 3, 8]), choose([1, 4])), (choose([1, 2]), choose([2, 3]))
        layer = nn.Conv2d(*channels, window, stride, padding, bias=choose([True, False]))
        layer.to(memory_format=choose([torch.contiguous_format, torch.channels_last]))
        size = choose([1, 3]), channels[0], choose([1, 6]), choose([1, 7])
        x = choose(LAYOUTS)(torch.randn(size)).requires_grad_()

        ours, wanted = layer(x), [x, *layer.parameters()]
        kernels.add(kernel_of(ours))
        torchs = F.conv2d(*wanted, stride=stride, padding=padding)
        if not needs_contiguous(layer.weight, stride, (1, 1), 1):
            assert ours.is_contiguous() == torchs.is_contiguous()
        plain = [own.double().clone(memory_format=torch.contiguous_format) for own in wanted]
        exact = F.conv2d(*plain, stride=stride, padding=padding).float()
        assert_close(ours, exact)
        direction = choose(LAYOUTS)(torch.randn(ours.shape))
        assert_close(*(torch.autograd.grad(y, wanted, direction) for y in (ours, exact)))
    assert kernels == {"SlowConv2DBackward0", "ConvolutionBackward0"}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_signal_in_one_column_trains_a_channels_last_kernel(layout):
    layer = nn.Conv2d(8, 4, (3, 1)).to(memory_format=torch.channels_last)
    x = torch.randn(3, 8, 6, 1)
    outputs = layer(layout(x)), F.conv2d(x.double(), layer.weight.double(), layer.bias.double())
    assert_close(*(torch.autograd.grad(y.square().mean(), layer.weight) for y in outputs))


@pytest.mark.parametrize("kernel_layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("make", "size"),
    [
        (lambda: nn.Conv2d(1, 4, (3, 5), (1, 3), "same"), (2, 1, 9, 3)),
        (lambda: nn.Conv2d(1, 4, (3, 5), (1, 3), 1, padding_mode="reflect"), (2, 1, 9, 4)),
        (lambda: nn.ConvTranspose2d(16, 1, (3, 5), (1, 4), (2, 0)), (2, 16, 7, 1)),
        (lambda: nn.ConvTranspose2d(16, 1, (3, 5), (1, 4), "same"), (2, 16, 7, 1)),
        (lambda: nn.ConvTranspose2d(4, 8, (3, 1), 1, "same", groups=2), (3, 4, 7, 1)),
    ],
)
def test_a_convolution_at_the_edge_of_torchs_kernels_is_right(make, size, layout, kernel_layout):
    layer, x = make().to(memory_format=kernel_layout), layout(torch.randn(size)).requires_grad_()
    output, exact = layer(x), copy.deepcopy(layer).double()(x.double()).float()
    assert_close(output, exact)
    assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (output, exact)))


@pytest.mark.parametrize("size", [(9, 4), (4, 9, 4)])
def test_a_narrow_input_of_one_channel_in_tensorflows_layout_is_right(size):
    x, kernel = torch.randn(2, *size, 1), torch.randn(*[3] * len(size), 1, 4)
    stride = [*[1] * (len(size) - 1), 3]
    assert_close(ops.conv(x, kernel, stride), ops.conv(x.double(), kernel.double(), stride).float())


def test_a_gradient_penalty_reaches_the_weights_of_a_small_convolution():
    layer, x = nn.Conv2d(3, 4, 3, padding="same"), LAYOUTS[1](torch.randn(2, 3, 6, 6))

    def gradient(convolve):
        (slope,) = torch.autograd.grad(convolve(x).tanh().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), layer.weight)

    x.requires_grad_()
    assert_close(gradient(layer), gradient(lambda x: F.conv2d(x, layer.weight, layer.bias, 1, 1)))


def test_a_large_convolution_is_left_to_torch():
    x = LAYOUTS[1](torch.randn(8, 8, 32, 32))
    assert kernel_of(nn.Conv2d(8, 8, 3)(x)) == "ConvolutionBackward0"


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
def test_tracers_and_transforms_see_an_ordinary_convolution():
    layer, x = nn.Conv2d(3, 4, 3), LAYOUTS[1](torch.randn(2, 3, 6, 6))

    def trace():
        assert "aten::_convolution" in str(torch.jit.trace(layer, x).graph)

    run_in_child(trace)  # TorchScript's code stays in the process
    assert torch.conv2d in [node.target for node in torch.fx.symbolic_trace(layer).graph.nodes]
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten.convolution]
    with torch.autocast("cpu", torch.bfloat16):
        assert layer(x).dtype == torch.bfloat16
    assert_close(torch.vmap(layer)(x[None])[0], layer(x))


def test_wrong_channels_get_torchs_message_and_an_empty_batch_passes():
    layer = nn.Conv2d(3, 4, 3)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        layer(LAYOUTS[1](torch.randn(2, 5, 6, 6)))
    assert layer(torch.randn(0, 3, 6, 6)).shape == (0, 4, 4, 4)
