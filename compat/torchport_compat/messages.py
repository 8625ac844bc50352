"""Declaring protobuf messages that no installed package has, without a compiler."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto


def declare(messages: Mapping[str, Mapping[int, str]]) -> dict[str, Any]:
    """A class for each message, from its fields by number, written as in a `.proto` file.

    Fields that are left out are passed over in reading. A map is a repeated pair of `key` (1) and
    `value` (2).

    Example:
        >>> Shape = declare({"Shape": {1: "repeated int64 size"}})["Shape"]
        >>> list(Shape.FromString(bytes([8, 3, 8, 5])).size)
        [3, 5]
    """
    file = descriptor_pb2.FileDescriptorProto(name="declared.proto")
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            *repeated, kind, name = declaration.split()
            label = _Field.LABEL_REPEATED if repeated else _Field.LABEL_OPTIONAL
            added = message.field.add(name=name, number=number, label=label)
            if kind in messages:
                added.type, added.type_name = _Field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
    # A pool of its own cannot clash with TensorFlow's or TensorBoard's declarations.
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
