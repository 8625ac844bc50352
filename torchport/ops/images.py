"""Resampling, boxes and colours, on `[batch, height, width, channels]`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchport.nn.replacing import replaceable
from torchport.ops.arithmetic import divide_no_nan

_CUBIC_TABLE_SIZE = 1024  # TensorFlow rounds each position to an entry of a table of weights


def resize_bicubic(
    x: Tensor, size: Sequence[int], align_corners: bool = False, half_pixel_centers: bool = False
) -> Tensor:
    """Resize images with TensorFlow's cubic kernels, on the grids of `torchport.nn.resize`.

    Args:
        x: `[batch, height, width, channels]`.
        size: The new height and width.
        align_corners: Whether the centres of the corner pixels stay in place.
        half_pixel_centers: Whether to sample as TensorFlow 2 does.

    Returns:
        The resized images, as floats.

    Example:
        >>> resize_bicubic(torch.ones(1, 4, 4, 3), (6, 8)).shape
        torch.Size([1, 6, 8, 3])
    """
    matrices = []
    for old, new in zip(x.shape[1:3], size, strict=True):
        at, scale = _grid(x, old, new, align_corners)
        at = (at + 0.5) * scale - 0.5 if half_pixel_centers else at * scale
        fraction = ((at - at.floor()) * _CUBIC_TABLE_SIZE).round() / _CUBIC_TABLE_SIZE
        offsets = torch.arange(-1, 3, device=x.device)
        far, taps = (fraction - offsets).abs(), at.floor().long() + offsets
        a = -0.5 if half_pixel_centers else -0.75
        inner, outer = ((a + 2) * far - a - 3) * far**2 + 1, (((far - 5) * far + 8) * far - 4) * a
        weights = torch.where(far <= 1, inner, outer)
        if half_pixel_centers:  # what falls outside is dropped, and not taken from the edge
            weights = weights * ((taps >= 0) & (taps < old))
            weights = weights / weights.sum(1, keepdim=True)
        matrices.append(weights.new_zeros(new, old).scatter_add(1, taps.clamp(0, old - 1), weights))
    return _resample(x, *matrices)


def resize_area(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """Resize images by averaging over the area that each new pixel covers.

    Args:
        x: `[batch, height, width, channels]`.
        size: The new height and width.
        align_corners: Whether the centres of the corner pixels stay in place.

    Returns:
        The resized images, as floats.

    Example:
        >>> resize_area(torch.arange(4.0).view(1, 2, 2, 1), (1, 1)).item()
        1.5
    """
    matrices = []
    for old, new in zip(x.shape[1:3], size, strict=True):
        at, scale = _grid(x, old, new, align_corners)
        starts = torch.arange(old, device=x.device).float()
        ends = torch.where(starts == old - 1, math.inf, starts + 1)  # the last pixel runs on
        overlap = torch.minimum((at + 1) * scale, ends) - torch.maximum(at * scale, starts)
        matrices.append(overlap.clamp(min=0) / scale)
    return _resample(x, *matrices)


def crop_and_resize(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    size: Sequence[int],
    mode: str = "bilinear",
    fill: float = 0.0,
) -> Tensor:
    """Cut boxes out of images and resize them, as `tf.image.crop_and_resize` does.

    Args:
        x: `[batch, height, width, channels]`.
        boxes: Rows of `[top, left, bottom, right]`, as fractions of the image.
        images: For each box, the index of its image.
        size: The height and width of each crop.
        mode: "bilinear" or "nearest".
        fill: The value for points outside the image.

    Returns:
        `[boxes, *size, channels]`.

    Example:
        >>> x, box = torch.arange(4.0).view(1, 2, 2, 1), torch.tensor([[0.0, 0.0, 0.0, 1.0]])
        >>> crop_and_resize(x, box, torch.tensor([0]), (1, 3)).flatten().tolist()
        [0.0, 0.5, 1.0]
    """
    grids = []
    for axis, new in enumerate(size):
        start, end, last = boxes[:, axis, None], boxes[:, axis + 2, None], x.shape[axis + 1] - 1
        if new > 1:
            steps = torch.arange(new, device=x.device)
            at = start * last + steps * ((end - start) * last / (new - 1))
        else:
            at = 0.5 * (start + end) * last
        at = at[:, None, :, None] if axis else at[:, :, None, None]
        inside, at = (at >= 0) & (at <= last), at.clamp(-1, last + 1)
        at = (at + 0.5).floor() if mode == "nearest" else at
        low, high = (edge.long().clamp(0, last)[..., 0] for edge in (at.floor(), at.ceil()))
        grids.append((inside, low, high, at - at.floor()))
    (within_rows, top, bottom, down), (within_columns, left, right, across) = grids
    x, index = x.float(), images.long()[:, None, None]
    upper = x[index, top, left].lerp(x[index, top, right], across)
    lower = x[index, bottom, left].lerp(x[index, bottom, right], across)
    return torch.where(within_rows & within_columns, upper.lerp(lower, down), fill)


@replaceable
def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: int, overlap: float, threshold: float = -math.inf
) -> Tensor:
    """Choose boxes in order of score, dropping those that overlap one already chosen.

    Args:
        boxes: Rows of `[y1, x1, y2, x2]`.
        scores: A score for each box.
        limit: The largest number of boxes to choose.
        overlap: The largest intersection over union that two chosen boxes may have.
        threshold: Only boxes with a higher score are considered.

    Returns:
        The int32 indices of the chosen boxes, best first.

    Example:
        >>> boxes = torch.tensor([[0.0, 0, 1, 1], [0, 0, 1, 1], [2, 2, 3, 3]])
        >>> non_max_suppression(boxes, torch.tensor([0.5, 0.9, 0.1]), 3, 0.5).tolist()
        [1, 2]
    """
    if len(boxes) != len(scores):
        raise ValueError(f"Each box needs one score, but there are {len(boxes)} and {len(scores)}.")
    low, high = boxes[:, :2].minimum(boxes[:, 2:]), boxes[:, :2].maximum(boxes[:, 2:])
    areas, order = (high - low).prod(1), scores.argsort(descending=True, stable=True)
    rest, chosen = order[scores[order] > threshold], [order[:0]]
    while len(rest) and len(chosen) <= limit:
        best, rest = rest[:1], rest[1:]
        sides = high[best].minimum(high[rest]) - low[best].maximum(low[rest])
        shared = sides.clamp(min=0).prod(1)
        rest = rest[divide_no_nan(shared, areas[best] + areas[rest] - shared) <= overlap]
        chosen.append(best)
    return torch.cat(chosen).int()


def rgb_to_hsv(x: Tensor) -> Tensor:
    """Convert colours from RGB to HSV.

    Args:
        x: Red, green and blue on the last axis, each from 0 to 1.

    Returns:
        Hue, saturation and value on the last axis, each from 0 to 1.

    Example:
        >>> rgb_to_hsv(torch.tensor([0.0, 1.0, 1.0])).tolist()
        [0.5, 1.0, 1.0]
    """
    (red, green, blue), value = x.unbind(-1), x.amax(-1)
    spread = value - x.amin(-1)
    sixths = torch.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    hue = divide_no_nan(torch.where(red == value, green - blue, sixths), 6 * spread) % 1
    return torch.stack([hue, divide_no_nan(spread, value.clamp(min=0)), value], -1)


def hsv_to_rgb(x: Tensor) -> Tensor:
    """The inverse of `rgb_to_hsv`.

    Args:
        x: Hue, saturation and value on the last axis, each from 0 to 1.

    Returns:
        Red, green and blue on the last axis.

    Example:
        >>> hsv_to_rgb(torch.tensor([0.5, 1.0, 1.0]))
        tensor([0., 1., 1.])
    """
    hue, saturation, value = x.split(1, -1)
    hue = 6 * hue
    pure = torch.cat([(hue - 3).abs() - 1, 2 - (hue - 2).abs(), 2 - (hue - 4).abs()], -1)
    return torch.mul(1 - saturation + saturation * pure.clamp(0, 1), value)


def adjust_colours(
    x: Tensor, hue: Tensor | float = 0, saturation: Tensor | float | None = None
) -> Tensor:
    """Shift the hue of RGB images, and scale their saturation.

    Args:
        x: Images with three channels on the last axis.
        hue: The shift, as a fraction of the colour circle.
        saturation: The factor for the saturation, if any.

    Returns:
        The adjusted RGB images.

    Example:
        >>> adjust_colours(torch.tensor([1.0, 0.0, 0.0]), hue=0.5)
        tensor([0., 1., 1.])
    """
    if isinstance(hue, Tensor) or hue:
        # A shift keeps each pixel's least and greatest channel, even if they are negative.
        least = x.amin(-1, keepdim=True)
        angle, strength, value = rgb_to_hsv(x - least).unbind(-1)
        x = hsv_to_rgb(torch.stack([(angle + hue) % 1, strength, value], -1)) + least
    if saturation is None:
        return x
    angle, strength, value = rgb_to_hsv(x).unbind(-1)
    return hsv_to_rgb(torch.stack([angle, (strength * saturation).clamp(0, 1), value], -1))


def _grid(x: Tensor, old: int, new: int, align_corners: bool) -> tuple[Tensor, Tensor]:
    """The new pixels' numbers as a column, and the size of one in old pixels."""
    at = torch.arange(new, dtype=torch.float32, device=x.device)[:, None]
    ends = int(align_corners and new > 1)
    return at, at.new_full((), old - ends) / at.new_full((), new - ends)


def _resample(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (rows @ x.float().movedim(-1, 1) @ columns.T).movedim(1, -1)
