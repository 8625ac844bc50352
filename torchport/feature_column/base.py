"""The kinds of column. A column is a description: its weights belong to the layer that uses it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from torchport.feature_column.features import Features, padded
from torchport_compat.errors import ConfigError
from torchport_compat.records.features import FixedLenFeature, Ragged, VarLenFeature, dtype_name

ParseSpec = dict[str, FixedLenFeature | VarLenFeature]

IDS, WEIGHTS = "/ids", "/weights"  # the ends of the keys that `encode_features` gives


class Ids(NamedTuple):
    """Each example's ids as `[batch, longest]`, where one below 0 is none, and any weights."""

    ids: Tensor
    weights: Tensor | None = None


class SharedIds(dict[str, Any]):
    """One batch of features, for which each categorical column finds its ids only once."""

    def __init__(self, features: Features) -> None:
        super().__init__(features)
        self.ids: dict[int, Ids] = {}


class Column(ABC):
    """Says how to turn some features into numbers."""

    @property
    @abstractmethod
    def name(self) -> str:
        """TensorFlow's name, by which a layer orders its columns and names their variables."""

    @property
    @abstractmethod
    def parse_example_spec(self) -> ParseSpec:
        """The features that it reads."""

    @property
    def categorical(self) -> "CategoricalColumn | None":
        """The column whose ids it uses, if any."""
        return None

    def find_ids(self, features: Features) -> Ids:
        """The ids of `categorical`, or those that `encode_features` has found already."""
        assert self.categorical is not None
        if isinstance(features, Mapping) and self.name + IDS in features:
            return Ids(features[self.name + IDS], features.get(self.name + WEIGHTS))
        found = features.ids if isinstance(features, SharedIds) else {}
        if (key := id(self.categorical)) not in found:
            found[key] = self.categorical.padded_ids(features)
        return found[key]


class CategoricalColumn(Column):
    """Gives each example any number of ids below `num_buckets`."""

    @property
    @abstractmethod
    def num_buckets(self) -> int: ...

    @property
    def categorical(self) -> "CategoricalColumn":
        return self

    @abstractmethod
    def ragged_ids(self, features: Features) -> Ragged:
        """The ids on the host. A value that is not in a vocabulary has -1."""

    def padded_ids(self, features: Features) -> Ids:
        return Ids(padded(self.ragged_ids(features), -1))


class DenseColumn(Column):
    """Gives each example `width` numbers."""

    @property
    @abstractmethod
    def width(self) -> int: ...


class FixedDenseColumn(DenseColumn):
    """A dense column that has no weights."""

    @abstractmethod
    def dense(self, features: Features) -> Tensor:
        """The numbers, as `[batch, width]`."""


def make_parse_example_spec(feature_columns: Iterable[Column]) -> ParseSpec:
    """List the features that some columns read from a record.

    Args:
        feature_columns: The columns.

    Returns:
        A dictionary of features, for `parse_example` and `tfrecord_input_fn`.

    Example:
        >>> from torchport.feature_column import categorical_column_with_hash_bucket
        >>> make_parse_example_spec([categorical_column_with_hash_bucket("city", 100)])
        {'city': VarLenFeature(dtype='string')}
    """
    spec: ParseSpec = {}
    for column in as_columns("feature_columns", feature_columns):
        for key, feature in column.parse_example_spec.items():
            if spec.setdefault(key, feature) != feature:
                raise ConfigError(
                    f"The columns parse {key!r} both as {spec[key]} and as {feature}. "
                    "Write that feature's spec yourself."
                )
    return spec


def as_columns(argument: str, columns: Any) -> list[Column]:
    """A list of the columns that were given, which may be a single one."""
    is_many = isinstance(columns, Iterable) and not isinstance(columns, Mapping | str)
    return [checked_column(argument, column) for column in (columns if is_many else [columns])]


def checked_column(argument: str, column: Any, kind: Any = Column) -> Any:
    if not isinstance(column, kind):
        wanted = kind.__name__.removesuffix("Column").lower() or "feature"
        found = f"the {type(column).__name__} {column.name!r}" if isinstance(column, Column) else ""
        raise ConfigError(
            f"{argument} takes {wanted} columns from torchport.feature_column, not "
            f"{found or repr(column)}."
        )
    return column


def in_order(argument: str, columns: Any) -> list[Column]:
    """The columns of one layer, sorted by name as TensorFlow sorts them."""
    by_name: dict[str, Column] = {}
    for column in as_columns(argument, columns):
        if column.name in by_name:
            raise ConfigError(
                f"Two of {argument} are called {column.name!r}. Drop one, or give it a copy of "
                "the feature under another key."
            )
        by_name[column.name] = column
    if not by_name:
        raise ConfigError(f"{argument} is empty. Give at least one column.")
    return [by_name[name] for name in sorted(by_name)]


def checked_key(key: Any) -> str:
    if not isinstance(key, str):
        raise ConfigError(f"A column's key must be a feature's name, not {key!r}.")
    return key


def stored_dtype(dtype: Any, allowed: tuple[str, str]) -> str:
    """The type that an Example stores `dtype` as."""
    name = dtype_name(dtype)
    stored = "int64" if "int" in name else "float32" if "float" in name else name
    if stored not in allowed:
        raise ConfigError(f"dtype must be {allowed[0]!r} or {allowed[1]!r} here, not {dtype!r}.")
    return stored
