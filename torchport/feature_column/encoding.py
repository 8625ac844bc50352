"""The part of the columns' work that stays outside an exported model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchport.feature_column.base import IDS, WEIGHTS, CategoricalColumn, Column, as_columns
from torchport.feature_column.categorical import IdentityColumn
from torchport.feature_column.features import Features, is_sparse, padded, read_numbers, read_rows
from torchport.feature_column.numeric import BucketizedColumn, NumericColumn
from torchport_compat.errors import ConfigError
from torchport_compat.records.features import Ragged


def encode_features(features: Features, feature_columns: Iterable[Column]) -> dict[str, Any]:
    """Hash, look up and cross a batch, so that only numbers are left: an ONNX model's inputs.

    Layers give the same results for these as for the features themselves.

    Args:
        features: A batch of features.
        feature_columns: The columns of the model.

    Returns:
        NumPy arrays. The features of numeric, bucketized and identity columns keep their keys.
        Any other column gives `<name>/ids`, padded with -1, and `<name>/weights` if it has them.

    Example:
        >>> from torchport import feature_column as fc
        >>> sizes = fc.categorical_column_with_vocabulary_list("sizes", ["S", "L"])
        >>> encode_features({"sizes": [["L", "S"], ["L"]]}, [sizes])["sizes/ids"].tolist()
        [[1, 0], [1, -1]]
    """
    numbers: dict[str, NDArray[Any]] = {}
    ids: dict[str, NDArray[Any]] = {}
    sources: dict[str, CategoricalColumn] = {}
    for column in as_columns("feature_columns", feature_columns):
        source = _source(column)
        if isinstance(source, NumericColumn):
            values = read_numbers(features, source.key)
            is_whole = source.dtype == "int64" and not values.is_floating_point()
            numbers[source.key] = (values.long() if is_whole else values.float()).numpy(force=True)
        elif isinstance(source, IdentityColumn):
            ids[source.key] = _integers(features, source)
        elif isinstance(source, CategoricalColumn):
            if sources.setdefault(column.name, source) != source:
                raise ConfigError(
                    f"Two columns with different ids are called {column.name!r}, which ONNX "
                    "cannot tell apart. Give one a copy of the feature under another key."
                )
            for suffix, tensor in zip((IDS, WEIGHTS), source.padded_ids(features), strict=True):
                if tensor is not None:
                    ids[column.name + suffix] = tensor.numpy(force=True)
    return numbers | ids


def _integers(features: Features, column: IdentityColumn) -> NDArray[Any]:
    column.ragged_ids(features)  # refuses values that are out of range
    if not is_sparse(features[column.key]):
        return read_numbers(features, column.key).long().numpy(force=True)
    lengths, values = read_rows(features, column.key)
    # In a sparse feature -1 is out of range like any other, and must not pass for padding.
    return padded(Ragged(lengths, np.where(values == -1, -2, values).astype(np.int64)), -1).numpy()


def ragged_axes(inputs: Features, feature_columns: Iterable[Column]) -> dict[str, dict[int, str]]:
    """The `dynamic_axes` of encoded features, which let an example have any number of ids."""
    columns, axes = list(feature_columns), {}
    numbers = {_source(c).name for c in columns if isinstance(_source(c), NumericColumn)}
    for key, values in inputs.items():
        if key not in numbers and values.ndim == 2:
            axes[key] = {1: f"{key.removesuffix(IDS).removesuffix(WEIGHTS)}_length"}
    return axes


def _source(column: Column) -> Column:
    source = column.categorical or column
    return source.source_column if isinstance(source, BucketizedColumn) else source
