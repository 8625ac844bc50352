"""Writing TensorFlow's tables with sound checksums around any content, to reach the parsers."""

from collections.abc import Iterable

import cramjam
import google_crc32c

from torchport_compat.checkpoint.locate import TABLE_MAGIC
from torchport_compat.checkpoint.table import masked

PLAIN, SNAPPY = 0, 1


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def checksum(data: bytes) -> int:
    return masked(google_crc32c.value(data))


def block(records: Iterable[tuple[bytes, bytes]]) -> bytes:
    body = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in records)
    return body + (0).to_bytes(4, "little") + (1).to_bytes(4, "little")


def snappy(data: bytes) -> bytes:
    return bytes(cramjam.snappy.compress_raw(data))


def sealed(data: bytes, compression: int = PLAIN) -> bytes:
    data += bytes([compression])
    return data + checksum(data).to_bytes(4, "little")


def table(data: bytes, compression: int = PLAIN, *, claimed_size: int | None = None) -> bytes:
    """A table whose one data block is `data`, taken as it is."""
    body = sealed(data, compression)
    index = block([(b"\xff" * 4, varint(0) + varint(claimed_size or len(data)))])
    handles = varint(0) + varint(0) + varint(len(body)) + varint(len(index))
    return body + sealed(index) + handles.ljust(40, b"\0") + TABLE_MAGIC
