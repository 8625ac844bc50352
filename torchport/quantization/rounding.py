"""Rounding a tensor to a grid of integers, and observing the range that the grid must cover."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchport_compat.recipes.quantization import Precision

# One step short of 1, which makes the steps exactly 1/256 and 1/128.
_FIXED_RANGES = {"sigmoid": (0.0, 255 / 256), "tanh": (-1.0, 127 / 128)}
# Finite, since an infinity in a layer that has not run would pass for a diverged run.
_NO_RANGE = (1e30, -1e30)


class Grid(NamedTuple):
    """The values `(code - zero) * scale`, for whole codes from `least` to `most`.

    `scale` and `zero` are scalars, or have one entry for each slice along a tensor's first axis.
    """

    scale: Tensor
    zero: Tensor
    least: int
    most: int

    @classmethod
    def covering(cls, low: Tensor, high: Tensor, precision: Precision) -> "Grid":
        """The grid over a range. Zero is always on it, so pruned weights stay zero."""
        least, most = -(2 ** (precision.bits - 1)), 2 ** (precision.bits - 1) - 1
        low, high = low.float().clamp(max=0), high.float().clamp(min=0)
        width = 2 * torch.maximum(-low, high) if precision.symmetric else high - low
        scale = (width / (most - least)).clamp(min=torch.finfo(torch.float32).eps)
        zero = torch.zeros_like(scale) if precision.symmetric else least - (low / scale).round()
        return cls(scale, zero.clamp(least, most).int(), least, most)

    def encode(self, x: Tensor) -> Tensor:
        """The nearest codes, as floats."""
        return self._unclipped(x).clamp(self.least, self.most)

    def decode(self, codes: Tensor) -> Tensor:
        return (codes - along_first(self.zero, codes)) * along_first(self.scale, codes)

    def round(self, x: Tensor) -> Tensor:
        """The nearest values. Gradients pass straight through, except where `x` is clipped."""
        exact = x.to(torch.promote_types(x.dtype, torch.float32))
        # XLA would run torch's kernels on the host, and one of them narrows doubles.
        if x.device.type == "xla" or x.dtype == torch.float64:
            codes = self._unclipped(exact.detach())
            clipped = codes.clamp(self.least, self.most)
            rounded = self.decode(clipped) + (exact - exact.detach()) * (codes == clipped)
        elif self.scale.dim():
            rounded = torch.fake_quantize_per_channel_affine(
                exact, self.scale, self.zero, 0, self.least, self.most
            )
        else:
            rounded = torch.fake_quantize_per_tensor_affine(exact, *self)
        return rounded.to(x.dtype)

    def _unclipped(self, x: Tensor) -> Tensor:
        # torch's kernels multiply by the reciprocal, which at times rounds unlike a division.
        return (x * along_first(1 / self.scale, x)).round() + along_first(self.zero, x)


class Quantizer(nn.Module):
    """Rounds one of a layer's tensors. Until it has observed one, it leaves them as they are.

    Attributes:
        low: The lower end of the observed range.
        high: Its upper end.
        has_range: Whether anything has been observed.
        is_observing: Whether a call moves the range. A recipe sets this for its training steps.
    """

    low: Tensor
    high: Tensor

    def __init__(self, precision: Precision, channels: int = 1) -> None:
        super().__init__()
        self.precision = precision
        self.is_observing = False
        shape = (channels,) if precision.per_channel else ()
        self.register_buffer("low", torch.empty(shape, dtype=torch.float32))
        self.register_buffer("high", torch.empty(shape, dtype=torch.float32))
        self.reset()

    @property
    def grid(self) -> Grid:
        return Grid.covering(self.low, self.high, self.precision)

    def reset(self) -> None:
        """Forget what was observed."""
        low, high = _FIXED_RANGES.get(self.precision.observer, _NO_RANGE)
        self.low.fill_(low)
        self.high.fill_(high)
        self.has_range = low < high

    def note_range(self) -> None:
        """Bring `has_range` up to date, once the range has been written from outside."""
        self.has_range = bool((self.low <= self.high).all())

    def forward(self, x: Tensor) -> Tensor:
        if self.is_observing and x.numel():
            self._observe(x.detach())
        return self.grid.round(x) if self.has_range else x

    def extra_repr(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in vars(self.precision).items())

    def _observe(self, x: Tensor) -> None:
        if self.precision.observer in _FIXED_RANGES:
            return
        rows = x.reshape(*self.low.shape, -1)
        low, high = rows.amin(-1).to(self.low.dtype), rows.amax(-1).to(self.low.dtype)
        if self.has_range and self.precision.observer == "min_max":
            low, high = torch.minimum(low, self.low), torch.maximum(high, self.high)
        elif self.has_range:
            low = self.low + self.precision.averaging * (low - self.low)
            high = self.high + self.precision.averaging * (high - self.high)
        self.low.copy_(low)
        self.high.copy_(high)
        self.has_range = True

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self.note_range()


def along_first(values: Tensor, like: Tensor) -> Tensor:
    """Shape `values` to broadcast along the first axis of `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1)) if values.dim() else values
