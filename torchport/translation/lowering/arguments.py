"""An op's inputs and settings as the arguments that a person would write."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value, python_data
from torchport.translation.lowering.operands import number, sizes, torch_dtype


def integers(value: Value) -> Any:
    """A Python number for a scalar, and a sequence for a vector."""
    return number(value) if value.rank == 0 else sizes(value)


def spread(values: Any) -> list[Any]:
    """A sequence as several arguments if its elements are known, as in `x.reshape(a, b)`."""
    return values if isinstance(values, list) and values else [values]


def as_tuple(values: Any) -> Any:
    return tuple(values) if isinstance(values, list) else values


def brief(values: Sequence[Any]) -> Any:
    """One number where all axes have the same."""
    return values[0] if len(set(values)) == 1 else tuple(values)


def pairs(value: Value) -> Any:
    """A matrix of paddings or crops, as a pair for each axis."""
    if value.const is not None:
        return [tuple(row) for row in value.const.tolist()]
    if value.kind == "Pack" and value.op.attrs.get("axis", 0) == 0:
        return [as_tuple(sizes(row)) for row in value.op.inputs]
    return code("{}.tolist()", value)


def only_set(**settings: Any) -> dict[str, Any]:
    """The keywords that are not False, None or 0."""
    return {name: value for name, value in settings.items() if value}


def without_defaults(settings: Mapping[str, tuple[Any, Any]]) -> dict[str, Any]:
    """Of settings given as a value and a default, those in which the two differ."""
    return {key: value for key, (value, default) in settings.items() if value != default}


def placed(dtype: str, implied: str = "float32") -> dict[str, Any]:
    """The keywords of a function that makes a tensor, whose type is `implied` without them."""
    keywords = {} if dtype == implied else {"dtype": torch_dtype(dtype)}
    return {**keywords, "device": code("device")}


def method(x: Value | Code, name: str, *arguments: Any, **keywords: Any) -> Code:
    """`x.name(...)`. The name must be a literal of ours."""
    slots = ["{}"] * len(arguments) + [f"{key}={{}}" for key in keywords]
    return code(f"{{}}.{name}({', '.join(slots)})", x, *arguments, *keywords.values())


def cast(x: Value | Code, dtype: str) -> Code:
    short = {"float32": "float", "float64": "double", "float16": "half", "int32": "int"}
    short |= {"int64": "long", "bool": "bool"}
    return method(x, short[dtype]) if dtype in short else method(x, "to", torch_dtype(dtype))


def from_long(x: Code, dtype: str) -> Code:
    """Indices, which torch gives as int64."""
    return x if dtype == "int64" else cast(x, dtype)


def to_long(x: Value) -> Value | Code:
    return x if x.dtype == "int64" else cast(x, "int64")


def is_integer(value: Value) -> bool:
    return value.dtype.startswith(("int", "uint"))


def is_constant(value: Value, scalar: float) -> bool:
    return value.const is not None and value.rank == 0 and value.const == scalar


def zeros(shape: Any, dtype: str) -> Code:
    return call("torch.zeros", *spread(shape), **placed(dtype))


def setting(op: Op, name: str) -> float:
    """A float attribute in the fewest digits that give it back: 0.2, not 0.20000000298."""
    return float(python_data(np.array(op.attrs[name], np.float32)))
