"""What is known of a tensor without reading it: its name, shape and type."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from torchport_compat.checkpoint import dtypes
from torchport_compat.checkpoint.damage import Damage, Unsupported
from torchport_compat.checkpoint.limits import MAX_ELEMENTS, MAX_RANK

# In an object-based checkpoint: the entry that holds the objects, and how a variable's key ends.
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"  # ends each variable's name in an object checkpoint


class TensorInfo(NamedTuple):
    """What a checkpoint says about a tensor, without reading its data.

    Attributes:
        shape: Its shape.
        dtype: TensorFlow's name for its type, such as "float32", "bfloat16" or "string".

    Example:
        >>> TensorInfo((2, 3), "float32").nbytes
        24
    """

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the data, or 0 where the elements have no fixed size."""
        return math.prod(self.shape) * dtypes.describe(self.dtype).itemsize

    @property
    def readable(self) -> bool:
        """Whether there is an array form. Variants and resources have none."""
        return dtypes.describe(self.dtype).numpy is not None


def tensor_name(key: bytes) -> str:
    """A tensor's name as text. Bytes that are not UTF-8 are written as escapes."""
    return key.decode("utf-8", "backslashreplace")


def checked_shape(sizes: Iterable[int]) -> tuple[int, ...]:
    """Return a shape from a file as a tuple, if an array can have it."""
    shape = tuple(sizes)
    if len(shape) > MAX_RANK:
        raise Unsupported(f"its rank of {len(shape)} is over the limit of {MAX_RANK}")
    if shape and (min(shape) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS):
        raise Damage(f"its shape {list(shape)} is impossible")
    return shape
