"""torch's convolutions, called in the ways that its CPU kernels run fastest and safely."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional as F

from torchport_compat.torch_utils.torch_internals import is_plain_call, unfolding_conv2d

_WIDE_WINDOW = 15  # past this, oneDNN can be several times slower on a contiguous input
_FEW_PATCH_VALUES = 2**16  # up to this, oneDNN's fixed cost outweighs its faster arithmetic


def needs_contiguous(
    weight: Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int
) -> bool:
    """Whether the CPU's kernels can fail on this convolution if its channels lie last in memory.

    That is where they lie after `permute`. In torch 2.13, three kinds of strided convolution fail:

    - With a 1x1 window and few channels, the gradient corrupts the heap.
    - With dilation, a window that falls wholly on the padding causes a crash.
    - With one channel and a stride along the rows alone, a result one pixel wide is wrong.
    """
    if max(stride) == 1:
        return False
    channels = weight.shape[1] * groups
    return (
        (max(weight.shape[2:]) == 1 and channels < 16)
        or max(dilation) > 1
        or (channels == 1 and len(stride) > 1 and stride[-2] == 1 < stride[-1])
    )


def _safely(
    convolve: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Any, *settings: Any
) -> Tensor:
    stride, groups = settings[0], settings[3]
    dilation = settings[4 if len(settings) > 4 else 2]  # a transposed convolution takes it last
    is_recorded = torch.compiler.is_exporting() or isinstance(input, Proxy)
    if not is_recorded and input.is_cpu and needs_contiguous(weight, stride, dilation, groups):
        # Unlike `contiguous`, this also resets the strides on axes of size 1.
        input, weight = (x.clone(memory_format=torch.contiguous_format) for x in (input, weight))
    return convolve(input, weight, bias, *settings)


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """`F.conv2d`, but a small one is a matrix product. torch does that only for a single image."""
    if groups == max(dilation) == 1 and _is_small(input, weight, stride):
        return unfolding_conv2d(input, weight, bias, stride, padding)
    return F.conv2d(input, weight, bias, stride, padding, dilation, groups)


def _is_small(input: Tensor, weight: Tensor, stride: Sequence[int]) -> bool:
    """Whether `weight` slides over a few channels-last float32 pixels on the CPU."""
    if not is_plain_call(input, weight) or input.dim() != 4:
        return False
    window = weight.shape[2] * weight.shape[3]
    return (
        window > 1
        and 0 < input.numel() * window <= _FEW_PATCH_VALUES * stride[0] * stride[1]
        and input.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and input.shape[1] == weight.shape[1]
        and input.is_contiguous(memory_format=torch.channels_last)
        and not input.is_contiguous()
    )


def _arranged(
    convolve: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Any, *settings: Any
) -> Tensor:
    """A 2-D convolution, of an input that is arranged as the CPU's kernels run fastest."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or isinstance(input, Proxy)
    if is_traced or input.dim() != 4:
        return convolve(input, weight, bias, *settings)
    if weight.shape[3] > _WIDE_WINDOW and input.is_cpu and input.stride(1) > 1:
        pixels = input.contiguous(memory_format=torch.channels_last)
        return convolve(pixels, weight, bias, *settings).contiguous()
    (_, stride), (_, padding), *_ = settings
    if (weight.shape[3], input.shape[3], stride, padding) != (1, 1, 1, 0) or not input.is_cpu:
        return convolve(input, weight, bias, *settings)
    # TensorFlow code often spells a signal as one column, and the kernels work along rows.
    turned = (x if isinstance(x, int) else x[::-1] for x in settings)
    # Not `mT`: a transposed convolution misreads the strides which that leaves on the short axis.
    operands = (x.squeeze(3).unsqueeze(2) for x in (input, weight))
    row = convolve(*operands, bias, *turned).squeeze(2)
    if input.stride(1) == 1 < input.stride(3):
        return row.mT.unsqueeze(2).movedim(3, 1)  # the strides by which torch knows channels-last
    return row.unsqueeze(3).contiguous()


# By the number of spatial axes. They take all of torch's arguments, by position.
CONVOLVE: dict[int, Callable[..., Tensor]] = {
    1: partial(_safely, F.conv1d),
    2: partial(_arranged, partial(_safely, _conv2d)),
    3: partial(_safely, F.conv3d),
}
TRANSPOSE: dict[int, Callable[..., Tensor]] = {
    1: partial(_safely, F.conv_transpose1d),
    2: partial(_arranged, partial(_safely, F.conv_transpose2d)),
    3: partial(_safely, F.conv_transpose3d),
}
