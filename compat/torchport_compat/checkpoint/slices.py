"""The parts of a partitioned variable: their keys in a table, and where each one belongs."""

import math
from collections.abc import Sequence
from typing import Any

from torchport_compat.checkpoint.damage import Damage

Extents = tuple[tuple[int, int], ...]  # a start and a length for each axis
Region = tuple[slice, ...]

_WHOLE_AXIS = -1


def extents_of(message: Any) -> Extents:
    """The extents of a `Slice` message."""
    return tuple(
        (extent.start, extent.length if extent.HasField("length") else _WHOLE_AXIS)
        for extent in message.extent
    )


def region_of(extents: Extents, shape: tuple[int, ...]) -> Region:
    """The index that selects a part from the whole tensor."""
    if len(extents) != len(shape):
        raise Damage("a part has another rank than the whole")
    region = []
    for (start, length), size in zip(extents, shape, strict=True):
        stop = size if length == _WHOLE_AXIS else start + length
        if not 0 <= start <= stop <= size:
            raise Damage("a part lies outside the whole")
        region.append(slice(start, stop))
    return tuple(region)


def shape_of(region: Region) -> tuple[int, ...]:
    """The shape of the part that `region` selects."""
    return tuple(axis.stop - axis.start for axis in region)


def check_volume(regions: Sequence[Region], shape: tuple[int, ...]) -> None:
    """Raise unless the parts together have as many elements as the whole."""
    covered, total = sum(math.prod(shape_of(region)) for region in regions), math.prod(shape)
    if covered != total:
        raise Damage(f"its parts hold {covered:,} of its {total:,} elements")


def slice_key(name: bytes, extents: Extents) -> bytes:
    """The key of a part, in TensorFlow's "ordered code". It starts with a zero byte."""
    escaped = b"\xff\x00".join(part.replace(b"\x00", b"\x00\xff") for part in name.split(b"\xff"))
    rank = bytes([1, len(extents)]) if extents else b"\x00"
    bounds = b"".join(_signed(number) for extent in extents for number in extent)
    return b"\x00" + escaped + b"\x00\x01" + rank + bounds


def _signed(number: int) -> bytes:
    # Big-endian two's complement in n bytes, with the top n bits flipped to give the length.
    length = max(number, ~number).bit_length() // 7 + 1
    marker = ((1 << length) - 1) << 7 * length
    return (number % (1 << 8 * length) ^ marker).to_bytes(length, "big")
