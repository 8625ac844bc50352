"""Convolutions and pools as functions, on TensorFlow's layouts.

Inputs are `[batch, *space, channels]` unless `channels_first`, and kernels `[*window, in, out]`.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchport.nn import pooling
from torchport.nn.conv_kernels import CONVOLVE, TRANSPOSE
from torchport.nn.padding import Ints, Margins, pad, per_axis, same_margins, window_spans
from torchport.ops.arithmetic import extreme

Padding = str | Sequence[Sequence[int]]

_MAX = {1: pooling.MaxPool1d, 2: pooling.MaxPool2d, 3: pooling.MaxPool3d}
_AVERAGE = {1: pooling.AvgPool1d, 2: pooling.AvgPool2d, 3: pooling.AvgPool3d}


def conv(
    x: Tensor,
    kernel: Tensor,
    stride: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    *,
    depthwise: bool = False,
    channels_first: bool = False,
) -> Tensor:
    """Convolve in one to three dimensions.

    Args:
        x: The input.
        kernel: `[*window, in, out]`, or `[*window, in, multiplier]` if `depthwise`.
        stride, dilation: One number, or one for each spatial axis.
        padding: "same", "valid", or a `(before, after)` pair for each spatial axis.
        depthwise: Whether each input channel is convolved separately.
        channels_first: Whether the channels are on axis 1. By default they are last.

    Returns:
        The convolved tensor, in the layout of `x`.

    Example:
        >>> conv(torch.ones(1, 5, 5, 3), torch.ones(3, 3, 3, 8), 2, "same").shape
        torch.Size([1, 3, 3, 8])
    """
    x, weight = x if channels_first else x.movedim(-1, 1), _weight(kernel, depthwise)
    axes = weight.dim() - 2
    stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
    margins = _margins(x.shape[2:], weight.shape[2:], stride, dilation, padding)
    groups = int(x.shape[1]) // weight.shape[1]
    y = CONVOLVE[axes](pad(x, margins), weight, None, stride, [0] * axes, dilation, groups)
    return y if channels_first else y.movedim(1, -1)


def conv_transpose(
    x: Tensor,
    kernel: Tensor,
    shape: Sequence[int],
    stride: Ints = 1,
    padding: Padding = "valid",
    dilation: Ints = 1,
    *,
    depthwise: bool = False,
    channels_first: bool = False,
) -> Tensor:
    """A transposed convolution, which is the gradient of `conv` with respect to its input.

    Args:
        x: The input.
        kernel: `[*window, out, in]`.
        shape: The shape of the result.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: "same", "valid", or a `(before, after)` pair for each spatial axis.
        dilation: The spacing of a window's elements: one number, or one for each spatial axis.
        depthwise: Whether it is the gradient of a depthwise convolution.
        channels_first: Whether the channels are on axis 1. By default they are last.

    Returns:
        A tensor of that `shape`.

    Example:
        >>> conv_transpose(torch.ones(1, 3, 2), torch.ones(3, 8, 2), [1, 5, 8], 2, "same").shape
        torch.Size([1, 5, 8])
    """
    x, weight = x if channels_first else x.movedim(-1, 1), _weight(kernel, depthwise)
    axes, sizes = weight.dim() - 2, shape[2:] if channels_first else shape[1:-1]
    stride, dilation = per_axis(stride, axes), per_axis(dilation, axes)
    groups = kernel.shape[-2] if depthwise else 1
    spare = [step - 1 for step in stride]  # the input may reach past its last window
    y = TRANSPOSE[axes](x, weight, None, stride, [0] * axes, spare, groups, dilation)
    margins = _margins(sizes, weight.shape[2:], stride, dilation, padding)
    for axis, (size, (before, _)) in enumerate(zip(sizes, margins, strict=True), 2):
        y = y.narrow(axis, before, size)
    return y if channels_first else y.movedim(1, -1)


def max_pool(
    x: Tensor, window: Ints, stride: Ints, padding: str = "valid", *, channels_first: bool = False
) -> Tensor:
    """Max pooling in one to three dimensions.

    Args:
        x: The input.
        window: The window's size: one number, or one for each spatial axis.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: "same" or "valid".
        channels_first: Whether the channels are on axis 1. By default they are last.

    Returns:
        The largest element of each window, in the layout of `x`.

    Example:
        >>> max_pool(torch.tensor([[[1.0], [3.0], [5.0]]]), 2, 2, "same").flatten()
        tensor([3., 5.])
    """
    return _pool(_MAX[x.dim() - 2](window, stride, padding), x, channels_first)


def avg_pool(
    x: Tensor, window: Ints, stride: Ints, padding: str = "valid", *, channels_first: bool = False
) -> Tensor:
    """Average pooling in one to three dimensions. Padding does not count towards the average.

    Args:
        x: The input.
        window: The window's size: one number, or one for each spatial axis.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: "same" or "valid".
        channels_first: Whether the channels are on axis 1. By default they are last.

    Returns:
        The mean of each window, in the layout of `x`.

    Example:
        >>> avg_pool(torch.tensor([[[1.0], [3.0], [5.0]]]), 2, 2, "same").flatten()
        tensor([2., 5.])
    """
    return _pool(_AVERAGE[x.dim() - 2](window, stride, padding), x, channels_first)


def max_pool_with_argmax(
    x: Tensor, window: Ints, stride: Ints, padding: str = "valid", *, across_batch: bool = False
) -> tuple[Tensor, Tensor]:
    """Max pooling of images that also says where each maximum was.

    Args:
        x: `[batch, height, width, channels]`.
        window: The window's size: one number, or one for each spatial axis.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: "same" or "valid".
        across_batch: Whether the indices refer to the flattened batch, not the flattened image.

    Returns:
        The maxima, and their flat indices.

    Example:
        >>> x = torch.tensor([0.0, 1.0, 9.0, 2.0]).view(1, 2, 2, 1)
        >>> [part.item() for part in max_pool_with_argmax(x, 2, 2)]
        [9.0, 2]
    """
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    places = places if across_batch else places[:1].expand_as(x)
    ranked = x if x.is_floating_point() else x.double()  # no integer is below all others
    best = _patches(ranked, window, stride, padding, 1, -math.inf).argmax(3, keepdim=True)
    values, indices = (_patches(y, window, stride, padding, 1).gather(3, best) for y in (x, places))
    return values.squeeze(3), indices.squeeze(3)


def extract_patches(
    x: Tensor, window: Ints, stride: Ints = 1, padding: str = "valid", dilation: Ints = 1
) -> Tensor:
    """Flatten each window of the images into the channels, as `tf.image.extract_patches` does.

    Args:
        x: `[batch, height, width, channels]`.
        window: The window's size: one number, or one for each spatial axis.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: "same" or "valid".
        dilation: The spacing of a window's elements: one number, or one for each spatial axis.

    Returns:
        `[batch, rows, columns, window's height * window's width * channels]`.

    Example:
        >>> extract_patches(torch.zeros(1, 4, 4, 3), 2, 2).shape
        torch.Size([1, 2, 2, 12])
    """
    return _patches(x, window, stride, padding, dilation).flatten(3)


def dilate(
    x: Tensor, kernel: Tensor, stride: Ints = 1, padding: str = "valid", dilation: Ints = 1
) -> Tensor:
    """Morphological dilation, as `tf.nn.dilation2d` computes it.

    Args:
        x: `[batch, height, width, channels]`.
        kernel: `[height, width, channels]`.
        stride: The step between windows: one number, or one for each spatial axis.
        padding: "same" or "valid".
        dilation: The spacing of a window's elements: one number, or one for each spatial axis.

    Returns:
        For each window, the largest sum of a pixel and the kernel's value at that position.

    Example:
        >>> dilate(torch.arange(4.0).view(1, 2, 2, 1), torch.ones(2, 2, 1)).item()
        4.0
    """
    window = kernel.shape[:2], stride, padding, dilation
    sums = _patches(x, *window, -math.inf) + kernel.flatten(0, 1)
    if not x.is_floating_point():  # the lowest integer does not stay so in a sum
        sums = torch.where(
            _patches(torch.ones_like(x), *window) > 0, sums, extreme(x.dtype, "amax")
        )
    return sums.max(3).values


def _weight(kernel: Tensor, depthwise: bool) -> Tensor:
    kernel = kernel.flatten(-2).unsqueeze(-2) if depthwise else kernel
    return kernel.movedim((-1, -2), (0, 1))


def _margins(
    sizes: Sequence[int],
    window: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    padding: Padding,
) -> Margins:
    if padding == "same":
        return same_margins(sizes, window_spans(window, dilation), stride)
    if isinstance(padding, str):
        return [(0, 0)] * len(window)
    return [(before, after) for before, after in padding]


def _pool(layer: Callable[[Tensor], Tensor], x: Tensor, channels_first: bool) -> Tensor:
    return layer(x) if channels_first else layer(x.movedim(-1, 1)).movedim(1, -1)


def _patches(
    x: Tensor, window: Ints, stride: Ints, padding: str, dilation: Ints, fill: float = 0
) -> Tensor:
    """`[batch, rows, columns, window, channels]`."""
    window, stride, dilation = (per_axis(value, 2) for value in (window, stride, dilation))
    x = pad(x, [*_margins(x.shape[1:3], window, stride, dilation, padding), (0, 0)], fill)
    height, width = window_spans(window, dilation)
    rows, columns = x.shape[1] - height + 1, x.shape[2] - width + 1
    shifted = [
        x[:, top : top + rows : stride[0], left : left + columns : stride[1]]
        for top in range(0, height, dilation[0])
        for left in range(0, width, dilation[1])
    ]
    return torch.stack(shifted, 3)
