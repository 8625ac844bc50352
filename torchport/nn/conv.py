"""Convolutions and transposed convolutions with SAME padding at any stride."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchport.nn.initializers import Initializer, initialize
from torchport.nn.padding import (
    Ints,
    Margins,
    is_symmetric,
    pad,
    padding_name,
    same_margins,
    window_spans,
)
from torchport.nn.regularizers import Regularizer, add_regularizers
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.torch_internals import ConvBase

_WIDE_WINDOW = 15  # past this, oneDNN can be several times slower on a contiguous input


def _arranged(
    convolve: Callable[..., Tensor], input: Tensor, weight: Tensor, bias: Any, *settings: Any
) -> Tensor:
    """A 2-D convolution, of an input that is arranged as the CPU's kernels run fastest."""
    if torch.compiler.is_compiling() or input.dim() != 4:
        return convolve(input, weight, bias, *settings)
    if weight.shape[3] > _WIDE_WINDOW and input.is_cpu and input.stride(1) > 1:
        pixels = input.contiguous(memory_format=torch.channels_last)
        return convolve(pixels, weight, bias, *settings).contiguous()
    (_, stride), (_, padding), *_ = settings
    if (weight.shape[3], input.shape[3], stride, padding) != (1, 1, 1, 0) or not input.is_cpu:
        return convolve(input, weight, bias, *settings)
    # TensorFlow code often spells a signal as one column, and the kernels work along rows.
    turned = (x if isinstance(x, int) else x[::-1] for x in settings)
    row = convolve(input.squeeze(3).unsqueeze(2), weight.mT, bias, *turned).squeeze(2)
    if input.stride(1) == 1 < input.stride(3):
        return row.mT.unsqueeze(2).movedim(3, 1)  # the strides by which torch knows channels-last
    return row.unsqueeze(3).contiguous()


_CONVOLVE: dict[int, Callable[..., Tensor]] = {
    1: F.conv1d,
    2: partial(_arranged, F.conv2d),
    3: F.conv3d,
}
_TRANSPOSE: dict[int, Callable[..., Tensor]] = {
    1: F.conv_transpose1d,
    2: partial(_arranged, F.conv_transpose2d),
    3: F.conv_transpose3d,
}


def safe_to_convolve(input: Tensor, window: Sequence[int], stride: Sequence[int]) -> Tensor:
    """`input`, in a memory layout that the CPU's kernels handle.

    In torch 2.13, the gradient of a strided 1x1 convolution corrupts the heap if the channels
    are few and lie last in memory, as they do after `permute`.
    """
    is_at_risk = max(window) == 1 < max(stride) and input.shape[-len(window) - 1] < 16
    if is_at_risk and input.is_cpu and not torch.compiler.is_exporting():
        return input.clone(memory_format=torch.contiguous_format)
    return input


class _TensorFlowConv(ConvBase):
    """The constructor of all six layers. Arguments after `padding` go to torch's."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: str | Ints = 0,
        *args: Any,
        kernel_initializer: Initializer = "glorot_uniform",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer | None = None,
        bias_regularizer: Regularizer | None = None,
        **kwargs: Any,
    ) -> None:
        self.kernel_initializer = kernel_initializer
        self.bias_initializer = bias_initializer
        name = padding_name(padding)
        # torch refuses named padding with a stride, so it is set afterwards.
        leading: Any = (in_channels, out_channels, kernel_size, stride, 0 if name else padding)
        super().__init__(*leading, *args, **kwargs)
        if name and any(self.output_padding):
            raise ConfigError(
                f"padding={name!r} fixes the size of the output, so output_padding cannot be set. "
                "For another size, call the layer with output_size."
            )
        self.padding = name or self.padding
        add_regularizers(self, weight=kernel_regularizer, bias=bias_regularizer)

    def reset_parameters(self) -> None:
        kernel: Tensor = self.weight
        is_depthwise = self.groups == self.in_channels > 1 and not self.transposed
        if is_depthwise and isinstance(self.kernel_initializer, str):
            # TensorFlow counts the channels as the inputs, and the multiplier as the outputs.
            kernel = kernel.detach().unflatten(0, (self.groups, -1)).squeeze(2).transpose(0, 1)
        initialize(kernel, self.kernel_initializer)
        initialize(self.bias, self.bias_initializer)


class Conv(_TensorFlowConv):
    """What `Conv1d`, `Conv2d` and `Conv3d` share."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        input = safe_to_convolve(input, self.kernel_size, self.stride)
        if self.padding != "same":
            return super()._conv_forward(input, weight, bias)
        spans = window_spans(self.kernel_size, self.dilation)
        margins = same_margins(input.shape[-len(spans) :], spans, self.stride)
        return self._convolve_same(input, weight, bias, margins)

    def _convolve_same(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, margins: Margins
    ) -> Tensor:
        axes = len(margins)
        if self.padding_mode == "zeros" and is_symmetric(margins):
            padding = [before for before, _ in margins]
        else:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input, padding = pad(input, margins, mode=mode), [0] * axes
        return _CONVOLVE[axes](
            input, weight, bias, self.stride, padding, self.dilation, self.groups
        )


class _ConvTranspose(_TensorFlowConv):
    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if not isinstance(self.padding, str):
            output: Tensor = super().forward(input, output_size)
            return output
        axes = len(self.kernel_size)
        spans = window_spans(self.kernel_size, self.dilation)
        sizes = self._output_sizes(input.shape[-axes:], spans, output_size)
        # This is the gradient of a convolution, so what that would have padded is cut off.
        margins = same_margins(self.stride if output_size is None else sizes, spans, self.stride)
        cuts = [before if self.padding == "same" else 0 for before, _ in margins]
        if output_size is None:
            # Every multiple of the stride has the same cuts, so the kernel can make them itself.
            padding, cuts = cuts, [0] * axes
            extra = [max(step - span, 0) for step, span in zip(self.stride, spans, strict=True)]
        else:
            padding, extra = [0] * axes, [step - 1 for step in self.stride]
        output = _TRANSPOSE[axes](
            input, self.weight, self.bias, self.stride, padding, extra, self.groups, self.dilation
        )
        for axis, (cut, size) in enumerate(zip(cuts, sizes, strict=True), -axes):
            if output_size is not None or output.shape[axis] != size:
                output = output.narrow(axis, cut, size)
        return output

    def _output_sizes(
        self, sizes: Sequence[int], spans: Sequence[int], output_size: Sequence[int] | None
    ) -> list[int]:
        reaches = [1] * len(spans) if self.padding == "same" else spans
        axes = list(zip(sizes, self.stride, reaches, strict=True))
        if output_size is None:
            return [size * stride + max(reach - stride, 0) for size, stride, reach in axes]
        lows = [(size - 1) * stride + reach for size, stride, reach in axes]
        highs = [low + stride - 1 for low, stride in zip(lows, self.stride, strict=True)]
        wanted = list(output_size[-len(spans) :])
        if len(wanted) != len(spans) or not all(
            low <= size <= high for low, size, high in zip(lows, wanted, highs, strict=True)
        ):
            raise ConfigError(
                f"output_size must lie between {lows} and {highs} for an input of "
                f"{list(sizes)}, but is {wanted}."
            )
        return wanted


class Conv1d(Conv, nn.Conv1d):
    """`nn.Conv1d` with TensorFlow's padding. It takes the arguments of `Conv2d`.

    Example:
        >>> Conv1d(3, 8, 3, stride=2, padding="same")(torch.ones(1, 3, 5)).shape
        torch.Size([1, 8, 3])
    """


class Conv2d(Conv, nn.Conv2d):
    """`nn.Conv2d` with `padding="same"` at any stride, and `Dense`'s initializers and regularizers.

    SAME padding gives `ceil(size / stride)` outputs. An odd amount puts the extra row below and
    the extra column on the right. A depthwise convolution is `groups=in_channels`.

    Args:
        in_channels, out_channels, kernel_size, stride: As in torch.
        padding: "same", "valid", or numbers as in torch.
        *args, **kwargs: torch's other arguments, such as `dilation`, `groups` and `bias`.
        kernel_initializer, bias_initializer: As for `Dense`.
        kernel_regularizer, bias_regularizer: As for `Dense`.

    Example:
        >>> Conv2d(3, 8, 3, stride=2, padding="same")(torch.ones(1, 3, 5, 5)).shape
        torch.Size([1, 8, 3, 3])
    """


class Conv3d(Conv, nn.Conv3d):
    """`nn.Conv3d` with TensorFlow's padding. It takes the arguments of `Conv2d`.

    Example:
        >>> Conv3d(3, 8, 3, stride=2, padding="same")(torch.ones(1, 3, 5, 5, 5)).shape
        torch.Size([1, 8, 3, 3, 3])
    """


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):
    """`ConvTranspose2d` for one spatial axis. It takes the arguments of `Conv2d`.

    Example:
        >>> ConvTranspose1d(3, 8, 3, stride=2, padding="same")(torch.ones(1, 3, 2)).shape
        torch.Size([1, 8, 4])
    """


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):
    """`nn.ConvTranspose2d` with TensorFlow's padding. It takes the arguments of `Conv2d`.

    "same" gives `size * stride` outputs, and "valid" gives `max(kernel_size - stride, 0)` more. If
    TensorFlow was given another `output_shape`, call the layer with `output_size`.

    Example:
        >>> ConvTranspose2d(3, 8, 3, stride=2, padding="same")(torch.ones(1, 3, 2, 2)).shape
        torch.Size([1, 8, 4, 4])
    """


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):
    """`ConvTranspose2d` for three spatial axes. It takes the arguments of `Conv2d`.

    Example:
        >>> ConvTranspose3d(3, 8, 3, stride=2, padding="same")(torch.ones(1, 3, 2, 2, 2)).shape
        torch.Size([1, 8, 4, 4, 4])
    """
