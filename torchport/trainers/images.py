"""Batches of images as one picture."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from torchport_compat.errors import ConfigError
from torchport_compat.files import atomic_path

_CHANNEL_COUNTS = (1, 3, 4)


def image_grid(name: str, images: Any) -> NDArray[np.uint8]:
    """Tile a batch into a square, as `[height, width, 3 or 4]`.

    Values run from -1 to 1, or are `uint8`. A batch is `[N, C, H, W]` or `[N, H, W]`. It is taken
    as `[N, H, W, C]` if only the last axis has a size that colours have.
    """
    batch = torch.as_tensor(images).detach().cpu()
    if batch.ndim not in (3, 4) or not batch.numel():
        raise ConfigError(
            f"img_ops[{name!r}] must be a batch of images, [N, C, H, W] or [N, H, W], but has the "
            f"shape {list(batch.shape)}. Reshape it."
        )
    if batch.ndim == 3:
        batch = batch[..., None]
    elif batch.shape[1] in _CHANNEL_COUNTS or batch.shape[3] not in _CHANNEL_COUNTS:
        batch = batch.permute(0, 2, 3, 1)
    if batch.dtype != torch.uint8:
        batch = ((batch.float().nan_to_num(-1) + 1) * 127.5).clamp(0, 255).byte()

    count, height, width, channels = batch.shape
    side = math.ceil(math.sqrt(count))
    tiles = batch.new_zeros(side * side, height, width, 4 if channels == 4 else 3)
    shown = tiles.shape[3] if channels == 1 else min(channels, tiles.shape[3])
    tiles[:count, ..., :shown] = batch[..., :shown]
    grid = tiles.unflatten(0, (side, side)).transpose(1, 2)
    return np.asarray(grid.reshape(side * height, side * width, -1).numpy())


def write_grid(grid: NDArray[np.uint8], folder: Path, name: str, step: int) -> None:
    """Write `<name>_<step>.png`."""
    stem = re.sub(r"[^\w -]", "_", name)[:200]
    with atomic_path(folder / f"{stem}_{step:07}.png", sync=False) as partial:
        Image.fromarray(grid).save(partial, format="PNG")
