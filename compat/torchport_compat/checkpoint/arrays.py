"""Building NumPy arrays from what the parsers find."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchport_compat.checkpoint.damage import Damage
from torchport_compat.checkpoint.dtypes import DTYPES
from torchport_compat.checkpoint.slices import Region, check_volume
from torchport_compat.checkpoint.tensor_info import TensorInfo


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """The NumPy type for one of TensorFlow's."""
    spelling = str(DTYPES[name].numpy)
    if spelling not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  # teaches NumPy the names of bfloat16 and the 8-bit floats
    return np.dtype(spelling)


def from_chunks(chunks: Iterable[bytes], info: TensorInfo) -> NDArray[Any]:
    """A new array, from pieces that together hold exactly its bytes."""
    array = np.empty(info.shape, numpy_dtype(info.dtype))
    flat, position = array.reshape(-1).view(np.uint8).data, 0
    for chunk in chunks:
        flat[position : position + len(chunk)] = chunk
        position += len(chunk)
    return array


def from_strings(strings: Sequence[bytes], shape: tuple[int, ...]) -> NDArray[Any]:
    """An object array of `bytes`. NumPy's own string types would drop trailing zero bytes."""
    return np.fromiter(strings, object, len(strings)).reshape(shape)


def check_tiling(regions: Sequence[Region], shape: tuple[int, ...]) -> None:
    """Raise unless the regions cover every element exactly once.

    Call it only once the files are known to hold that many elements: it may take a byte for each.
    """
    check_volume(regions, shape)
    if 0 in shape:
        return
    # Cut each axis wherever some part begins or ends, and mark the cells of that coarse grid.
    cuts = []
    for axis, size in enumerate(shape):
        edges = {edge for region in regions for edge in (region[axis].start, region[axis].stop)}
        cuts.append({edge: cell for cell, edge in enumerate(sorted(edges | {0, size}))})
    marked = np.zeros([len(cells) - 1 for cells in cuts], bool)
    for region in regions:
        index = [slice(cut[at.start], cut[at.stop]) for cut, at in zip(cuts, region, strict=True)]
        marked[tuple(index)] = True
    if not marked.all():
        raise Damage("its parts overlap")


def assemble(
    info: TensorInfo, regions: Sequence[Region], parts: Iterable[NDArray[Any]]
) -> NDArray[Any]:
    """Put a partitioned variable back together, holding one part at a time."""
    check_tiling(regions, info.shape)
    whole = np.empty(info.shape, numpy_dtype(info.dtype))
    for region, part in zip(regions, parts, strict=True):
        whole[region or ...] = part
    return whole
