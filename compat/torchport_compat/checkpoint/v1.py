"""V1 checkpoints, the default before TensorFlow 0.12: one table per shard, values and all.

A table's first record lists its tensors and their slices. Each slice is a record of its own.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchport_compat.checkpoint import arrays, protos, slices
from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.damage import Damage, reading
from torchport_compat.checkpoint.locate import CheckpointSource
from torchport_compat.checkpoint.table import TableFile
from torchport_compat.checkpoint.tensor_info import TensorInfo, tensor_name

_PACKED_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
}
_VARINT_FIELDS = {  # the other integers are in int_val
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
    "float16": "half_val",
    "bfloat16": "half_val",
}


class _Part(NamedTuple):
    table: TableFile
    key: bytes
    region: slices.Region


class V1Checkpoint(Checkpoint):
    """A V1 checkpoint, in one file or in shards."""

    def __init__(self, source: CheckpointSource) -> None:
        super().__init__(source)
        self._parts: dict[str, list[_Part]] = {}
        for file in source.files:
            with reading(file):
                table = TableFile(file)
                record = protos.parse(protos.SavedRecord, table.get(b"") or b"")
                if not record.HasField("header"):
                    raise Damage("it has no V1 header. If it is a V2 index, end its name in .index")
                protos.check_version(record.header)
            for tensor in record.header.tensors:
                self._add(table, tensor)
        self._infos = dict(sorted(self._infos.items()))

    def check_files(self) -> None:
        for name, parts in self._parts.items():
            with reading(self.path, name):
                slices.check_volume([part.region for part in parts], self._infos[name].shape)

    def _add(self, table: TableFile, tensor: Any) -> None:
        name = tensor_name(tensor.name)
        with reading(table.path, name):
            info = protos.tensor_info(tensor.shape, tensor.dtype)
            if self._infos.setdefault(name, info) != info:
                raise Damage("the shards disagree on its shape or type")
            parts = self._parts.setdefault(name, [])
            for extents in map(slices.extents_of, tensor.slices):
                region = slices.region_of(extents, info.shape)
                key = slices.slice_key(tensor.name, extents)
                parts.append(_Part(table, key, region))

    def _read(self, name: str) -> NDArray[Any]:
        info, parts = self._infos[name], self._parts[name]
        with reading(self.path, name):
            if len({part.key for part in parts}) < len(parts):
                raise Damage("one of its parts is listed twice")
            # Only the values themselves prove that the shape is real, so they are read first.
            values = [_read_part(name, part, info.dtype) for part in parts]
            if len(values) == 1 and values[0].shape == info.shape:
                return values[0]
            return arrays.assemble(info, [part.region for part in parts], values)


def _read_part(name: str, part: _Part, dtype: str) -> NDArray[Any]:
    with reading(part.table.path, name):
        stored = part.table.get(part.key)
        if stored is None:
            raise Damage("it is listed, but its values are missing")
        values = protos.parse(protos.SavedRecord, stored).data.values
        return _decode(values, TensorInfo(slices.shape_of(part.region), dtype))


def _decode(values: Any, info: TensorInfo) -> NDArray[Any]:
    if info.dtype == "string":
        _check_count(len(values.string_val), info.size, "strings")
        return arrays.from_strings(values.string_val, info.shape)
    content = values.tensor_content
    if content or info.dtype in _PACKED_FIELDS:
        chunks = [content] if content else list(getattr(values, _PACKED_FIELDS[info.dtype]))
        _check_count(sum(map(len, chunks)), info.nbytes, "bytes")
        return arrays.from_chunks(chunks, info)
    field = _VARINT_FIELDS.get(info.dtype, "int_val")
    numbers, dtype = getattr(values, field), arrays.numpy_dtype(info.dtype)
    _check_count(len(numbers), info.size, "values")
    try:
        flat = np.fromiter(numbers, np.uint16 if field == "half_val" else dtype, len(numbers))
    except OverflowError as error:
        raise Damage(f"it holds a value that is no {info.dtype}") from error
    return flat.view(dtype).reshape(info.shape)


def _check_count(found: int, expected: int, unit: str) -> None:
    if found != expected:
        raise Damage(f"it holds {found:,} {unit} where its shape needs {expected:,}")
