"""The sorted table, LevelDB's file format, that holds a bundle's index and a V1 checkpoint.

A table is a run of data blocks, an index block that says where each lies, and a footer that says
where the index block lies. Each block ends with a compression byte and a CRC-32C.
"""

from bisect import bisect_left
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from torchport_compat.checkpoint import limits
from torchport_compat.checkpoint.damage import Damage, Unsupported
from torchport_compat.checkpoint.locate import TABLE_MAGIC

_FOOTER_BYTES = 48
_TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1
_SNAPPY_MAX_EXPANSION = 22  # its densest element writes 64 bytes with 3


def masked(crc: int) -> int:
    """A CRC as TensorFlow stores it: rotated and offset."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Decode the base-128 integer at `position`, and return it with the position after it."""
    value = shift = 0
    for byte in data[position : position + 10]:
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise Damage("a length field is malformed")


class TableFile:
    """One table file. Only its index block is read on opening."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._size = path.stat().st_size
        if self._size < _FOOTER_BYTES:
            raise Damage(f"it is cut short, at {self._size} bytes")
        footer = self._bytes(self._size - _FOOTER_BYTES, _FOOTER_BYTES)
        if not footer.endswith(TABLE_MAGIC):
            raise Damage("its footer is missing, so it is cut short or is not a checkpoint")
        _, _, after_metaindex = _handle(footer, 0)
        offset, size, _ = _handle(footer, after_metaindex)
        self._last_keys: list[bytes] = []
        self._blocks: list[tuple[int, int]] = []
        self._cached: tuple[int, dict[bytes, bytes]] = (-1, {})
        end = 0
        for key, value in _bounded(_records(self._block(offset, size, limits.MAX_INDEX_BYTES))):
            start, length, _ = _handle(value, 0)
            if start < end:
                raise Damage("its blocks overlap")
            end = start + length + _TRAILER_BYTES
            self._last_keys.append(key)
            self._blocks.append((start, length))

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        """Every record, in order, of a table that is no larger than an index may be."""
        blocks = (self._block(*handle, limits.MAX_INDEX_BYTES) for handle in self._blocks)
        return _bounded(record for block in blocks for record in _records(block))

    def get(self, key: bytes) -> bytes | None:
        """The value stored under `key`, or None."""
        number = bisect_left(self._last_keys, key)
        if number == len(self._blocks):
            return None
        cached_number, records = self._cached
        if cached_number != number:
            block = self._block(*self._blocks[number], limits.MAX_BLOCK_BYTES)
            records = dict(_bounded(_records(block), count_values=False))
            self._cached = (number, records)
        return records.get(key)

    def _bytes(self, offset: int, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(offset)
            data = file.read(size)
        if len(data) != size:
            raise Damage("it is cut short")
        return data

    def _block(self, offset: int, size: int, limit: int) -> bytes:
        if offset + size + _TRAILER_BYTES > self._size:
            raise Damage(f"a block of {size:,} bytes at byte {offset:,} lies past the file's end")
        _check_block_size(size, limit)
        data, trailer = self._bytes(offset, size), self._bytes(offset + size, _TRAILER_BYTES)
        crc = google_crc32c.extend(google_crc32c.value(data), trailer[:1])
        if masked(crc) != int.from_bytes(trailer[1:], "little"):
            raise Damage(f"the block at byte {offset:,} fails its checksum")
        if trailer[0] == _PLAIN:
            return data
        if trailer[0] == _SNAPPY:
            return _decompress(data, limit)
        raise Unsupported(f"a block uses compression method {trailer[0]}, which is not known")


def _handle(data: bytes, position: int) -> tuple[int, int, int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return offset, size, position


def _check_block_size(size: int, limit: int) -> None:
    if size > limit:
        raise Unsupported(f"a block of {size:,} bytes is over the limit of {limit:,}")


def _decompress(data: bytes, limit: int) -> bytes:
    import cramjam

    size, _ = read_varint(data, 0)
    _check_block_size(size, limit)
    if size > _SNAPPY_MAX_EXPANSION * len(data):
        raise Damage(f"a Snappy block of {len(data):,} bytes claims to hold {size:,}")
    try:
        return bytes(cramjam.snappy.decompress_raw(data))
    except cramjam.DecompressionError as error:
        raise Damage("a Snappy block is malformed") from error


def _records(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Decode a block. Each key is stored as what it adds to a prefix of the key before it."""
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # restart points follow
    if end < 0:
        raise Damage("a block is malformed")
    key, position = b"", 0
    while position < end:
        shared, added, length = block[position : position + 3]
        if shared | added | length < 0x80:  # nearly always, each takes one byte
            position += 3
        else:
            shared, position = read_varint(block, position)
            added, position = read_varint(block, position)
            length, position = read_varint(block, position)
        value_start = position + added
        if shared > len(key) or value_start + length > end:
            raise Damage("a record's length lies outside its block")
        key = key[:shared] + block[position:value_start]
        position = value_start + length
        yield key, block[value_start:position]


def _bounded(
    records: Iterator[tuple[bytes, bytes]], *, count_values: bool = True
) -> Iterator[tuple[bytes, bytes]]:
    """Pass records on while they are in order and within the limits."""
    previous, total = None, 0
    for count, (key, value) in enumerate(records):
        if previous is not None and key <= previous:
            raise Damage("its names are repeated or out of order")
        if len(key) > limits.MAX_NAME_BYTES:
            raise Unsupported(f"a name is over the limit of {limits.MAX_NAME_BYTES:,} bytes")
        if count > limits.MAX_TENSORS:
            raise Unsupported(f"it is over the limit of {limits.MAX_TENSORS:,} tensors")
        previous, total = key, total + len(key) + count_values * len(value)
        if total > limits.MAX_INDEX_BYTES:
            raise Unsupported(f"its index is over the limit of {limits.MAX_INDEX_BYTES:,} bytes")
        yield key, value
