"""TFRecord files and the `Example` messages in them, as NumPy arrays. Nothing here needs torch."""

from torchport_compat.records.decoding import decode_image, decode_raw
from torchport_compat.records.errors import ExampleError, RecordError
from torchport_compat.records.features import (
    FeatureSpec,
    FixedLenFeature,
    FixedLenSequenceFeature,
    Ragged,
    RaggedSequence,
    VarLenFeature,
)
from torchport_compat.records.files import RecordFile, TFRecordDataset, write_tfrecords
from torchport_compat.records.framing import frame
from torchport_compat.records.messages import serialize_example
from torchport_compat.records.parsing import parse_example, parse_sequence_example

__all__ = [
    "ExampleError",
    "FeatureSpec",
    "FixedLenFeature",
    "FixedLenSequenceFeature",
    "Ragged",
    "RaggedSequence",
    "RecordError",
    "RecordFile",
    "TFRecordDataset",
    "VarLenFeature",
    "decode_image",
    "decode_raw",
    "frame",
    "parse_example",
    "parse_sequence_example",
    "serialize_example",
    "write_tfrecords",
]
