"""Input: TFRecord files, arrays, and each rank's shard of an epoch.

Reading and parsing records needs no torch, so the names that do load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchport_compat.records import (
    ExampleError,
    FixedLenFeature,
    FixedLenSequenceFeature,
    Ragged,
    RaggedSequence,
    RecordError,
    TFRecordDataset,
    VarLenFeature,
    decode_image,
    decode_raw,
    parse_example,
    parse_sequence_example,
    serialize_example,
    write_tfrecords,
)

if TYPE_CHECKING:
    from torchport.data.tfrecord_module import TFRecordData
    from torchport.data.tfrecords import tfrecord_input_fn

__all__ = [
    "ExampleError",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "Ragged",
    "RaggedSequence",
    "RecordError",
    "TFRecordData",
    "TFRecordDataset",
    "VarLenFeature",
    "decode_image",
    "decode_raw",
    "parse_example",
    "parse_sequence_example",
    "serialize_example",
    "tfrecord_input_fn",
    "write_tfrecords",
]

_HOMES = {"TFRecordData": "tfrecord_module", "tfrecord_input_fn": "tfrecords"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
