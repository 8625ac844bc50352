"""Reading a feature in any of the forms that it may come in.

TensorFlow treats dense and sparse features differently. An array, a tensor or a flat list is
dense. A `Ragged`, a list of lists or a sparse tensor is sparse.
"""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.records.features import Ragged, as_bytes

Features = Mapping[str, Any]

_ROW_TYPES = (list, tuple, np.ndarray, Tensor)


def get_feature(features: Features, key: str) -> Any:
    if not isinstance(features, Mapping):
        raise ConfigError(
            f"Feature columns need a dictionary of features, not a {type(features).__name__}. "
            "Check what input_fn yields."
        )
    if key not in features:
        names = [str(name) for name in features]
        raise ConfigError(f"The feature {key!r} is not among {names}.{suggest(key, names)}")
    return features[key]


def is_dense_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_sparse


def is_sparse(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_sparse
    if isinstance(value, Ragged):
        return True
    items = value if isinstance(value, list | tuple) else np.asarray(value)
    holds_objects = not isinstance(items, np.ndarray) or (items.dtype == object and items.ndim == 1)
    return holds_objects and len(items) > 0 and isinstance(items[0], _ROW_TYPES)


def read_numbers(features: Features, key: str) -> Tensor:
    """A feature with the same number of numbers for each example, in the shape that it has."""
    value = get_feature(features, key)
    if not is_dense_tensor(value):
        refuse_while_exporting(key)
        try:
            has_objects = isinstance(value, Ragged) or getattr(value, "dtype", None) == "O"
            value = torch.from_numpy(np.array(value.tolist() if has_objects else value))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"The feature {key!r} must hold equally many numbers for each example. For "
                "strings or for rows of different lengths, use a categorical column."
            ) from error
        value = value.float() if value.dtype == torch.float64 else value
    tensor: Tensor = value
    _check_has_rows(key, tensor.ndim)
    return tensor


def read_rows(features: Features, key: str) -> Ragged:
    """Every value of a feature, on the host: `bytes`, int64 or float32."""
    value = get_feature(features, key)
    refuse_while_exporting(key)
    if isinstance(value, Ragged):
        return Ragged(_as_array(value.lengths), _typed(key, _as_array(value.values)))
    if isinstance(value, Tensor) and value.is_sparse:
        value = value.coalesce()
        counts = torch.bincount(value.indices()[0], minlength=len(value))
        return Ragged(_as_array(counts), _typed(key, _as_array(value.values())))
    if is_sparse(value):
        if not all(isinstance(row, _ROW_TYPES) for row in value):
            raise ConfigError(f"The feature {key!r} mixes lists and single values. Give lists.")
        rows = [row if isinstance(row, list | tuple) else row.tolist() for row in value]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return Ragged(lengths, _typed(key, np.fromiter(chain.from_iterable(rows), object)))
    array = _as_array(value)
    _check_has_rows(key, array.ndim)
    return Ragged(np.full(len(array), array[:1].size), _typed(key, array.ravel()))


def read_present(features: Features, key: str, dtype: str) -> Ragged:
    """The strings or integers of a feature, without the "" or -1 that pad a dense one."""
    rows = read_rows(features, key)
    if not len(rows.values):
        return Ragged(rows.lengths, rows.values.astype(object if dtype == "string" else np.int64))
    found = "string" if rows.values.dtype == object else rows.values.dtype.name
    if found != dtype:
        raise ConfigError(
            f"The column of {key!r} takes {dtype}, but the feature holds {found}. A categorical "
            "column takes strings or integers, as its dtype or its vocabulary says."
        )
    if is_sparse(features[key]):
        return rows
    return select(rows, rows.values != (b"" if dtype == "string" else -1))


def select(rows: Ragged, keep: NDArray[np.bool_]) -> Ragged:
    if keep.all():
        return rows
    owners = np.arange(len(rows.lengths)).repeat(rows.lengths)
    return Ragged(np.bincount(owners[keep], minlength=len(rows.lengths)), rows.values[keep])


def padded(rows: Ragged, fill: float) -> Tensor:
    """Rows of numbers as `[batch, longest]`, and at least one wide."""
    size, width = len(rows.lengths), int(rows.lengths.max(initial=1))
    if len(rows.values) == size * width:
        return torch.from_numpy(rows.values.reshape(size, width).copy())
    table = np.full((size, width), fill, rows.values.dtype)
    table[np.arange(width) < rows.lengths[:, None]] = rows.values
    return torch.from_numpy(table)


def refuse_while_exporting(key: str) -> None:
    """What is computed on the host would become a constant of the exported model."""
    if torch.compiler.is_exporting():
        raise ConfigError(
            f"The feature {key!r} is turned into ids outside the model, so it cannot be an input "
            "of ONNX. Export with the result of feature_column.encode_features as the example."
        )


def _as_array(value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        return (value.float() if value.is_floating_point() else value).numpy(force=True)
    # NumPy's own strings would drop final zero bytes, and take numbers among them for text.
    return np.array(value, object) if isinstance(value, list | tuple) else np.asarray(value)


def _typed(key: str, values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.kind in "biuf":
        return values.astype(np.float32 if values.dtype.kind == "f" else np.int64, copy=False)
    items = values.tolist()
    kinds = set(map(type, items))
    if kinds <= {bytes}:
        return values.astype(object, copy=False)
    if all(issubclass(kind, str | bytes) for kind in kinds):
        return as_bytes(items)
    if all(issubclass(kind, int | float | np.number) for kind in kinds):
        is_whole = all(issubclass(kind, int | np.integer) for kind in kinds)
        return np.array(items, np.int64 if is_whole else np.float32)
    names = " and ".join(sorted(kind.__name__ for kind in kinds))
    raise ConfigError(
        f"The feature {key!r} must hold only strings or only numbers, but it holds {names}. "
        'Write a missing value as "" or -1.'
    )


def _check_has_rows(key: str, axes: int) -> None:
    if not axes:
        raise ConfigError(
            f"The feature {key!r} is a single value. Give a batch, with a first axis."
        )
