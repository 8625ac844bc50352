"""The messages of TensorFlow's checkpoint formats, declared for the protobuf runtime.

Only the fields that are read appear. Packed floats are declared as `bytes`, which they are on the
wire, so that NumPy can take them whole.
"""

from typing import Any

from google.protobuf.message import DecodeError

from torchport_compat.checkpoint.damage import Damage, Unsupported
from torchport_compat.checkpoint.dtypes import dtype_name
from torchport_compat.checkpoint.tensor_info import TensorInfo, checked_shape
from torchport_compat.messages import declare

_FORMAT_VERSION = 1  # of both formats, since they began

_MESSAGES = {
    "Version": {2: "int32 min_consumer"},
    "Dimension": {1: "int64 size"},
    "Shape": {2: "repeated Dimension dim", 3: "bool unknown_rank"},
    "Extent": {1: "int64 start", 2: "int64 length"},
    "Slice": {1: "repeated Extent extent"},
    # tensorflow/core/protobuf/tensor_bundle.proto
    "BundleHeader": {1: "int32 num_shards", 2: "int32 endianness", 3: "Version version"},
    "BundleEntry": {
        1: "int32 dtype",
        2: "bytes shape",
        3: "int32 shard_id",
        4: "int64 offset",
        5: "int64 size",
        6: "fixed32 crc32c",
        7: "repeated Slice slices",
    },
    # tensorflow/core/util/saved_tensor_slice.proto
    "SavedTensor": {
        1: "bytes name",
        2: "bytes shape",
        3: "int32 dtype",
        4: "repeated Slice slices",
    },
    "SavedHeader": {1: "repeated SavedTensor tensors", 2: "Version version"},
    "Values": {
        4: "bytes tensor_content",
        5: "repeated bytes float_val",
        6: "repeated bytes double_val",
        7: "repeated int32 int_val",
        8: "repeated bytes string_val",
        9: "repeated bytes scomplex_val",
        10: "repeated int64 int64_val",
        11: "repeated bool bool_val",
        12: "repeated bytes dcomplex_val",
        13: "repeated int32 half_val",
        16: "repeated uint32 uint32_val",
        17: "repeated uint64 uint64_val",
    },
    "SavedSlice": {1: "bytes name", 3: "Values values"},
    "SavedRecord": {1: "SavedHeader header", 2: "SavedSlice data"},
    # tensorflow/python/training/checkpoint_state.proto
    "CheckpointState": {1: "bytes model_checkpoint_path"},
    # tensorflow/python/keras/protobuf/saved_metadata.proto
    "KerasObject": {2: "int32 node_id", 3: "bytes node_path", 5: "bytes metadata"},
    "KerasMetadata": {1: "repeated KerasObject nodes"},
}


_CLASSES = declare(_MESSAGES)
BundleHeader = _CLASSES["BundleHeader"]
BundleEntry = _CLASSES["BundleEntry"]
SavedRecord = _CLASSES["SavedRecord"]
CheckpointState = _CLASSES["CheckpointState"]
KerasMetadata = _CLASSES["KerasMetadata"]


def parse(message_class: Any, data: bytes) -> Any:
    """Decode one message."""
    try:
        return message_class.FromString(data)
    except (DecodeError, UnicodeDecodeError) as error:
        raise Damage("a record is malformed") from error


def check_version(header: Any) -> None:
    """Refuse a file which says that it needs a newer reader."""
    if header.version.min_consumer > _FORMAT_VERSION:
        raise Unsupported(
            f"it needs version {header.version.min_consumer} of the format, and this reader "
            f"knows version {_FORMAT_VERSION}. Upgrade torchport"
        )


def tensor_info(shape: bytes, dtype: int) -> TensorInfo:
    """Decode and check a tensor's shape and type."""
    message = parse(_CLASSES["Shape"], shape)
    if message.unknown_rank:
        raise Damage("its shape is unknown")
    return TensorInfo(checked_shape(dim.size for dim in message.dim), dtype_name(dtype))
