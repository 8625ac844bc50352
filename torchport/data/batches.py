"""Batches: tensors, or any nesting of tuples, lists and dictionaries of them."""

import zlib
from dataclasses import is_dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport_compat.torch_utils.trees import leaves, map_arrays

_FINGERPRINT_VALUES = 2**16


def to_tensors(batch: Any) -> Any:
    """Turn numeric NumPy arrays into tensors; float64 ones take torch's default dtype."""
    return map_arrays(_to_tensor, batch)


def to_numpy(batch: Any) -> Any:
    """Turn tensors into NumPy arrays on the host."""
    return map_arrays(_to_numpy, batch)


def copy_arrays(batch: Any) -> Any:
    """Copy every tensor and NumPy array."""
    return map_arrays(lambda a: a.clone() if isinstance(a, Tensor) else a.copy(), batch)


def detach_arrays(batch: Any) -> Any:
    """Cut every tensor off from its graph."""
    return map_arrays(lambda a: a.detach() if isinstance(a, Tensor) else a, batch)


def count_examples(batch: Any) -> int:
    """The length of the batch's first array, or else of its first list of features, or else 1.

    Arrays in a list of features come last, since it may hold an array for each example.
    """
    features, *rest = batch if isinstance(batch, tuple | list) and batch else [batch]
    own = features.values() if isinstance(features, dict) else ()
    lists = [value for value in own if isinstance(value, list)]
    parts = chain(own, rest if lists else (), leaves(batch))
    arrays = (leaf for leaf in parts if isinstance(leaf, Tensor | np.ndarray) and leaf.ndim)
    return next(map(len, chain(arrays, filter(None, lists))), 1)


def take_examples(batch: Any, rows: int | slice) -> Any:
    """Index the first axis of every array."""
    return map_arrays(lambda array: array[rows] if array.ndim else array, batch)


def fingerprint(batch: Any) -> int:
    """A checksum of the batch's contents, to tell one input from another."""
    checksum = 0
    for leaf in leaves(batch, is_dataclass):  # stored checksums leave dataclasses out
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            leaf = _to_numpy(leaf.flatten()[:_FINGERPRINT_VALUES])
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            checksum = zlib.crc32(leaf.ravel()[:_FINGERPRINT_VALUES].tobytes(), checksum)
        elif isinstance(leaf, str | bytes | int | float | np.generic):
            checksum = zlib.crc32(repr(leaf).encode(), checksum)
    return checksum


def _to_tensor(array: Any) -> Any:
    if isinstance(array, Tensor) or array.dtype.kind not in "biufc":
        return array
    tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    return tensor.to(torch.get_default_dtype()) if tensor.dtype == torch.float64 else tensor


def _to_numpy(array: Any) -> Any:
    if not isinstance(array, Tensor):
        return array
    return (array.float() if array.dtype == torch.bfloat16 else array).numpy(force=True)
