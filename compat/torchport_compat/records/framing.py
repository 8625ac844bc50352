"""The frame around each record: a length, its checksum, the data and the data's checksum."""

import struct
from functools import cache
from typing import Any

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from torchport_compat.checkpoint.table import masked

HEADER_BYTES = 12
FOOTER_BYTES = 4
FRAME_BYTES = HEADER_BYTES + FOOTER_BYTES

Offsets = NDArray[np.int64]

_HEADER = struct.Struct("<QI")
_LENGTH = struct.Struct("<Q")


def frame(data: bytes) -> bytes:
    """Wrap one record as a TFRecord file stores it.

    Args:
        data: The record.

    Returns:
        Its length, the length's checksum, the data, and the data's checksum.

    Example:
        >>> len(frame(b"abc"))
        19
    """
    parts = _LENGTH.pack(len(data)), data
    return b"".join(part + struct.pack("<I", masked(google_crc32c.value(part))) for part in parts)


def framed_size(header: bytes) -> int | None:
    """The stored size of the record that starts with `header`; None if that fails its checksum."""
    if len(header) < HEADER_BYTES:
        return None
    length, checksum = _HEADER.unpack_from(header)
    return length + FRAME_BYTES if masked(google_crc32c.value(header[:8])) == checksum else None


def find_records(buffer: bytes) -> Offsets:
    """Where each whole record at the buffer's start begins, and where the last one ends.

    The search stops at a record that is incomplete or whose length fails its checksum.
    """
    found, position, size, length_at = [0], 0, len(buffer), _LENGTH.unpack_from
    while position + FRAME_BYTES <= size:
        position += length_at(buffer, position)[0] + FRAME_BYTES
        if position > size:
            break
        found.append(position)
    offsets = np.array(found, np.int64)
    return offsets[: count_sound_headers(buffer, offsets) + 1]


def count_sound_headers(buffer: bytes, offsets: Offsets) -> int:
    """How many of the first records have a true length, which leads to the next offset."""
    starts = offsets[:-1]
    lengths = at_any_byte(buffer, "<i8")[starts]
    terms = _length_terms()[np.arange(8), lengths.view(np.uint8).reshape(-1, 8)]
    is_sound = _match(np.bitwise_xor.reduce(terms, 1), buffer, starts + 8)
    return _leading(is_sound & (lengths + FRAME_BYTES == offsets[1:] - starts))


def sound_records(buffer: bytes, offsets: Offsets) -> list[bytes]:
    """The data of the records between the offsets, up to the first that fails its checksum."""
    ends = offsets[1:] - FOOTER_BYTES
    starts = (offsets[:-1] + HEADER_BYTES).tolist()
    records = [buffer[start:end] for start, end in zip(starts, ends.tolist(), strict=True)]
    checksums = np.fromiter(map(google_crc32c.value, records), np.uint32, len(records))
    del records[_leading(_match(checksums, buffer, ends)) :]
    return records


def at_any_byte(buffer: bytes, dtype: str) -> NDArray[Any]:
    """A view whose element `i` is the value that starts at byte `i`."""
    count = max(len(buffer) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray((count,), dtype, buffer, strides=(1,))


@cache
def _length_terms() -> NDArray[np.uint32]:
    """A term for each value of each byte of a length. Its CRC is the XOR of its eight terms."""
    lengths = (_LENGTH.pack(value << 8 * byte) for byte in range(8) for value in range(256))
    terms = np.fromiter(map(google_crc32c.value, lengths), np.uint32).reshape(8, 256)
    terms[0] ^= google_crc32c.value(bytes(8))  # each term holds this, and eight of them cancel
    return terms


def _match(checksums: Any, buffer: bytes, checksums_at: Offsets) -> NDArray[np.bool_]:
    matches: NDArray[np.bool_] = at_any_byte(buffer, "<u4")[checksums_at] == masked(checksums)
    return matches


def _leading(flags: NDArray[np.bool_]) -> int:
    return len(flags) if flags.all() else int(flags.argmin())
