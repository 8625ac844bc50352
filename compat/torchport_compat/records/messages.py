"""`tf.train.SequenceExample`, declared for the protobuf runtime.

An `Example` is stored exactly as a `SequenceExample` that has only a context, so one class serves.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from torchport_compat.errors import ConfigError
from torchport_compat.records.errors import ExampleError
from torchport_compat.records.features import as_bytes

# tensorflow/core/example/{feature,example}.proto
_DECLARATION = """
name: "example.proto"
message_type { name: "BytesList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_BYTES } }
message_type { name: "FloatList"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_FLOAT options { packed: 1 } } }
message_type { name: "Int64List"
  field { name: "value" number: 1 label: LABEL_REPEATED type: TYPE_INT64 options { packed: 1 } } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type: TYPE_MESSAGE type_name: ".BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type: TYPE_MESSAGE type_name: ".FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type: TYPE_MESSAGE type_name: ".Int64List" oneof_index: 0 } }
message_type { name: "FeatureList"
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
          type_name: ".Feature" } }
message_type { name: "Features"
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".Feature" } }
  field { name: "feature" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
          type_name: ".Features.FeatureEntry" } }
message_type { name: "FeatureLists"
  nested_type { name: "FeatureListEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type: TYPE_MESSAGE type_name: ".FeatureList" } }
  field { name: "feature_list" number: 1 label: LABEL_REPEATED type: TYPE_MESSAGE
          type_name: ".FeatureLists.FeatureListEntry" } }
message_type { name: "SequenceExample"
  field { name: "context" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
  field { name: "feature_lists" number: 2 type: TYPE_MESSAGE type_name: ".FeatureLists" } }
"""

SequenceExample: Any = message_factory.GetMessages(
    [text_format.Parse(_DECLARATION, descriptor_pb2.FileDescriptorProto())],
    descriptor_pool.DescriptorPool(),
)["SequenceExample"]


def canonical(record: bytes, index: int) -> bytes:
    """The record as protobuf itself writes it: lists packed, fields in order, none unknown."""
    try:
        message = SequenceExample.FromString(record)
    except DecodeError as error:
        raise ExampleError(
            f"Could not parse example input, value: {record[:40]!r}. It is not a tf.train.Example "
            "or SequenceExample; read such records as bytes.",
            index,
        ) from error
    message.DiscardUnknownFields()
    data: bytes = message.SerializeToString()
    return data


def serialize_example(
    features: Mapping[str, Any], feature_lists: Mapping[str, Any] | None = None
) -> bytes:
    """Make the record of an `Example`, or with `feature_lists` of a `SequenceExample`.

    Args:
        features: By name, a number, text or bytes, or an array or list of them.
        feature_lists: By name, a list with such a value for each step.

    Returns:
        The serialized record, ready for `write_tfrecords`.

    Example:
        >>> len(serialize_example({"age": 31.5, "tags": ["a", "b"]}))
        37
    """
    message = SequenceExample()
    for name, values in features.items():
        _fill(message.context.feature[name], name, values)
    for name, steps in (feature_lists or {}).items():
        stored = message.feature_lists.feature_list[name].feature
        for values in steps:
            _fill(stored.add(), name, values)
    data: bytes = message.SerializeToString(deterministic=True)
    return data


def _fill(feature: Any, name: str, values: Any) -> None:
    items = np.array(values, object).ravel().tolist()  # NumPy's own strings drop final zero bytes
    if all(isinstance(item, str | bytes) for item in items):
        if items:  # an empty feature gets no type, and so fits any
            feature.bytes_list.value.extend(as_bytes(items))
    elif all(isinstance(item, int | np.integer) for item in items):
        feature.int64_list.value.extend(map(int, items))
    elif all(isinstance(item, int | float | np.number) for item in items):
        feature.float_list.value.extend(items)
    else:
        raise ConfigError(f"The feature {name!r} must hold only numbers, or only text and bytes.")
