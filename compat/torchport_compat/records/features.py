"""How a feature is to be parsed, and the forms that it comes in."""

import math
import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchport_compat.errors import ConfigError

DTYPES = {"string": object, "float32": np.float32, "int64": np.int64}

_ALIASES = {"bytes": "string", "str": "string", "object": "string", "float": "float32"}


class Ragged(NamedTuple):
    """Rows of different lengths.

    Attributes:
        lengths: The number of values in each row. It comes first because a batch's size is the
            length of its first array.
        values: The values of all rows, one after another.

    Example:
        >>> Ragged(lengths=np.array([2, 1]), values=np.array([5, 6, 7])).tolist()
        [[5, 6], [7]]
    """

    lengths: Any
    values: Any

    def tolist(self) -> list[list[Any]]:
        """The rows, as lists."""
        return _split(self.values.tolist(), self.lengths)


class RaggedSequence(NamedTuple):
    """Sequences whose steps have different lengths.

    Attributes:
        steps: The number of steps in each sequence.
        lengths: The number of values in each step, for one sequence after another.
        values: The values of all steps.

    Example:
        >>> RaggedSequence(np.array([2]), np.array([2, 1]), np.array([5, 6, 7])).tolist()
        [[[5, 6], [7]]]
    """

    steps: Any
    lengths: Any
    values: Any

    def tolist(self) -> list[list[Any]]:
        """For each sequence, the list of its steps."""
        return _split(_split(self.values.tolist(), self.lengths), self.steps)


@dataclass(frozen=True)
class VarLenFeature:
    """Any number of values, parsed to a `Ragged`.

    Args:
        dtype: "float32", "int64" or "string". NumPy's and torch's types serve too.

    Example:
        >>> from torchport.data import parse_example, serialize_example
        >>> records = [serialize_example({"x": [1, 2]}), serialize_example({"x": [3]})]
        >>> parse_example(records, {"x": VarLenFeature("int64")})["x"].tolist()
        [[1, 2], [3]]
    """

    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _example_dtype(self.dtype))


@dataclass(frozen=True)
class FixedLenFeature:
    """The same number of values in each record, parsed to an array `[batch, *shape]`.

    Args:
        shape: The shape in one record; `[]` for a single value.
        dtype: As for `VarLenFeature`.
        default_value: Stands in where a record lacks the feature, which is otherwise an error.

    Example:
        >>> from torchport.data import parse_example, serialize_example
        >>> parse_example([serialize_example({"x": [1, 2]})], {"x": FixedLenFeature([2], "int64")})
        {'x': array([[1, 2]])}
    """

    shape: Any
    dtype: Any
    default_value: Any = None
    default: Any = field(init=False, repr=False, compare=False)  # as a flat array

    def __post_init__(self) -> None:
        _settle(self, math.prod(checked_shape(self.shape)))


@dataclass(frozen=True)
class FixedLenSequenceFeature:
    """Any number of steps of one shape, parsed to a padded array `[batch, steps, *shape]`.

    Args:
        shape: The shape of one step.
        dtype: As for `VarLenFeature`.
        allow_missing: Whether a record may lack the feature. `parse_example` needs it to be true.
        default_value: The one value that pads short sequences; by default 0 or `b""`.

    Example:
        >>> from torchport.data import parse_example, serialize_example
        >>> records = [serialize_example({"x": [1, 2]}), serialize_example({"x": [3]})]
        >>> spec = {"x": FixedLenSequenceFeature([], "int64", allow_missing=True)}
        >>> parse_example(records, spec)["x"].tolist()
        [[1, 2], [3, 0]]
    """

    shape: Any
    dtype: Any
    allow_missing: bool = False
    default_value: Any = None
    default: Any = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _settle(self, 1)


FeatureSpec = Mapping[str, FixedLenFeature | VarLenFeature | FixedLenSequenceFeature]


def dtype_name(dtype: Any) -> str:
    """TensorFlow's name for a type that is given by name, or as Python's, NumPy's or torch's."""
    name = str(getattr(dtype, "__name__", dtype)).rpartition(".")[2].rstrip("_")
    return "int64" if name == "int" else _ALIASES.get(name, name)


def checked_shape(shape: Any) -> tuple[int, ...]:
    """A shape as a tuple. A single number stands for one axis."""
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        sizes = (-1,)
    if any(size < 0 for size in sizes):
        raise ConfigError(
            f"A feature's shape must be a list of sizes, such as [] or [28, 28], not {shape!r}. "
            "For a size that varies, use VarLenFeature or FixedLenSequenceFeature."
        )
    return sizes


def as_bytes(values: Iterable[Any]) -> NDArray[Any]:
    """A flat array of `bytes`, with text encoded as UTF-8."""
    return np.fromiter((v.encode() if isinstance(v, str) else v for v in values), object)


def _example_dtype(dtype: Any) -> str:
    if (name := dtype_name(dtype)) not in DTYPES:
        raise ConfigError(
            f"An Example holds 'float32', 'int64' or 'string', not {dtype!r}. "
            "Parse the feature as one of those, and convert it afterwards."
        )
    return name


def _settle(feature: FixedLenFeature | FixedLenSequenceFeature, default_size: int) -> None:
    dtype, given = _example_dtype(feature.dtype), feature.default_value
    default = None if given is None else np.array(given, object).ravel()
    if default is not None:
        kinds: Any = {"string": str | bytes, "int64": int | np.integer}.get(
            dtype, int | float | np.number
        )
        if len(default) != default_size or not all(isinstance(value, kinds) for value in default):
            raise ConfigError(
                f"default_value must hold {default_size} of {dtype}, but it is {given!r}."
            )
        default = as_bytes(default) if dtype == "string" else default.astype(dtype)
    vars(feature).update(shape=checked_shape(feature.shape), dtype=dtype, default=default)


def _split(values: list[Any], lengths: Any) -> list[list[Any]]:
    ends = np.cumsum(lengths.tolist(), dtype=np.int64).tolist()
    return [values[start:end] for start, end in zip([0, *ends], ends, strict=False)]
