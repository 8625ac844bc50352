"""Reading any record of some uncompressed files by its number."""

import hashlib
import io
import mmap
import os
import warnings
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from torchport_compat.errors import TorchportError, TorchportWarning
from torchport_compat.files import atomic_path
from torchport_compat.records import framing, streams
from torchport_compat.records.errors import RecordError
from torchport_compat.records.files import RecordFile, read_up_to
from torchport_compat.records.framing import Offsets

_CACHE_FROM_BYTES = 2**22
_PIECE_BYTES = 2**21  # a larger buffer leaves the CPU's cache, and its pages are mapped anew


class RecordIndex:
    """The offset of every record, counted as if the files were one.

    Finding them takes one scan. For all but small files the result is kept in the user's cache
    folder, where other ranks and later runs find it, and where it takes no memory.

    Attributes:
        count: The number of records.
        size: The bytes of all files.
        firsts: The number of each file's first record.
    """

    def __init__(self, files: Sequence[RecordFile]) -> None:
        self.files = files
        self._starts = np.cumsum([0, *(file.stamp.size for file in files)])
        self.size = int(self._starts[-1])
        self._stored = (self.size >= _CACHE_FROM_BYTES and self._cached()) or self._in_memory()
        offsets = self._offsets()
        self.count = len(offsets) - 1
        self.firsts = offsets.searchsorted(self._starts[:-1])

    def read(self, numbers: Offsets) -> list[bytes]:
        """These records, with both checksums verified. Neighbours come in one read."""
        order = numbers.argsort(kind="stable")
        ascending, offsets = numbers[order], self._offsets()
        starts, ends = offsets[ascending], offsets[ascending + 1]
        owners = self._starts.searchsorted(starts, "right") - 1
        pieces, records = (ends - starts).cumsum() // _PIECE_BYTES, []
        breaks = (owners[1:] != owners[:-1]) | (pieces[1:] != pieces[:-1])
        for first, last in pairwise(_run_limits(breaks)):
            file, base = self.files[owners[first]], self._starts[owners[first]]
            records += _read_spans(file, starts[first:last] - base, ends[first:last] - base)
        if (ascending == numbers).all():
            return records
        shuffled = np.empty(len(records), object)
        shuffled[order] = np.fromiter(records, object, len(records))
        return list(shuffled)

    def _offsets(self) -> Offsets:
        if isinstance(self._stored, bytes):
            return np.frombuffer(self._stored, "<i8")
        try:
            with open(self._stored, "rb", 0) as file:  # anew each time, so that pages are let go
                return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), "<i8")
        except FileNotFoundError:  # the cache may be emptied at any time
            self._stored = self._cached() or self._in_memory()
            return self._offsets()

    def _in_memory(self) -> bytes:
        buffer = io.BytesIO()
        self._scan(buffer)
        return buffer.getvalue()

    def _cached(self) -> Path | None:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchport", "records")
        name = _digest([os.path.abspath(file.path) for file in self.files])
        path = folder.expanduser() / f"{name}-{_digest([file.stamp for file in self.files])}"
        if os.path.exists(path):
            return path
        try:
            with atomic_path(path) as partial, partial.open("wb") as stored:
                self._scan(stored)
            for outdated in set(path.parent.glob(f"{name}-*")) - {path}:
                outdated.unlink(missing_ok=True)
        except RecordError:
            raise
        except (OSError, TorchportError) as error:
            warnings.warn(
                f"The index of the records stays in memory, at 8 bytes for each: {error}. "
                "Set XDG_CACHE_HOME to a folder that can be written.",
                TorchportWarning,
                stacklevel=2,
            )
            return None
        return path

    def _scan(self, output: IO[bytes]) -> None:
        output.write(bytes(8))
        for file, base in zip(self.files, self._starts, strict=False):
            for ends in file.record_ends():
                output.write((ends + base).astype("<i8").tobytes())
            if file.has_changed():
                raise RecordError(f"{file.path} is still being written. Wait until it is whole.")


def _read_spans(file: RecordFile, starts: Offsets, ends: Offsets) -> list[bytes]:
    limits = _run_limits(starts[1:] != ends[:-1])
    runs = zip(starts[limits[:-1]].tolist(), ends[limits[1:] - 1].tolist(), strict=True)
    pieces = []
    with file.reading(), streams.open_stored(file.path) as stream:
        for start, end in runs:
            stream.seek(start)
            pieces.append(piece := read_up_to(stream, end - start))
            if len(piece) < end - start:
                raise file.damaged(start, "the file has been cut short since it was opened")
    buffer, offsets = b"".join(pieces), np.append(0, (ends - starts).cumsum())
    sound = framing.count_sound_headers(buffer, offsets)
    records = framing.sound_records(buffer, offsets[: sound + 1])
    if len(records) < len(starts):
        raise file.damaged(int(starts[len(records)]), "a record fails its checksum")
    return records


def _run_limits(breaks: NDArray[np.bool_]) -> Offsets:
    """Where each run starts and the last one ends, given whether one starts after each item."""
    return np.concatenate([[0], breaks.nonzero()[0] + 1, [len(breaks) + 1]])


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=12).hexdigest()
