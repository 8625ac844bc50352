"""Convolutions and transposed convolutions with SAME padding at any stride."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from torchport.nn.conv_kernels import CONVOLVE, TRANSPOSE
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
from torchport_compat.torch_utils.torch_internals import ConvBase, output_padding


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
        axes = len(self.kernel_size)
        if self.padding == "same":
            spans = window_spans(self.kernel_size, self.dilation)
            margins = same_margins(input.shape[-axes:], spans, self.stride)
            return self._convolve_same(input, weight, bias, margins)
        padding = [0] * axes if isinstance(self.padding, str) else self.padding
        if self.padding_mode != "zeros":
            margins = [(amount, amount) for amount in padding]
            input, padding = pad(input, margins, mode=self.padding_mode), [0] * axes
        return CONVOLVE[axes](input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def _convolve_same(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, margins: Margins
    ) -> Tensor:
        axes = len(margins)
        if self.padding_mode == "zeros" and is_symmetric(margins):
            padding = [before for before, _ in margins]
        else:
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input, padding = pad(input, margins, mode=mode), [0] * axes
        return CONVOLVE[axes](input, weight, bias, self.stride, padding, self.dilation, self.groups)


class _ConvTranspose(_TensorFlowConv):
    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        if not isinstance(self.padding, str):
            return self._transpose(input, self.padding, output_padding(self, input, output_size))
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
        output = self._transpose(input, padding, extra)
        for axis, (cut, size) in enumerate(zip(cuts, sizes, strict=True), -axes):
            if output_size is not None or output.shape[axis] != size:
                output = output.narrow(axis, cut, size)
        return output

    def _transpose(self, input: Tensor, padding: Sequence[int], extra: Sequence[int]) -> Tensor:
        return TRANSPOSE[len(self.kernel_size)](
            input, self.weight, self.bias, self.stride, padding, extra, self.groups, self.dilation
        )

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
