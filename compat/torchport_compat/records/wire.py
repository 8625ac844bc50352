"""Decoding a whole batch of `Example` records at once, with one NumPy cursor for each.

Going through protobuf's classes costs several Python calls per feature and record, and is three
times slower than tf.data. This reads only the layout that protobuf itself writes, and checks all
that it reads. A batch in any other layout is first written anew by protobuf: see `decode`.
"""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from torchport_compat.errors import ConfigError
from torchport_compat.records.features import Ragged
from torchport_compat.records.framing import Offsets, at_any_byte
from torchport_compat.records.messages import canonical

# The tags of length-delimited fields 1, 2 and 3.
_FIRST, _SECOND, _THIRD = 0x0A, 0x12, 0x1A
KIND_TAGS = {"string": _FIRST, "float32": _SECOND, "int64": _THIRD}

_PADDING = bytes(16)  # lets a cursor read a tag and a length before its bounds are checked
_LONG_SPAN = 64  # from this many bytes on, slicing is quicker than indexing each one
_FEW_CURSORS = 24  # up to this many, Python moves each sooner than NumPy moves them all

_Result = TypeVar("_Result")


class _Irregular(Exception):
    """The batch is not in protobuf's own layout. It may still be valid."""


class Spans(NamedTuple):
    """Stretches of a batch's buffer. One that is absent starts and ends at 0."""

    starts: Offsets
    ends: Offsets

    def take(self, index: Any) -> "Spans":
        return Spans(self.starts[index], self.ends[index])


class Entries(NamedTuple):
    """The entries of one map in each record. A record's later entries come later."""

    records: Offsets
    keys: Spans
    values: Spans


def decode(records: Sequence[bytes], read: Callable[["Batch"], _Result]) -> _Result:
    """Call `read` on the records, and again on protobuf's rewriting of them if it has to be."""
    try:
        return read(Batch(records))
    except _Irregular:
        return read(Batch([canonical(record, index) for index, record in enumerate(records)]))


class Batch:
    """Records joined into one buffer.

    Attributes:
        size: The number of records.
        features: Each record's `Features` message.
        feature_lists: Each record's `FeatureLists` message.
    """

    def __init__(self, records: Sequence[bytes]) -> None:
        try:
            self._buffer = b"".join([*records, _PADDING])
        except TypeError as error:
            raise ConfigError(f"Records must be a list of bytes: {error}.") from error
        self._bytes = np.frombuffer(self._buffer, np.uint8)
        self._following = self._bytes[1:]
        self.size = len(records)
        sizes = np.fromiter(map(len, records), np.int64, self.size)
        ends = sizes.cumsum()
        self.features = self._optional(ends - sizes, ends, _FIRST)
        rest = self.features.ends
        self.feature_lists = Spans(rest, ends)
        if (rest != ends).any():
            self.feature_lists = self._optional(rest, ends, _SECOND)
            _require(self.feature_lists.ends == ends)

    def entries(self, maps: Spans) -> Entries:
        """Split `features` or `feature_lists` into keys and values."""
        records, entries = self._repeated(maps)
        keys = self._field(entries.starts)
        _require((self._bytes[entries.starts] == _FIRST) & (keys.ends < entries.ends))
        values = self._field(keys.ends)
        _require((self._bytes[keys.ends] == _SECOND) & (values.ends == entries.ends))
        return Entries(records, keys, values)

    def look_up(self, maps: Spans, names: Sequence[str]) -> Spans:
        """Each name's value in each record, as spans of shape `[names, records]`."""
        records, keys, values = self.entries(maps)
        key_sizes = keys.ends - keys.starts
        by_size: dict[int, list[tuple[bytes, int]]] = {}
        for row, name in enumerate(map(str.encode, names)):
            by_size.setdefault(len(name), []).append((name, row))
        rows = np.full(len(records), len(names))  # a last row takes the keys that nobody wants
        for size, wanted in by_size.items():
            (chosen,) = (key_sizes == size).nonzero()
            if size:
                wanted.sort()
                known = np.array([name for name, _ in wanted], f"S{size}")
                found = at_any_byte(self._buffer, f"S{size}")[keys.starts[chosen]]
                nearest = known[:-1].searchsorted(found)
                own_rows = np.array([row for _, row in wanted])[nearest]
                rows[chosen] = np.where(known[nearest] == found, own_rows, len(names))
            else:
                rows[chosen] = wanted[0][1]
        table = np.zeros((2, len(names) + 1, self.size), np.int64)
        cells = rows * self.size + records
        table[0].ravel()[cells], table[1].ravel()[cells] = values  # of repeated keys, the last wins
        return Spans(table[0, :-1], table[1, :-1])

    def items(self, lists: Spans) -> tuple[Offsets, Spans]:
        """The number of items in each `FeatureList` or `BytesList`, and the items in order."""
        owners, items = self._repeated(lists)
        counts = np.bincount(owners, minlength=len(lists.starts))
        if counts.max(initial=0) > 1:
            items = items.take(owners.argsort(kind="stable"))
        return counts, items

    def kinds(self, features: Spans) -> tuple[NDArray[np.uint8], Spans]:
        """Each `Feature`'s tag from `KIND_TAGS`, or 0 if it has no type, and its list."""
        tags, lists = self._sole_field(features)
        _require((tags == _FIRST) | (tags == _SECOND) | (tags == _THIRD) | (tags == 0))
        return tags, lists

    def values(self, lists: Spans, dtype: str) -> Ragged:
        """The values in lists of one type."""
        if dtype == "string":
            counts, items = self.items(lists)
            return Ragged(counts, np.fromiter(self.slices(items), object, len(items.starts)))
        tags, packed = self._sole_field(lists)
        _require((tags == _FIRST) | (tags == 0))
        sizes = packed.ends - packed.starts
        if dtype == "int64":
            return _varints(self._gather(packed, sizes, "u1"), sizes)
        _require(sizes & 3 == 0)
        return Ragged(sizes >> 2, self._gather(packed, sizes >> 2, "<f4"))

    def slices(self, spans: Spans) -> list[bytes]:
        buffer, starts, ends = self._buffer, spans.starts.tolist(), spans.ends.tolist()
        return [buffer[start:end] for start, end in zip(starts, ends, strict=True)]

    def _field(self, starts: Offsets) -> Spans:
        """The contents of the length-delimited fields that start there."""
        sizes = self._following[starts].astype(np.int64)
        contents = starts + 2
        (long,) = (sizes > 0x7F).nonzero()
        shift = 7
        while len(long):
            if shift > 28:
                raise _Irregular
            at = contents[long]
            more = self._bytes[at].astype(np.int64)
            sizes[long] += (more - 1) << shift  # the 1 clears the byte before of its high bit
            contents[long] = at + 1
            long, shift = long[more > 0x7F], shift + 7
        return Spans(contents, contents + sizes)

    def _field_where(self, present: NDArray[np.bool_], starts: Offsets) -> Spans:
        """As `_field`, with an empty span wherever there is none."""
        if present.all():
            return self._field(starts)
        spans = Spans(starts.copy(), starts.copy())
        spans.starts[present], spans.ends[present] = self._field(starts[present])
        return spans

    def _optional(self, starts: Offsets, limits: Offsets, tag: int) -> Spans:
        spans = self._field_where((starts < limits) & (self._bytes[starts] == tag), starts)
        _require(spans.ends <= limits)
        return spans

    def _sole_field(self, messages: Spans) -> tuple[NDArray[np.uint8], Spans]:
        """The tag and contents of the field that fills each message; 0 for an empty message."""
        present = messages.starts < messages.ends
        tags = self._bytes[messages.starts] * present
        spans = self._field_where(present, messages.starts)
        _require((spans.ends == messages.ends) & ((tags != 0) == present))
        return tags, spans

    def _repeated(self, messages: Spans) -> tuple[Offsets, Spans]:
        """Every field 1 of the messages, with its message's number. Each message's are in order."""
        cursors, limits = messages
        owners, found = np.arange(len(cursors)), []
        while True:
            room = limits - cursors
            if (least := room.min(initial=1)) < 0:
                raise _Irregular
            if not least:
                (active,) = room.nonzero()
                owners, cursors, limits = owners[active], cursors[active], limits[active]
            if len(owners) <= _FEW_CURSORS:
                break
            starts, ends = self._field(cursors)
            found.append((owners, cursors, starts, ends))
            cursors = ends
        if len(owners) or not found:
            found.append(self._one_by_one(owners, Spans(cursors, limits)))
        owners, tags_at, starts, ends = (
            found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        )
        _require(self._bytes[tags_at] == _FIRST)
        return owners, Spans(starts, ends)

    def _one_by_one(self, owners: Offsets, messages: Spans) -> tuple[Any, Any, Any, Any]:
        """The owner, the tag's place, the start and the end of each field of a few messages."""
        buffer, places, totals = self._buffer, array("q"), []
        for at, limit in zip(messages.starts.tolist(), messages.ends.tolist(), strict=True):
            while at < limit:
                places.append(at)
                size, at, shift = (byte := buffer[at + 1]), at + 2, 7
                while byte > 0x7F and shift <= 28:
                    size += ((byte := buffer[at]) - 1) << shift
                    at, shift = at + 1, shift + 7
                at += size
            if at != limit:
                raise _Irregular
            totals.append(len(places))
        tags_at = np.frombuffer(places, np.int64)
        return owners.repeat(_steps(np.array(totals, np.int64))), tags_at, *self._field(tags_at)

    def _gather(self, spans: Spans, counts: Offsets, dtype: str) -> NDArray[Any]:
        """The `counts` numbers that fill each span."""
        width, total = np.dtype(dtype).itemsize, int(counts.sum())
        if total * width > _LONG_SPAN * len(counts):
            return np.frombuffer(bytearray().join(self.slices(spans)), dtype)
        firsts = spans.starts - (counts.cumsum() - counts) * width
        at = firsts.repeat(counts) + np.arange(0, total * width, width)
        gathered: NDArray[Any] = at_any_byte(self._buffer, dtype)[at]
        return gathered


def _varints(data: NDArray[np.uint8], sizes: Offsets) -> Ragged:
    """Decode the base-128 integers of lists that take `sizes` bytes each."""
    (lasts,) = (data < 0x80).nonzero()
    if len(lasts) == len(data):
        return Ragged(sizes, data.astype(np.int64))
    list_ends = sizes.cumsum()
    _require(data[list_ends[sizes > 0] - 1] < 0x80)
    widths = _steps(lasts + 1)
    _require(widths <= 10)
    values = data[lasts].astype(np.int64)
    longer, back = (widths > 1).nonzero()[0], 1
    while len(longer):
        values[longer] = values[longer] << 7 | data[lasts[longer] - back] & 0x7F
        back += 1
        longer = longer[widths[longer] > back]
    return Ragged(_steps(lasts.searchsorted(list_ends)), values)


def _steps(totals: Offsets) -> Offsets:
    """Undo a `cumsum`. `np.diff` with `prepend` takes ten times as long."""
    steps = totals.copy()
    steps[1:] -= totals[:-1]
    return steps


def _require(conditions: NDArray[np.bool_]) -> None:
    if not conditions.all():
        raise _Irregular
