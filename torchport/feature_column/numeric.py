"""Columns of numbers, as they are or in buckets."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport.feature_column.base import (
    CategoricalColumn,
    FixedDenseColumn,
    Ids,
    ParseSpec,
    checked_column,
    checked_key,
    stored_dtype,
)
from torchport.feature_column.features import Features, read_numbers, refuse_while_exporting
from torchport_compat.errors import ConfigError
from torchport_compat.records.features import FixedLenFeature, Ragged, checked_shape


def numeric_column(
    key: str,
    shape: Any = (1,),
    default_value: Any = None,
    dtype: Any = "float32",
    normalizer_fn: Callable[[Tensor], Tensor] | None = None,
) -> "NumericColumn":
    """A feature's numbers, flattened.

    Args:
        key: The feature's name.
        shape: Its shape in one example.
        default_value: One number, or all of them, to parse where a record lacks the feature.
        dtype: The type to parse: "float32" or "int64".
        normalizer_fn: A function from the batch's tensor to the tensor to use.

    Returns:
        A dense column.

    Example:
        >>> numeric_column("age", normalizer_fn=lambda age: (age - 40) / 20).width
        1
    """
    shape = checked_shape(shape)
    if not math.prod(shape):
        raise ConfigError(f"The shape of {key!r} must have no size of 0, but it is {list(shape)}.")
    if normalizer_fn is not None and not callable(normalizer_fn):
        raise ConfigError(f"normalizer_fn must be a function, not {normalizer_fn!r}.")
    if default_value is not None:
        given = np.ravel(default_value).tolist()
        default_value = tuple(given if np.ndim(default_value) else given * math.prod(shape))
    dtype = stored_dtype(dtype, ("float32", "int64"))
    FixedLenFeature(shape, dtype, default_value)  # refuses a default that does not fit
    return NumericColumn(checked_key(key), shape, default_value, dtype, normalizer_fn)


def bucketized_column(
    source_column: "NumericColumn", boundaries: Iterable[float]
) -> "BucketizedColumn":
    """The bucket of each number: one-hot in a network, and an id in a cross or a linear model.

    Args:
        source_column: A numeric column of one axis. Its normalizer comes first.
        boundaries: Rising numbers. Each belongs to the bucket above it.

    Returns:
        A column that can serve as a dense or a categorical one.

    Example:
        >>> bucketized_column(numeric_column("age"), [18, 65]).num_buckets
        3
    """
    checked_column("bucketized_column", source_column, NumericColumn)
    edges = tuple(map(float, boundaries))
    if len(source_column.shape) > 1:
        raise ConfigError(f"Buckets need a column of one axis, not {list(source_column.shape)}.")
    if not edges or not all(low < high for low, high in pairwise(edges)):
        raise ConfigError(f"boundaries must be one or more rising numbers, not {list(edges)}.")
    return BucketizedColumn(source_column, edges)


@dataclass(frozen=True)
class NumericColumn(FixedDenseColumn):
    key: str
    shape: tuple[int, ...]
    default_value: tuple[float, ...] | None
    dtype: str
    normalizer_fn: Callable[[Tensor], Tensor] | None

    @property
    def name(self) -> str:
        return self.key

    @property
    def parse_example_spec(self) -> ParseSpec:
        return {self.key: FixedLenFeature(self.shape, self.dtype, self.default_value)}

    @property
    def width(self) -> int:
        return math.prod(self.shape)

    def dense(self, features: Features) -> Tensor:
        values = read_numbers(features, self.key)
        values = values.unsqueeze(1) if values.ndim == 1 else values
        if self.normalizer_fn is not None:
            values = torch.as_tensor(self.normalizer_fn(values))
        if math.prod(values.shape[1:]) != self.width:
            raise ConfigError(
                f"The column {self.key!r} has the shape {list(self.shape)}, but each example has "
                f"{list(values.shape[1:])}. Give numeric_column that shape."
            )
        return (values if values.is_floating_point() else values.float()).flatten(1)


@dataclass(frozen=True)
class BucketizedColumn(CategoricalColumn, FixedDenseColumn):
    source_column: NumericColumn
    boundaries: tuple[float, ...]

    @property
    def name(self) -> str:
        return f"{self.source_column.name}_bucketized"

    @property
    def parse_example_spec(self) -> ParseSpec:
        return self.source_column.parse_example_spec

    @property
    def num_buckets(self) -> int:
        return (len(self.boundaries) + 1) * self.source_column.width

    @property
    def width(self) -> int:
        return self.num_buckets

    def dense(self, features: Features) -> Tensor:
        buckets = self._buckets(features)
        each = torch.arange(len(self.boundaries) + 1, device=buckets.device)
        return (buckets.unsqueeze(-1) == each).flatten(1).float()

    def padded_ids(self, features: Features) -> Ids:
        buckets = self._buckets(features)
        firsts = torch.arange(0, self.num_buckets, len(self.boundaries) + 1, device=buckets.device)
        return Ids(buckets + firsts)

    def ragged_ids(self, features: Features) -> Ragged:
        refuse_while_exporting(self.name)
        ids = self.padded_ids(features).ids.numpy(force=True)
        return Ragged(np.full(len(ids), ids.shape[1]), ids.ravel())

    def _buckets(self, features: Features) -> Tensor:
        values = self.source_column.dense(features).float()
        # Unlike torch.bucketize, this exports. NaN goes to the last bucket, as in TensorFlow.
        above = values.unsqueeze(-1) < values.new_tensor(self.boundaries)
        return len(self.boundaries) - above.sum(-1)
