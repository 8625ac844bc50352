"""The original's `iteration_reports.tfrecord`, which generators need in order to be replayed."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from torchport.adanet.reports import MaterializedReport, Scalar
from torchport_compat.checkpoint.table import masked
from torchport_compat.errors import CheckpointError

_HPARAMS, _ATTRIBUTES, _METRICS, _INCLUDED, _NAME = 1, 2, 3, 4, 5
_BINARY_METRIC = "architecture/adanet/ensembles"  # a serialized summary

_DECODERS: dict[int, Any] = {
    1: bytes.decode,
    2: lambda bits: struct.unpack("<f", struct.pack("<I", bits))[0],
    3: lambda bits: struct.unpack("<q", struct.pack("<Q", bits))[0],
    4: bool,
    5: lambda data: data.decode("utf-8", "backslashreplace"),
}


def read_tf_reports(folder: Path) -> dict[int, tuple[MaterializedReport, ...]]:
    """The reports of each iteration."""
    path = folder / "iteration_reports.tfrecord"
    try:
        reports = {}
        for record in map(_fields, _records(path.read_bytes())):
            number = record.get(1, [0])[0]
            reports[number] = tuple(_report(number, _fields(each)) for each in record.get(2, []))
        return reports
    except (OSError, DecodeError, struct.error, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"Cannot read the search's reports from {path}: {error}. Set report_dir to the folder "
            "that holds them, or leave out report_materializer if the run had none."
        ) from error


def _records(data: bytes) -> Iterator[bytes]:
    position = 0
    while position < len(data):
        length, _ = struct.unpack_from("<QI", data, position)
        start = position + 12
        record, position = data[start : start + length], start + length + 4
        checksum = int.from_bytes(data[position - 4 : position], "little")
        if masked(google_crc32c.value(record)) != checksum:
            raise ValueError("a record fails its checksum")
        yield record


def _fields(message: bytes) -> dict[int, list[Any]]:
    fields: dict[int, list[Any]] = {}
    unknown: Any = UnknownFieldSet(Empty.FromString(message))
    for field in unknown:
        fields.setdefault(field.field_number, []).append(field.data)
    return fields


def _report(number: int, fields: dict[int, list[Any]]) -> MaterializedReport:
    hparams, attributes, metrics = (
        _values(fields.get(part, [])) for part in (_HPARAMS, _ATTRIBUTES, _METRICS)
    )
    metrics.pop(_BINARY_METRIC, None)
    name, included = fields[_NAME][0].decode(), bool(fields.get(_INCLUDED, [0])[0])
    return MaterializedReport(number, name, hparams, attributes, metrics, included)


def _values(entries: list[bytes]) -> dict[str, Scalar]:
    values = {}
    for entry in map(_fields, entries):
        ((kind, (data,)),) = _fields(entry[2][0]).items()
        values[entry[1][0].decode()] = _DECODERS[kind](data)
    return values
