"""Reading and writing TFRecord files from start to end."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO

import numpy as np

from torchport_compat.files import StrPath, atomic_path
from torchport_compat.paths import as_path, is_local
from torchport_compat.records import framing, streams
from torchport_compat.records.errors import RecordError
from torchport_compat.records.framing import HEADER_BYTES, Offsets

MAX_RECORD_BYTES = 2**31  # no protobuf message is larger

_SUFFIXES = tuple(f".tfrecord{s}{z}" for s in ("", "s") for z in ("", ".gz"))
_READ_BYTES = 2**18
_MOST_READ_BYTES = 2**24
_SKIP_FROM_BYTES = 2**13  # past records of this size, seeking is quicker than reading


class RecordFile:
    """One TFRecord file. Iterating gives its records, with both checksums verified.

    Attributes:
        path: The file's path or URL.
        compression: "", "GZIP" or "ZLIB". Unless it is given, the first bytes tell.
        stamp: The file's stored size and version.

    Example:
        >>> write_tfrecords("train.tfrecord", [b"first"], "GZIP")
        >>> file = RecordFile("train.tfrecord")
        >>> file.compression, list(file)
        ('GZIP', [b'first'])
    """

    def __init__(self, path: StrPath, compression: str | None = None) -> None:
        self.path = str(path)
        compression = streams.checked_compression(compression)
        with self.reading(), streams.open_stored(self.path) as file:
            self.stamp, start = streams.stamp(self.path), file.read(HEADER_BYTES)
        # An empty file holds no records, whatever its compression is said to be.
        self.compression = compression if start and compression is not None else _sniff(start)

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(self.batches())

    @property
    def can_seek(self) -> bool:
        """Whether reading records here and there is cheap."""
        return not self.compression and is_local(as_path(self.path))

    def has_changed(self) -> bool:
        with self.reading():
            return streams.stamp(self.path) != self.stamp

    def batches(self) -> Iterator[list[bytes]]:
        """The records in lists of any size. All before a damaged one come before the error."""
        for base, buffer, offsets in self._pieces(skip=False):
            records = framing.sound_records(buffer, offsets)
            yield records
            if len(records) < len(offsets) - 1:
                raise self.damaged(base + offsets[len(records)], "a record fails its checksum")

    def record_ends(self) -> Iterator[Offsets]:
        """The offset at which each record ends, in pieces. Only the lengths are verified."""
        return (base + offsets[1:] for base, _, offsets in self._pieces(skip=not self.compression))

    def is_framed(self) -> bool:
        """Whether the file starts as a TFRecord does."""
        try:
            with streams.open_stored(self.path) as file:
                stream = streams.decompressed(file, self.compression)
                return framing.framed_size(read_up_to(stream, HEADER_BYTES)) is not None
        except streams.DECOMPRESSION_ERRORS:
            return False

    def damaged(self, offset: int, problem: str) -> RecordError:
        remedy = "The records before it are undamaged. Copy or write the file again."
        if not offset:
            remedy = "Check that it is a whole TFRecord file, and any compression_type."
        of = f" of its {self.compression} contents" if self.compression else ""
        return RecordError(f"Cannot read {self.path} at offset {offset}{of}: {problem}. {remedy}")

    @contextmanager
    def reading(self, offset: int = 0) -> Iterator[None]:
        """Give the errors of the system and of zlib the file's name."""
        try:
            yield
        except streams.DECOMPRESSION_ERRORS as error:
            raise self.damaged(offset, f"it does not decompress ({error})") from error
        except OSError as error:
            raise RecordError(f"Cannot read {self.path}: {error.strerror or error}.") from error

    def _pieces(self, *, skip: bool) -> Iterator[tuple[int, bytes, Offsets]]:
        """Buffers of whole records, each with its offset in the file and theirs in it.

        With `skip`, the data of long records is left unread.
        """
        with self.reading():
            file = streams.open_stored(self.path)
        with file:
            stream = streams.decompressed(file, self.compression)
            base, buffer, least, most = 0, b"", HEADER_BYTES, _READ_BYTES
            while True:
                with self.reading(base):
                    buffer += read_up_to(stream, least - len(buffer), most)
                if len(buffer) < least:
                    if buffer:
                        raise self.damaged(base, "the file is cut short within a record")
                    return
                offsets = framing.find_records(buffer)
                yield base, buffer, offsets
                base, buffer = base + int(offsets[-1]), buffer[offsets[-1] :]
                least, most = self._next_size(base, buffer), _READ_BYTES
                if skip and least >= _SKIP_FROM_BYTES:
                    yield base, b"", np.array([0, least])
                    base, buffer, least, most = base + least, b"", HEADER_BYTES, HEADER_BYTES
                    stream.seek(base)

    def _next_size(self, offset: int, start: bytes) -> int:
        """How much of an incomplete record must be there before more can be known."""
        if len(start) < HEADER_BYTES:
            return HEADER_BYTES
        size = framing.framed_size(start)
        if size is None:
            raise self.damaged(offset, "a record's length fails its checksum")
        if not self.compression and offset + size > streams.stamp(self.path).size:
            raise self.damaged(offset, f"the file is cut short within a record of {size:,} bytes")
        if size > MAX_RECORD_BYTES:
            raise self.damaged(offset, f"a record of {size:,} bytes is over the limit of 2 GiB")
        return size


class TFRecordDataset:
    """The records of some TFRecord files, as bytes and in order. It can be iterated many times.

    Args:
        filenames: A path, URL or pattern, or a list of them. A pattern's files are sorted.
        compression_type: "", "GZIP" or "ZLIB". By default each file's first bytes tell.

    Raises:
        RecordError: If nothing matches, or, while iterating, where a file is cut or damaged.

    Example:
        >>> write_tfrecords("train.tfrecord", [b"first", b"second"])
        >>> list(TFRecordDataset("*.tfrecord"))
        [b'first', b'second']
    """

    def __init__(
        self, filenames: StrPath | Iterable[StrPath], compression_type: str | None = None
    ) -> None:
        self.files = [RecordFile(path, compression_type) for path in streams.find_files(filenames)]

    def __iter__(self) -> Iterator[bytes]:
        return chain.from_iterable(self.files)


def holds_records(pattern: str) -> bool:
    """Whether a path or pattern is meant as TFRecords: by its first file's start, or its name."""
    try:
        file = RecordFile(streams.find_files(pattern)[0])
        return file.is_framed() or file.path.endswith(_SUFFIXES)
    except RecordError:
        return pattern.endswith(_SUFFIXES)


def write_tfrecords(path: StrPath, records: Iterable[bytes], compression_type: str = "") -> None:
    """Write a TFRecord file, which appears only once it is whole.

    Args:
        path: The file to write.
        records: The records, such as results of `serialize_example`.
        compression_type: "", "GZIP" or "ZLIB".

    Example:
        >>> write_tfrecords("train.tfrecord", [b"first", b"second"], "GZIP")
        >>> len(list(TFRecordDataset("train.tfrecord")))
        2
    """
    compression = streams.checked_compression(compression_type)
    frames = map(framing.frame, records)
    with atomic_path(path) as partial, partial.open("wb") as file:
        if compression:
            compressor = streams.compressor(compression)
            file.writelines(map(compressor.compress, frames))
            file.write(compressor.flush())
        else:
            file.writelines(frames)


def read_up_to(stream: IO[bytes], least: int, ahead: int = 0) -> bytes:
    """Read `least` bytes, or fewer at the end, and up to `ahead` if they come in the same read.

    Memory grows only as bytes arrive, so a false length costs nothing.
    """
    pieces = []
    while least > 0 and (piece := stream.read(min(max(least, ahead), _MOST_READ_BYTES))):
        pieces.append(piece)
        least -= len(piece)
    return b"".join(pieces)


def _sniff(start: bytes) -> str:
    # Names mislead, and a record's length can look like a magic number. Its checksum cannot.
    if len(start) < 2 or framing.framed_size(start) is not None:
        return ""
    if start.startswith(b"\x1f\x8b"):
        return "GZIP"
    return "ZLIB" if start[0] & 0x8F == 8 and int.from_bytes(start[:2]) % 31 == 0 else ""
