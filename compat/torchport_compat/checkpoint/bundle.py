"""V2 checkpoints, or "tensor bundles": `prefix.index` and its `prefix.data-*` shards.

The index is a table from each name to a type, a shape, a place in a shard and a checksum. The
entry of a partitioned variable lists its parts, and each part has an entry of its own.
"""

import struct
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import accumulate, groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import google_crc32c

from torchport_compat.checkpoint import protos, slices
from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.damage import Damage, reading
from torchport_compat.checkpoint.dtypes import describe
from torchport_compat.checkpoint.keras_json import optimizer_settings, saved_model_config
from torchport_compat.checkpoint.locate import CheckpointSource
from torchport_compat.checkpoint.table import TableFile, masked, read_varint
from torchport_compat.checkpoint.tensor_info import TensorInfo, tensor_name
from torchport_compat.paths import with_ending

if TYPE_CHECKING:
    from numpy.typing import NDArray

_CHUNK_BYTES = 2**20  # stays in the processor's cache from the read to the checksum to the copy
_BLOCK_BYTES = 2**23  # enough rows for a transposing copy to fill whole cache lines
_BIG_ENDIAN = 1


class _Entry(NamedTuple):
    info: TensorInfo
    shard: int
    offset: int
    size: int
    crc: int
    parts: tuple[tuple[bytes, slices.Extents], ...]  # each with the name it is stored under


class BundleCheckpoint(Checkpoint):
    """A V2 checkpoint. It keeps no file open, so threads and forked processes can share it."""

    def __init__(self, source: CheckpointSource) -> None:
        super().__init__(source)
        self._index = source.files[0]
        self._keys: dict[str, bytes] = {}
        self._entries: dict[bytes, _Entry] = {}
        self._shard_sizes: dict[int, int] = {}
        with reading(self._index):
            records = TableFile(self._index).items()
            key, value = next(records, (None, b""))
            header = protos.parse(protos.BundleHeader, value)
            if key != b"":
                raise Damage("its header is missing")
            protos.check_version(header)
            self._shards: int = header.num_shards
            self._big_endian: bool = header.endianness == _BIG_ENDIAN
            self._add_entries(records)
        self._join_scattered_slots()

    def keras_config(self) -> dict[str, Any] | None:
        if self.graph_path is None or self.format != "savedmodel":
            return None
        return saved_model_config(self.graph_path.parent)

    def keras_optimizer(self) -> dict[str, Any]:
        return optimizer_settings((self.keras_config() or {}).get("training_config"))

    def stream(self, names: Iterable[str]) -> Iterator[bytes | memoryview]:
        for shard, run in groupby(names, self._plain_shard):
            if shard is None:
                yield from super().stream(run)
            else:
                entries = [(name, self._placed(name)) for name in run]
                yield from _checked_chunks(self._shard_path(shard), entries)

    def blocks(self, name: str) -> Iterator[tuple[slices.Region, "NDArray[Any]"]]:
        from torchport_compat.checkpoint import arrays

        info = self.info(name)
        is_plain = info.readable and describe(info.dtype).itemsize and not self._big_endian
        if not (is_plain and info.shape and info.nbytes > _BLOCK_BYTES):
            yield from super().blocks(name)
            return
        if self._entries[self._keys[name]].parts:
            regions, parts = self._parts(name)
            with reading(self._index, name):
                arrays.check_tiling(regions, info.shape)
        else:
            regions, parts = [tuple(slice(0, size) for size in info.shape)], [self._placed(name)]
        for (rows, *others), part in zip(regions, parts, strict=True):
            start, row = rows.start, TensorInfo(part.info.shape[1:], info.dtype)
            size = row.nbytes and row.nbytes * max(_BLOCK_BYTES // row.nbytes, 1)
            for chunk in _checked_chunks(self._shard_path(part.shard), [(name, part)], size):
                count = len(chunk) // row.nbytes
                block = arrays.from_chunks([chunk], TensorInfo((count, *row.shape), info.dtype))
                yield (slice(start, start + count), *others), block
                start += count

    def check_files(self) -> None:
        for name, key in self._keys.items():
            if self._entries[key].parts:
                self._parts(name)
            else:
                self._placed(name)
        with reading(self._index):
            self._check_total(self._entries.values())

    def _add_entries(self, records: Iterator[tuple[bytes, bytes]]) -> None:
        tensor_info = cache(protos.tensor_info)  # thousands of tensors share a few shapes
        for key, value in records:
            name = tensor_name(key)
            try:
                record = protos.parse(protos.BundleEntry, value)
                info = tensor_info(record.shape, record.dtype)
                if name in self._infos:
                    raise Damage("the name is repeated")
            except Damage:
                with reading(self._index, name):
                    raise
            parts = (
                tuple((key, slices.extents_of(s)) for s in record.slices) if record.slices else ()
            )
            place = record.shard_id, record.offset, record.size
            self._entries[key] = _Entry(info, *place, record.crc32c, parts)
            if not key.startswith(b"\x00"):  # those are the parts
                self._keys[name], self._infos[name] = key, info

    def _join_scattered_slots(self) -> None:
        """Gather each slot of a partitioned variable under the name of its first part.

        Inside a variable scope, TensorFlow 1 misnames the parts `w/t_0/Adam`, `w/t_1/Adam`...,
        each as if it were a whole tensor that had lost all its other parts.
        """
        partitioned = {name for name, key in self._keys.items() if self._entries[key].parts}
        firsts: dict[tuple[str, str, TensorInfo], bytes] = {}
        for name in sorted(partitioned):
            key = self._keys[name]
            entry = self._entries[key]
            stem, _, leaf = name.rpartition("/")
            if len(entry.parts) > 1 or not stem[-1:].isdigit() or stem in partitioned:
                continue
            while stem and stem not in partitioned:
                stem = stem.rpartition("/")[0]
            first = firsts.setdefault((stem, leaf, entry.info), key)
            if stem and first != key:
                joined = self._entries[first]
                self._entries[first] = joined._replace(parts=joined.parts + entry.parts)
                del self._keys[name], self._infos[name]

    def _read(self, name: str) -> "NDArray[Any]":
        from torchport_compat.checkpoint import arrays

        if not self._entries[self._keys[name]].parts:
            return self._array(name, self._placed(name))
        regions, parts = self._parts(name)
        with reading(self._index, name):
            return arrays.assemble(self.info(name), regions, (self._array(name, p) for p in parts))

    def _read_text(self, name: str) -> bytes:
        return self._strings(name, self._placed(name))[0]  # so that listing needs no NumPy

    def _plain_shard(self, name: str) -> int | None:
        """The shard that holds a tensor's bytes just as they are in memory, if there is one."""
        entry = self._entries[self._keys[name]]
        is_plain = entry.size and describe(entry.info.dtype).itemsize and not entry.parts
        return entry.shard if is_plain and not self._big_endian else None

    def _placed(self, name: str) -> _Entry:
        entry = self._entries[self._keys[name]]
        self._check_place(name, entry)
        return entry

    def _parts(self, name: str) -> tuple[list[slices.Region], list[_Entry]]:
        whole = self._entries[self._keys[name]]
        regions, parts = [], []
        with reading(self._index, name):
            for key, extents in whole.parts:
                region = slices.region_of(extents, whole.info.shape)
                part = self._entries.get(slices.slice_key(key, extents))
                if part is None or part.info != (slices.shape_of(region), whole.info.dtype):
                    raise Damage("one of its parts is missing or has the wrong shape")
                self._check_place(name, part)
                regions.append(region)
                parts.append(part)
            self._check_total(parts)
            slices.check_volume(regions, whole.info.shape)
        return regions, parts

    def _shard_path(self, shard: int) -> Path:
        return with_ending(self.path, f".data-{shard:05d}-of-{self._shards:05d}")

    def _check_place(self, name: str, entry: _Entry) -> None:
        """Make sure that the files hold what an entry claims, before any memory is set aside."""
        info, shard, offset, size = entry[:4]
        if info.dtype == "string":
            size_fits = size >= info.size
        else:
            size_fits = size == info.nbytes or not info.readable
        if not (size_fits and 0 <= shard < self._shards and offset >= 0 and size >= 0):
            with reading(self._index, name):
                raise Damage(
                    f"{size:,} bytes at byte {offset:,} of shard {shard} cannot hold "
                    f"{info.dtype} {list(info.shape)}"
                )
        if offset + size > self._shard_sizes.get(shard, -1):
            path = self._shard_path(shard)
            with reading(path, name):
                self._shard_sizes[shard] = length = path.stat().st_size
                if offset + size > length:
                    raise Damage(
                        f"the file is cut short: the tensor ends at byte {offset + size:,} "
                        f"and the file at {length:,}"
                    )

    def _check_total(self, entries: Iterable[_Entry]) -> None:
        if sum(entry.size for entry in entries) > sum(self._shard_sizes.values()):
            raise Damage("several entries claim the same bytes")

    def _array(self, name: str, entry: _Entry) -> "NDArray[Any]":
        from torchport_compat.checkpoint import arrays

        if entry.info.dtype == "string":
            return arrays.from_strings(self._strings(name, entry), entry.info.shape)
        path = self._shard_path(entry.shard)
        with reading(path, name):
            array = arrays.from_chunks(_checked_chunks(path, [(name, entry)]), entry.info)
        return array.byteswap(inplace=True) if self._big_endian else array

    def _strings(self, name: str, entry: _Entry) -> list[bytes]:
        """Decode every length as a varint, a checksum of the lengths, and then the strings."""
        path = self._shard_path(entry.shard)
        with reading(path, name), path.open("rb") as file:
            file.seek(entry.offset)
            data = file.read(entry.size)
            lengths, position = [], 0
            for _ in range(entry.info.size):
                length, position = read_varint(data, position)
                lengths.append(length)
            if position + 4 + sum(lengths) != len(data):
                raise Damage("the lengths of its strings do not add up")
            # The checksum covers the lengths as they were in memory, not as they are stored.
            layout = "".join("I" if length < 2**32 else "Q" for length in lengths)
            in_memory = struct.pack((">" if self._big_endian else "<") + layout, *lengths)
            _check_crc(google_crc32c.extend(google_crc32c.value(in_memory), data[position:]), entry)
        return [data[a:b] for a, b in pairwise(accumulate(lengths, initial=position + 4))]


def _checked_chunks(
    path: Path, entries: list[tuple[str, _Entry]], size: int = _CHUNK_BYTES
) -> Iterator[bytes]:
    with reading(path, entries[0][0]), path.open("rb") as file:
        for name, entry in entries:
            with reading(path, name):
                file.seek(entry.offset)
                remaining, crc = entry.size, 0
                while remaining:
                    chunk = file.read(wanted := min(remaining, size))
                    if len(chunk) < wanted:
                        raise Damage("the file is cut short")
                    remaining, crc = remaining - len(chunk), google_crc32c.extend(crc, chunk)
                    yield chunk
                _check_crc(crc, entry)


def _check_crc(crc: int, entry: _Entry) -> None:
    if masked(crc) != entry.crc:
        raise Damage("its data fails its checksum")
