"""Resizing images on TensorFlow 1's grid."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchport.nn.padding import Ints, per_axis
from torchport.nn.replacing import replaceable
from torchport_compat.errors import ConfigError


def resize(
    images: Tensor,
    size: Ints,
    mode: str = "bilinear",
    *,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    """Resize `[batch, channels, height, width]` as `tf.image.resize_images` does in TensorFlow 1.

    Output pixel `i` is read at `i * old / new`, a grid that `F.interpolate` does not offer.

    Args:
        images: The images. Bilinear resizing turns integers into floats.
        size: The new height and width.
        mode: "bilinear" or "nearest".
        align_corners: Read at `i * (old - 1) / (new - 1)`.
        half_pixel_centers: Read at `(i + 0.5) * old / new - 0.5`, as TensorFlow 2 does.
        memory_format: How the result lies in memory. On a CPU, `torch.channels_last` is faster.

    Returns:
        `[batch, channels, *size]`.

    Example:
        >>> resize(torch.tensor([[[[0.0, 1.0]]]]), (1, 4)).flatten().tolist()
        [0.0, 0.5, 1.0, 1.0]
    """
    _check(mode, align_corners, half_pixel_centers)
    sizes = per_axis(size, 2)
    if images.dim() != 4 or any(isinstance(new, int) and new < 1 for new in sizes):
        raise ConfigError(
            "Resizing needs [batch, channels, height, width] and a size of at least 1, but got "
            f"{list(images.shape)} and the size {size}."
        )
    if mode == "bilinear" and not images.is_floating_point():
        images = images.float()
    # XLA has no gradient of its own for torch's kernel, and would compute it on the CPU.
    if mode == "bilinear" and images.dtype == torch.float32 and images.device.type != "xla":
        images = interpolate(images, sizes, align_corners, half_pixel_centers)
    else:
        for axis in (3, 2):
            images = _resize_axis(
                images, axis, sizes[axis - 2], mode, align_corners, half_pixel_centers
            )
    return images.contiguous(memory_format=memory_format)


@replaceable
def interpolate(
    images: Tensor, size: Sequence[int], align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    """Bilinear resizing by torch's kernel, which rounds positions alike in float32."""
    if images.is_cpu:  # where the kernel is several times slower on any other layout
        images = images.contiguous(memory_format=torch.channels_last)
    if align_corners or half_pixel_centers:
        return F.interpolate(images, size, mode="bilinear", align_corners=align_corners)
    # With one more pixel before and after resizing, aligned corners give steps of old / new.
    padded, (height, width) = F.pad(images, (0, 1, 0, 1), mode="replicate"), size
    resized = F.interpolate(padded, (height + 1, width + 1), mode="bilinear", align_corners=True)
    return resized[..., :height, :width]


class Resize(nn.Upsample):
    """`resize` as a layer. It takes the arguments of `resize`, and this one.

    Args:
        scale_factor: The factor for the height and width. Give either this or `size`.

    Example:
        >>> Resize(scale_factor=2)(torch.zeros(1, 3, 4, 5)).shape
        torch.Size([1, 3, 8, 10])
    """

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "bilinear",
        align_corners: bool = False,
        *,
        half_pixel_centers: bool = False,
    ) -> None:
        _check(mode, align_corners, half_pixel_centers)
        if (size is None) == (scale_factor is None):
            raise ConfigError("Resize needs either size or scale_factor, and not both.")
        super().__init__(mode=mode, align_corners=align_corners)
        self.size = None if size is None else per_axis(size, 2)
        self.scale_factor = None if scale_factor is None else per_axis(scale_factor, 2)
        self.half_pixel_centers = half_pixel_centers

    def forward(self, input: Tensor) -> Tensor:
        size = self.size or [
            old * int(factor) if factor == int(factor) else torch.sym_int(old * factor)
            for old, factor in zip(input.shape[-2:], per_axis(self.scale_factor, 2), strict=True)
        ]
        return resize(
            input,
            size,
            self.mode,
            align_corners=bool(self.align_corners),
            half_pixel_centers=self.half_pixel_centers,
        )


def _resize_axis(
    images: Tensor, axis: int, new: int, mode: str, align_corners: bool, half_pixel_centers: bool
) -> Tensor:
    old = images.shape[axis]
    # Positions are rounded to float32 where TensorFlow rounds them: that decides ties.
    positions = torch.arange(new, dtype=torch.float32, device=images.device)
    lengths = (old - 1, torch.sym_max(new - 1, 1)) if align_corners else (old, new)
    scale = positions.new_full((), lengths[0]) / positions.new_full((), lengths[1])
    positions = (positions + 0.5 if half_pixel_centers else positions) * scale
    if mode == "nearest":
        nearest = (positions + 0.5 if align_corners else positions).long()
        return images.index_select(axis, nearest.clamp(max=old - 1))
    if half_pixel_centers:
        positions = (positions - 0.5).clamp(min=0)
    lower = positions.floor()
    before = images.index_select(axis, lower.long().clamp(max=old - 1))
    after = images.index_select(axis, (lower.long() + 1).clamp(max=old - 1))
    fraction = (positions - lower).to(images.dtype)
    return before + (after - before) * (fraction if axis == 3 else fraction[:, None])


def _check(mode: str, align_corners: bool, half_pixel_centers: bool) -> None:
    if mode not in ("bilinear", "nearest"):
        raise ConfigError(f"mode must be 'bilinear' or 'nearest', not {mode!r}.")
    if align_corners and half_pixel_centers:
        raise ConfigError("align_corners and half_pixel_centers are different grids. Choose one.")
