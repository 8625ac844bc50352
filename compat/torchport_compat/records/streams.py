"""The bytes of a file of records, local or behind a URL, with its compression undone."""

import io
import os
import zlib
from collections.abc import Iterable
from typing import IO, Any, NamedTuple, cast

from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path, is_folder, matching_files, version
from torchport_compat.records.errors import RecordError

COMPRESSIONS = ("", "GZIP", "ZLIB")

DECOMPRESSION_ERRORS = (zlib.error, EOFError)

_PIECE_BYTES = 2**16


class Stamp(NamedTuple):
    """A file's size, and a text that changes whenever the file does."""

    size: int
    version: str


def find_files(paths: StrPath | Iterable[StrPath]) -> list[str]:
    """Expand patterns, each into its files in sorted order. A file's own name is no pattern."""
    patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not patterns:
        raise RecordError("The list of TFRecord files is empty. Check the pattern that made it.")
    return [path for pattern in patterns for path in _matches(pattern)]


def stamp(path: str) -> Stamp:
    file = as_path(path)
    return Stamp(file.stat().st_size, version(file))


def open_stored(path: str) -> IO[bytes]:
    """Open a file as it is stored. Local reads are unbuffered, so none takes more than it asks."""
    return as_path(path).open("rb", buffering=0)


def decompressed(file: IO[bytes], compression: str) -> IO[bytes]:
    """Read through `file`. A read may be short, so that all comes out that precedes any damage."""
    return cast("IO[bytes]", _Inflater(file, compression)) if compression else file


def checked_compression(compression: str | None) -> str | None:
    if compression is not None and str(compression).upper() not in COMPRESSIONS:
        raise ConfigError(f"compression_type must be '', 'GZIP' or 'ZLIB', not {compression!r}.")
    return None if compression is None else compression.upper()


def compressor(compression: str) -> Any:
    return zlib.compressobj(wbits=_window_bits(compression))


class _Inflater(io.RawIOBase):
    """Python has no file class for ZLIB, and its GzipFile drops what it has read at an error."""

    def __init__(self, file: IO[bytes], compression: str) -> None:
        self._file, self._bits = file, _window_bits(compression)
        self._stream = zlib.decompressobj(self._bits)

    def read(self, size: int = _PIECE_BYTES) -> bytes:
        while True:
            stream = self._stream
            stored = stream.unused_data if stream.eof else stream.unconsumed_tail
            stored = stored or self._file.read(_PIECE_BYTES)
            if stream.eof:
                if not stored:
                    return b""
                self._stream = stream = zlib.decompressobj(self._bits)  # files joined by `cat`
            if data := stream.decompress(stored, size):
                return data
            if not stored and not stream.eof:
                raise EOFError("the compressed data ends early")


def _window_bits(compression: str) -> int:
    return zlib.MAX_WBITS + (16 if compression == "GZIP" else 0)


def _matches(pattern: StrPath) -> list[str]:
    if found := matching_files(pattern):
        return list(map(str, found))
    if is_folder(folder := as_path(pattern)):
        example = str(folder / "train-*")
        raise RecordError(f"{pattern} is a folder. Give a pattern for its files: {example!r}.")
    raise RecordError(f"No file matches {pattern}. Check the path or the pattern.")
