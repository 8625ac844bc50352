"""Which training step a checkpoint was saved at."""

import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Protocol

from torchport_compat.checkpoint.tensor_info import VALUE_SUFFIX, TensorInfo

_NUMBER_FORMATS = {"int32": "<i", "int64": "<q", "uint32": "<I", "float32": "<f", "float64": "<d"}

# Strongest first. Where several variables match one pattern, the highest count wins.
_STEP_VARIABLES = [
    re.compile(r"global_step"),
    re.compile(r"(.*/)?_?global_step(_\d+)?"),
    re.compile(r"(train_)?step"),
    re.compile(r"(.*/)?_?(iter|iterations?)|optimizer(_\d+)?/vars/0"),
]


class _Tensors(Protocol):
    path: Path

    def __iter__(self) -> Iterator[str]: ...
    def info(self, name: str) -> TensorInfo: ...
    def stream(self, names: Iterable[str]) -> Iterator[bytes | memoryview]: ...


def find_step(checkpoint: _Tensors) -> int | None:
    """The step from the checkpoint's variables, or else from the number that ends its prefix."""
    numbers = {}
    for name in checkpoint:
        shape, dtype = checkpoint.info(name)
        if shape in ((), (1,)) and (dtype.startswith("int") or "global_step" in name):
            numbers[name] = name.removesuffix(VALUE_SUFFIX).removesuffix(":0")
    for pattern in _STEP_VARIABLES:
        found = [_count(checkpoint, name) for name in numbers if pattern.fullmatch(numbers[name])]
        if counts := [count for count in found if count is not None]:
            return max(counts)
    suffix = re.search(r"-(\d+)$", checkpoint.path.name)
    if suffix is None:
        return None
    # tf.train.Checkpoint numbers its files by counting saves, unless it is given the step.
    saves = "save_counter" + VALUE_SUFFIX
    if saves in numbers and _count(checkpoint, saves) == int(suffix[1]):
        return None
    return int(suffix[1])


def _count(checkpoint: _Tensors, name: str) -> int | None:
    layout = _NUMBER_FORMATS.get(checkpoint.info(name).dtype)
    if layout is None:
        return None
    (value,) = struct.unpack(layout, b"".join(checkpoint.stream([name])))  # needs no NumPy
    return int(value) if value >= 0 and float(value).is_integer() else None
