"""TensorFlow's element types, described without importing NumPy."""

from typing import NamedTuple


class DType(NamedTuple):
    """One element type: its number in TensorFlow's files, and how others spell it."""

    code: int
    itemsize: int  # 0 where the elements have no fixed size
    numpy: str | None  # None where there is no array form
    safetensors: str | None = None


DTYPES = {
    "float32": DType(1, 4, "float32", "F32"),
    "float64": DType(2, 8, "float64", "F64"),
    "int32": DType(3, 4, "int32", "I32"),
    "uint8": DType(4, 1, "uint8", "U8"),
    "int16": DType(5, 2, "int16", "I16"),
    "int8": DType(6, 1, "int8", "I8"),
    "string": DType(7, 0, "object"),
    "complex64": DType(8, 8, "complex64", "C64"),
    "int64": DType(9, 8, "int64", "I64"),
    "bool": DType(10, 1, "bool", "BOOL"),
    "qint8": DType(11, 1, "int8", "I8"),
    "quint8": DType(12, 1, "uint8", "U8"),
    "qint32": DType(13, 4, "int32", "I32"),
    "bfloat16": DType(14, 2, "bfloat16", "BF16"),
    "qint16": DType(15, 2, "int16", "I16"),
    "quint16": DType(16, 2, "uint16", "U16"),
    "uint16": DType(17, 2, "uint16", "U16"),
    "complex128": DType(18, 16, "complex128"),
    "float16": DType(19, 2, "float16", "F16"),
    "resource": DType(20, 0, None),
    "variant": DType(21, 0, None),
    "uint32": DType(22, 4, "uint32", "U32"),
    "uint64": DType(23, 8, "uint64", "U64"),
    "float8_e5m2": DType(24, 1, "float8_e5m2", "F8_E5M2"),
    "float8_e4m3fn": DType(25, 1, "float8_e4m3fn", "F8_E4M3"),
    "float8_e4m3fnuz": DType(26, 1, "float8_e4m3fnuz"),
    "float8_e4m3b11fnuz": DType(27, 1, "float8_e4m3b11fnuz"),
    "float8_e5m2fnuz": DType(28, 1, "float8_e5m2fnuz"),
    "int4": DType(29, 1, "int4"),
    "uint4": DType(30, 1, "uint4"),
}

_OPAQUE = DType(0, 0, None)
_NAMES = {dtype.code: name for name, dtype in DTYPES.items()}


def dtype_name(code: int) -> str:
    """TensorFlow's name for the type with this number."""
    return _NAMES.get(code) or f"type {code}"


def describe(name: str) -> DType:
    """The facts about a type. One that is not known has no size and no array form."""
    return DTYPES.get(name, _OPAQUE)
