"""Categorical columns whose ids are the values themselves or their hashes, and weights for ids."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport.feature_column.base import (
    CategoricalColumn,
    Ids,
    ParseSpec,
    checked_column,
    checked_key,
    make_parse_example_spec,
    stored_dtype,
)
from torchport.feature_column.features import (
    Features,
    get_feature,
    is_dense_tensor,
    is_sparse,
    padded,
    read_present,
    read_rows,
    select,
)
from torchport.feature_column.hashing import hash_buckets
from torchport_compat.checks import count, optional_count
from torchport_compat.errors import ConfigError
from torchport_compat.records.features import Ragged, VarLenFeature


def categorical_column_with_identity(
    key: str, num_buckets: int, default_value: int | None = None
) -> "IdentityColumn":
    """Integers that are their own ids.

    Args:
        key: The feature's name.
        num_buckets: The ids run from 0 to below this.
        default_value: The id of a value outside that range, which is otherwise an error.

    Returns:
        A categorical column.

    Example:
        >>> categorical_column_with_identity("weekday", 7).num_buckets
        7
    """
    size = count("num_buckets", num_buckets)
    default = optional_count("default_value", default_value, 0)
    if default is not None and default >= size:
        raise ConfigError(f"default_value must be below num_buckets, {size}, but it is {default}.")
    return IdentityColumn(checked_key(key), size, default)


def categorical_column_with_hash_bucket(
    key: str, hash_bucket_size: int, dtype: Any = "string"
) -> "HashedColumn":
    """Strings or integers, whose ids are TensorFlow's hashes of them.

    Args:
        key: The feature's name.
        hash_bucket_size: The number of ids.
        dtype: "string" or "int64".

    Returns:
        A categorical column.

    Example:
        >>> categorical_column_with_hash_bucket("query", 10_000).name
        'query'
    """
    size = count("hash_bucket_size", hash_bucket_size)
    return HashedColumn(checked_key(key), size, stored_dtype(dtype, ("string", "int64")))


def weighted_categorical_column(
    categorical_column: CategoricalColumn, weight_feature_key: str, dtype: Any = "float32"
) -> "WeightedColumn":
    """A categorical column whose ids each have a weight.

    Args:
        categorical_column: Gives the ids.
        weight_feature_key: The feature with one weight for each. In a dense one, 0 is padding.
        dtype: The type to parse the weights as: "float32" or "int64".

    Returns:
        A categorical column.

    Example:
        >>> words = categorical_column_with_hash_bucket("words", 1000)
        >>> weighted_categorical_column(words, "counts").name
        'words_weighted_by_counts'
    """
    checked_column("weighted_categorical_column", categorical_column, CategoricalColumn)
    if isinstance(categorical_column, WeightedColumn):
        raise ConfigError(f"{categorical_column.name!r} has weights already.")
    dtype = stored_dtype(dtype, ("float32", "int64"))
    return WeightedColumn(categorical_column, checked_key(weight_feature_key), dtype)


@dataclass(frozen=True)
class KeyedColumn(CategoricalColumn):
    """A categorical column of one feature."""

    key: str

    @property
    def name(self) -> str:
        return self.key


@dataclass(frozen=True)
class IdentityColumn(KeyedColumn):
    size: int
    default_value: int | None

    @property
    def parse_example_spec(self) -> ParseSpec:
        return {self.key: VarLenFeature("int64")}

    @property
    def num_buckets(self) -> int:
        return self.size

    def ragged_ids(self, features: Features) -> Ragged:
        lengths, values = read_present(features, self.key, "int64")
        ids = torch.tensor(values)
        return Ragged(lengths, self._in_range(ids, ids < 0).numpy())

    def padded_ids(self, features: Features) -> Ids:
        values = get_feature(features, self.key)
        if not is_dense_tensor(values) or values.is_floating_point() or not values.ndim:
            return super().padded_ids(features)
        ids = values.long().unsqueeze(1) if values.ndim == 1 else values.long().flatten(1)
        return Ids(self._in_range(ids, ids < -1))

    def _in_range(self, ids: Tensor, is_below: Tensor) -> Tensor:
        is_outside = is_below | (ids >= self.size)
        if self.default_value is not None:
            return ids.masked_fill(is_outside, self.default_value)
        if not torch.compiler.is_exporting() and is_outside.any():
            raise ConfigError(
                f"The feature {self.key!r} holds {ids[is_outside][0]}, but its ids run from 0 to "
                f"{self.size - 1}. Raise num_buckets, or give the column a default_value."
            )
        return ids


@dataclass(frozen=True)
class HashedColumn(KeyedColumn):
    hash_bucket_size: int
    dtype: str

    @property
    def parse_example_spec(self) -> ParseSpec:
        return {self.key: VarLenFeature(self.dtype)}

    @property
    def num_buckets(self) -> int:
        return self.hash_bucket_size

    def ragged_ids(self, features: Features) -> Ragged:
        lengths, values = read_present(features, self.key, self.dtype)
        return Ragged(lengths, hash_buckets(values, self.hash_bucket_size))


@dataclass(frozen=True)
class WeightedColumn(CategoricalColumn):
    categorical_column: CategoricalColumn
    weight_feature_key: str
    dtype: str

    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_weighted_by_{self.weight_feature_key}"

    @property
    def parse_example_spec(self) -> ParseSpec:
        spec = make_parse_example_spec([self.categorical_column])
        if self.weight_feature_key in spec:
            raise ConfigError(f"{self.weight_feature_key!r} cannot hold both ids and weights.")
        return {**spec, self.weight_feature_key: VarLenFeature(self.dtype)}

    @property
    def num_buckets(self) -> int:
        return self.categorical_column.num_buckets

    def ragged_ids(self, features: Features) -> Ragged:
        return self.categorical_column.ragged_ids(features)

    def padded_ids(self, features: Features) -> Ids:
        key = self.weight_feature_key
        ids, weights = self.ragged_ids(features), read_rows(features, key)
        if weights.values.dtype == object and len(weights.values):
            raise ConfigError(f"The weights {key!r} must be numbers, but they are strings.")
        if not is_sparse(features[key]):
            weights = select(weights, weights.values != 0)
        if not np.array_equal(ids.lengths, weights.lengths):
            raise ConfigError(
                f"{key!r} must have one weight for each id of {self.categorical_column.name!r}. "
                "In an array a weight of 0 is padding; for a true 0, give lists of lists."
            )
        weights = Ragged(weights.lengths, weights.values.astype(np.float32))
        return Ids(padded(ids, -1), padded(weights, 0))
