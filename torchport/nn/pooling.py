"""Max and average pools with SAME padding, which never counts the padding."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchport.nn.padding import (
    Ints,
    Margins,
    is_symmetric,
    pad,
    padding_name,
    per_axis,
    same_margins,
    window_spans,
)
from torchport_compat.errors import ConfigError

_MAX: dict[int, Callable[..., Tensor]] = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_AVERAGE: dict[int, Callable[..., Tensor]] = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


class Pool(nn.Module):
    """What all six pools share. Arguments after `padding` go to torch's constructor."""

    axes: int
    kernel_size: Any
    stride: Any
    padding: Any

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: str | Ints = 0,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        name = padding_name(padding)
        super().__init__(kernel_size, stride, 0 if name else padding, *args, **kwargs)
        for option in ("ceil_mode", "return_indices", "divisor_override"):
            if name == "same" and getattr(self, option, None):
                raise ConfigError(f"padding='same' cannot be combined with {option}.")
        if name == "same":
            self.padding = name

    def forward(self, input: Tensor) -> Any:
        if self.padding != "same":
            return super().forward(input)
        window, stride = per_axis(self.kernel_size, self.axes), per_axis(self.stride, self.axes)
        spans = window_spans(window, per_axis(getattr(self, "dilation", 1), self.axes))
        margins = same_margins(input.shape[-self.axes :], spans, stride)
        return self._pool(input, window, stride, margins)

    def _pool(
        self, input: Tensor, window: tuple[int, ...], stride: tuple[int, ...], margins: Margins
    ) -> Tensor:
        raise NotImplementedError


class MaxPool(Pool):
    """What the max pools share."""

    dilation: Any

    def _pool(
        self, input: Tensor, window: tuple[int, ...], stride: tuple[int, ...], margins: Margins
    ) -> Tensor:
        pool = _MAX[self.axes]
        if max(per_axis(self.dilation, self.axes)) == 1:
            padding = [before for before, _ in margins]
            if is_symmetric(margins):
                return pool(input, window, stride, padding)
            if min(stride) > 1 and input.is_cpu and not torch.compiler.is_exporting():
                # Rounding up lets the last window overhang, with no padded copy of the input.
                return pool(input, window, stride, padding, ceil_mode=True)
        return pool(pad(input, margins, -math.inf), window, stride, 0, self.dilation)


class AvgPool(Pool):
    """What the average pools share."""

    def _pool(
        self, input: Tensor, window: tuple[int, ...], stride: tuple[int, ...], margins: Margins
    ) -> Tensor:
        pool = _AVERAGE[self.axes]
        # The 3-D kernel refuses an input smaller than its window, whatever the padding.
        if is_symmetric(margins) and self.axes < 3:
            padding = [before for before, _ in margins]
            return pool(input, window, stride, padding, count_include_pad=False)
        inside = input.new_ones((1,) * (input.dim() - self.axes) + input.shape[-self.axes :])
        share_inside = pool(pad(inside, margins), window, stride)
        return pool(pad(input, margins), window, stride) / share_inside


class MaxPool1d(MaxPool, nn.MaxPool1d):
    """`nn.MaxPool1d` that also takes `padding="same"` or `"valid"`.

    It takes the arguments of `MaxPool2d`.

    Example:
        >>> MaxPool1d(3, stride=2, padding="same")(torch.ones(1, 4, 5)).shape
        torch.Size([1, 4, 3])
    """

    axes = 1


class MaxPool2d(MaxPool, nn.MaxPool2d):
    """`nn.MaxPool2d` that also takes `padding="same"` or `"valid"`.

    Args:
        kernel_size: The window's size: one number, or one for each spatial axis.
        stride: The step between windows. By default, the window's size.
        padding: "same", "valid", or numbers as in torch.
        *args, **kwargs: torch's other arguments.

    Example:
        >>> MaxPool2d(3, stride=2, padding="same")(torch.ones(1, 4, 5, 5)).shape
        torch.Size([1, 4, 3, 3])
    """

    axes = 2


class MaxPool3d(MaxPool, nn.MaxPool3d):
    """`nn.MaxPool3d` that also takes `padding="same"` or `"valid"`.

    It takes the arguments of `MaxPool2d`.

    Example:
        >>> MaxPool3d(3, stride=2, padding="same")(torch.ones(1, 4, 5, 5, 5)).shape
        torch.Size([1, 4, 3, 3, 3])
    """

    axes = 3


class AvgPool1d(AvgPool, nn.AvgPool1d):
    """`nn.AvgPool1d` that also takes `padding="same"` or `"valid"`.

    It takes the arguments of `AvgPool2d`.

    Example:
        >>> AvgPool1d(3, stride=2, padding="same")(torch.ones(1, 4, 5)).shape
        torch.Size([1, 4, 3])
    """

    axes = 1


class AvgPool2d(AvgPool, nn.AvgPool2d):
    """`nn.AvgPool2d` that also takes `padding="same"` or `"valid"`.

    Padding does not count towards the average.

    Args:
        kernel_size: The window's size: one number, or one for each spatial axis.
        stride: The step between windows. By default, the window's size.
        padding: "same", "valid", or numbers as in torch.
        *args, **kwargs: torch's other arguments.

    Example:
        >>> AvgPool2d(3, stride=2, padding="same")(torch.ones(1, 4, 5, 5)).shape
        torch.Size([1, 4, 3, 3])
    """

    axes = 2


class AvgPool3d(AvgPool, nn.AvgPool3d):
    """`nn.AvgPool3d` that also takes `padding="same"` or `"valid"`.

    It takes the arguments of `AvgPool2d`.

    Example:
        >>> AvgPool3d(3, stride=2, padding="same")(torch.ones(1, 4, 5, 5, 5)).shape
        torch.Size([1, 4, 3, 3, 3])
    """

    axes = 3
