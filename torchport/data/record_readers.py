"""A rank's batches of unparsed records, by seeking where the files allow it or from a stream."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchport.data.sharding import Shard, shard_indices, shard_stream
from torchport.data.shuffling import Numbers, generator, shuffled_stream, shuffled_window
from torchport_compat.records import RecordFile
from torchport_compat.records.index import RecordIndex

_BUFFER_RECORDS = 2**14
_STREAM_BUFFER_BYTES, _WINDOW_BYTES, _READ_AHEAD_BYTES = 2**26, 2**23, 2**21
_BLOCKS_PER_WINDOW = 512
_OPEN_FILES = 16
_STREAMED = np.dtype([("record", object), ("file", np.int64), ("number", np.int64)])


class Batching(NamedTuple):
    """How records become batches. `buffer_size` is the number that a shuffle mixes at a time."""

    batch_size: int
    drop_last: bool
    buffer_size: int | None

    def count_batches(self, records: int) -> int:
        whole, rest = divmod(records, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)


class RecordBatch(NamedTuple):
    """Records, each with the index of its file and its number there."""

    records: list[bytes]
    files: Numbers
    numbers: Numbers


class SeekingReader:
    """Reads a rank's own records and no others, from any batch on."""

    can_seek = True

    def __init__(self, files: Sequence[RecordFile], batching: Batching) -> None:
        self._index, self._batching = RecordIndex(files), batching
        self.length = batching.count_batches(self._index.count)

    def shards(self, start: int, rank: int, world: int, seed: int | None) -> Iterator[Shard]:
        """With no seed, in the files' order."""
        index, size = self._index, self._batching.batch_size
        window, block = self._window_and_block(shuffled=seed is not None)

        @lru_cache(1)
        def window_at(number: int) -> Numbers:
            if seed is None:
                return np.arange(number * window, min((number + 1) * window, index.count))
            return shuffled_window(number, index.count, window, block, seed)

        def numbers_of(batch: int) -> Numbers:
            first, end = batch * size, min((batch + 1) * size, index.count)
            return np.concatenate(
                [
                    window_at(at)[max(first - at * window, 0) : end - at * window]
                    for at in range(first // window, (end - 1) // window + 1)
                ]
            )

        own = shard_indices(start, self.length, rank, world)
        for _, group in groupby(own, lambda each: each[0] * size // window):
            together = list(group)
            parts = [numbers_of(batch) for batch, *_ in together]
            numbers = np.concatenate(parts)
            records, files = index.read(numbers), index.firsts.searchsorted(numbers, "right") - 1
            whole: tuple[Any, ...] = (records, files, numbers - index.firsts[files])
            end = 0
            for shard, part in zip(together, parts, strict=True):
                rows = slice(end, end := end + len(part))
                yield Shard(RecordBatch(*(field[rows] for field in whole)), *shard[1:])

    def _window_and_block(self, *, shuffled: bool) -> tuple[int, int]:
        """How many records are read together, and how many of them are neighbours."""
        budget = _WINDOW_BYTES if shuffled else _READ_AHEAD_BYTES
        window = min(_BUFFER_RECORDS, budget * self._index.count // max(self._index.size, 1))
        if shuffled and self._batching.buffer_size:
            window = self._batching.buffer_size
        block = max(min(window, self._index.count) // _BLOCKS_PER_WINDOW, 1)
        return max(window // block, 1) * block, block


class StreamingReader:
    """For compressed and remote files. Every rank reads them whole, and keeps its own batches."""

    can_seek = False

    def __init__(self, files: Sequence[RecordFile], batching: Batching) -> None:
        self._files, self._batching = files, batching

    @cached_property
    def length(self) -> int:
        """The batches of an epoch. Finding them out takes one reading of the files."""
        records = sum(len(ends) for file in self._files for ends in file.record_ends())
        return self._batching.count_batches(records)

    def shards(self, start: int, rank: int, world: int, seed: int | None) -> Iterator[Shard]:
        """With no seed, in the files' order."""
        if seed is None:
            pieces = self._interleaved(range(len(self._files)), 1)
        else:
            order = generator(seed, "files").permutation(len(self._files)).tolist()
            given = self._batching.buffer_size
            most, size = (given, math.inf) if given else (_BUFFER_RECORDS, _STREAM_BUFFER_BYTES)
            pieces = shuffled_stream(self._interleaved(order, _OPEN_FILES), most, size, seed)
        for shard in shard_stream(self._batches(pieces), start, rank, world):
            rows = shard.batch
            batch = RecordBatch(rows["record"].tolist(), rows["file"], rows["number"])
            yield shard._replace(batch=batch)

    def _interleaved(self, order: Iterable[int], width: int) -> Iterator[NDArray[Any]]:
        waiting = map(self._pieces, order)
        reading = deque(islice(waiting, width))
        while reading:
            pieces = reading.popleft()
            if (piece := next(pieces, None)) is None:
                reading.extend(islice(waiting, 1))
            else:
                yield piece
                reading.append(pieces)

    def _pieces(self, file: int) -> Iterator[NDArray[Any]]:
        """Their sizes depend on the records alone, and not on how the reads happen to fall."""
        records, first, size = iter(self._files[file]), 0, 1
        while some := list(islice(records, size)):
            piece = np.empty(len(some), _STREAMED)
            piece["record"] = np.fromiter(some, object, len(some))
            piece["file"], piece["number"] = file, np.arange(first, first := first + len(some))
            yield piece
            size = min(256, 1 + _READ_AHEAD_BYTES * len(some) // (1 + sum(map(len, some))))

    def _batches(self, pieces: Iterable[NDArray[Any]]) -> Iterator[NDArray[Any]]:
        size, held, count = self._batching.batch_size, [], 0
        for piece in pieces:
            held.append(piece)
            count += len(piece)
            if count >= size:
                joined, whole = np.concatenate(held), count - count % size
                yield from (joined[first : first + size] for first in range(0, whole, size))
                held, count = [joined[whole:]], count - whole
        if count and not self._batching.drop_last:
            yield np.concatenate(held)
