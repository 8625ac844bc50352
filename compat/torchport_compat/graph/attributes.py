"""A node's attributes as Python values, decoded when they are first asked for."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchport_compat.checkpoint import arrays
from torchport_compat.checkpoint.damage import Damage, Unsupported, reading
from torchport_compat.checkpoint.dtypes import dtype_name
from torchport_compat.checkpoint.tensor_info import TensorInfo, checked_shape, tensor_name
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.graph.limits import MAX_CONSTANT_BYTES
from torchport_compat.graph.messages import GraphDamage
from torchport_compat.graph.structure import FunctionRef, Shape

_REFERENCE_OFFSET = 100  # float32_ref is float32 plus this
_KIND_FIELDS = {"string": "s", "int": "i", "float": "f", "bool": "b"}  # the others go by kind
_VALUE_FIELDS = {  # the other integers are in int_val
    "float32": "float_val",
    "float64": "double_val",
    "float16": "half_val",
    "bfloat16": "half_val",
    "complex64": "scomplex_val",
    "complex128": "dcomplex_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
}


class MissingAttribute(CheckpointError, KeyError):
    """A node lacks an attribute that has no default."""

    __str__ = CheckpointError.__str__  # KeyError would quote the message


class Attributes(Mapping[str, Any]):
    """The attributes of one NodeDef, over its op's defaults."""

    __slots__ = ("_defaults", "_kinds", "_message", "_path", "_values")

    def __init__(
        self, message: Any, defaults: Mapping[str, Any], kinds: Mapping[str, str], path: Path
    ) -> None:
        self._kinds = kinds
        self._message = message
        self._defaults = defaults
        self._path = path
        self._values: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        stored = self._message.attr
        if name in stored:
            with reading(self._path, self._message.name):
                if (kind := self._kinds.get(name)) and not _is_of_kind(stored[name], kind):
                    raise GraphDamage(f"its attribute {name!r} is no {kind}")
                value = self._values[name] = decode(stored[name])
            return value
        if name in self._defaults:
            return self._defaults[name]
        raise MissingAttribute(
            printable(
                f"Cannot read {self._path}: the {self._message.op} {self._message.name!r} has no "
                f"attribute {name!r}. Copy or export the graph again."
            )
        )

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __contains__(self, name: object) -> bool:
        return name in self._defaults or name in self._message.attr

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._message.attr, *self._defaults}))

    def __len__(self) -> int:
        return len({*self._message.attr, *self._defaults})

    def __repr__(self) -> str:
        return repr(dict(self))


def decode(attribute: Any) -> Any:
    """An AttrValue as a Python value."""
    kind = attribute.WhichOneof("value")
    if kind is None:
        return None
    if kind != "list":
        return _decode_item(kind, getattr(attribute, kind))
    fields = attribute.list.ListFields()
    return tuple(_decode_item(field.name, item) for field, items in fields for item in items)


def decode_dtype(code: int) -> str:
    """The name of a type. A reference to a variable has the type of its elements."""
    return dtype_name(code % _REFERENCE_OFFSET)


def decode_shape(shape: Any) -> Shape:
    """A TensorShapeProto as a tuple, with None for what is unknown."""
    if shape.unknown_rank:
        return None
    return tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def decode_tensor(tensor: Any) -> NDArray[Any]:
    """A TensorProto as a read-only array. Strings come as an object array of `bytes`."""
    shape = checked_shape(dim.size for dim in tensor.tensor_shape.dim)
    info = TensorInfo(shape, decode_dtype(tensor.dtype))
    if not info.readable:  # a handle or a dataset, which only an input pipeline holds
        return np.broadcast_to(np.array(None), shape)
    if max(info.nbytes, info.size) > MAX_CONSTANT_BYTES:
        raise Unsupported(f"its constant is over the limit of {MAX_CONSTANT_BYTES:,} bytes")
    content = tensor.tensor_content
    if content and info.dtype != "string":
        if len(content) != info.nbytes:
            raise Damage(f"it holds {len(content):,} bytes where its shape needs {info.nbytes:,}")
        return np.frombuffer(content, arrays.numpy_dtype(info.dtype)).reshape(shape)
    values = _listed_values(tensor, info.dtype)
    if len(values) == 0:
        values = np.full(1, b"" if info.dtype == "string" else 0, values.dtype)
    if len(values) == 1:
        return np.broadcast_to(values.reshape(()), shape)
    if len(values) > info.size:
        raise Damage(f"it holds {len(values):,} values where its shape needs {info.size:,}")
    # TensorFlow leaves out repeats of the last value.
    array = np.pad(values, (0, math.prod(shape) - len(values)), "edge").reshape(shape)
    array.flags.writeable = False
    return array


def _is_of_kind(attribute: Any, kind: str) -> bool:
    stored, item = attribute.WhichOneof("value"), kind.removeprefix("list(").removesuffix(")")
    wanted = _KIND_FIELDS.get(item, item)
    if item == kind or stored not in ("list", None):
        return stored == "placeholder" or (item, stored) == (kind, wanted)
    return all(field.name == wanted for field, _ in attribute.list.ListFields())


def _listed_values(tensor: Any, dtype: str) -> NDArray[Any]:
    if dtype == "string":
        return arrays.from_strings(tensor.string_val, (len(tensor.string_val),))
    field = _VALUE_FIELDS.get(dtype, "int_val")
    numbers, kind = np.array(getattr(tensor, field)[:]), arrays.numpy_dtype(dtype)
    if field == "half_val":
        return numbers.astype(np.uint16).view(kind)
    if kind.kind == "c":
        if len(numbers) % 2:
            raise Damage("it holds half of a complex number")
        return numbers.astype(np.float64).view(np.complex128).astype(kind)
    if field == "uint64_val":  # NumPy would take a mix of large and small ones for floats
        return np.array(tensor.uint64_val[:], kind)
    return numbers.astype(kind)


def _decode_item(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return tensor_name(value)
        case "type":
            return decode_dtype(value)
        case "shape":
            return decode_shape(value)
        case "tensor":
            return decode_tensor(value)
        case "func":
            return FunctionRef(value.name, {key: decode(item) for key, item in value.attr.items()})
    return value
