"""The forms in which an entry can ask for an input. A bare `Value` stands for a tensor."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from torchport.translation.code import Code, call, code
from torchport.translation.ir import LONGEST_LITERAL, Value, python_data, uniform
from torchport.translation.lowering.table import Unsupported

_DTYPES = """bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex64 complex128""".split()  # noqa: SIM905
_LONGEST_STATIC = 100_000


@dataclass(frozen=True, slots=True)
class Native:
    """A value as the source holds it, be that a tensor or Python's own data."""

    value: Value


def native(value: Value) -> Any:
    """A value as the source holds it. Constants come as Python data."""
    # Python has one type of integer, which also serves as a float, and is a symbol in an export.
    while value.host and value.kind == "Cast" and value.dtype != "bool":
        if not value.op.inputs[0].dtype.startswith("int"):
            break
        value = value.op.inputs[0]
    if value.host and value.const is not None:
        return python_data(value.const)
    if value.host and value.kind == "Pack":
        return [native(element) for element in value.op.inputs]
    return Native(value)


def operand(value: Value) -> Any:
    """A Python number if the value is one, or else a tensor."""
    return native(value) if value.host and value.rank == 0 else value


def operands(*values: Value) -> list[Any]:
    """`operand` for each, but with at least one tensor among them."""
    if all(value.host and value.rank == 0 for value in values):
        return [values[0], *map(operand, values[1:])]
    return [operand(value) for value in values]


def number(value: Value) -> Any:
    """A value of one element, as a Python number."""
    if value.const is not None and value.const.size == 1:
        return python_data(value.const.reshape(()))
    if value.host:
        return native(value) if value.rank == 0 else _element(sizes(value), 0)
    return code("{}.item()", value)


def sizes(value: Value) -> Any:
    """A vector as a Python sequence: a `list` if its elements can be named one by one."""
    if value.const is not None:
        return python_data(_bounded(value).reshape(-1))
    if value.rank == 0:
        return [number(value)]
    if value.kind == "Pack" and value.rank == 1:
        return [number(element) for element in value.op.inputs]
    return Native(value) if value.host else code("{}.tolist()", value)


def static(value: Value) -> Any:
    """A constant as Python data. Anything else is unsupported."""
    if value.const is None:
        raise Unsupported(f"its input {value.op.name!r} is not a constant")
    return python_data(_bounded(value))


def torch_dtype(name: str) -> Code:
    """The expression for a type, such as `torch.float32`."""
    if name not in _DTYPES:
        raise Unsupported(f"torch has no tensors of the type {name}")
    return code(f"torch.{name}")


def as_tensor(data: Any, dtype: str) -> Code:
    """The tensor that holds Python data, on the function's device."""
    return call("torch.tensor", data, **_options(dtype, data))


def literal_tensor(value: Value) -> Code | None:
    """A constant as an expression, or None if it is too long and must be stored."""
    array = value.const
    assert array is not None
    if (bounds := _range(array)) is not None:
        made = call("torch.arange", *bounds, **_options(value.dtype, 0))
        return made if array.ndim == 1 else code("{}.reshape({})", made, list(array.shape))
    if 0 < array.size <= LONGEST_LITERAL and (array.size == 1 or uniform(value) is None):
        return as_tensor(python_data(array), value.dtype)
    fill = uniform(value) if array.size else 0
    if fill is None:
        return None
    if fill in (0, 1):
        function = "torch.ones" if fill else "torch.zeros"
        return call(function, list(array.shape), **_options(value.dtype, 0.0))
    return call("torch.full", list(array.shape), fill, **_options(value.dtype, fill))


def _range(array: Any) -> list[int] | None:
    """The arguments of `range`, for more than three integers that rise evenly."""
    if array.dtype.kind != "i" or array.size <= 3:
        return None
    start, step = int(array.flat[0]), int(array.flat[1]) - int(array.flat[0])
    if step < 1 or (np.diff(array.reshape(-1).astype("int64")) != step).any():
        return None
    bounds = [start, int(array.flat[-1]) + 1, step]
    return bounds if step > 1 else bounds[start == 0 : 2]


def _options(dtype: str, data: Any) -> dict[str, Any]:
    while isinstance(data, list) and data:
        data = data[0]
    is_implied = {float: "float32", int: "int64", bool: "bool"}.get(type(data)) == dtype
    return ({} if is_implied else {"dtype": torch_dtype(dtype)}) | {"device": code("device")}


def _element(items: Any, index: int) -> Any:
    return items[index] if isinstance(items, list) else code("{}[{}]", items, index)


def _bounded(value: Value) -> Any:
    assert value.const is not None
    if value.const.size > _LONGEST_STATIC:
        raise Unsupported(f"its setting {value.op.name!r} has over {_LONGEST_STATIC:,} elements")
    return value.const
