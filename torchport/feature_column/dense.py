"""The columns that make a categorical one dense: counts of its ids, or vectors for them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch import Tensor

from torchport.feature_column.base import (
    CategoricalColumn,
    DenseColumn,
    FixedDenseColumn,
    ParseSpec,
    checked_column,
)
from torchport.feature_column.features import Features
from torchport.feature_column.tables import COMBINERS, TableSpec
from torchport.nn.initializers import Initializer
from torchport_compat.checks import choice, count, optional_amount, switch
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath


def indicator_column(categorical_column: CategoricalColumn) -> "IndicatorColumn":
    """A multi-hot vector: how often each id occurs in an example, or the sum of its weights.

    Args:
        categorical_column: Gives the ids.

    Returns:
        A dense column, with one value for each possible id.

    Example:
        >>> from torchport.feature_column import categorical_column_with_identity
        >>> indicator_column(categorical_column_with_identity("weekday", 7)).width
        7
    """
    checked_column("indicator_column", categorical_column, CategoricalColumn)
    return IndicatorColumn(categorical_column)


def embedding_column(
    categorical_column: CategoricalColumn,
    dimension: int,
    combiner: str = "mean",
    initializer: Initializer | None = None,
    ckpt_to_load_from: StrPath | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
) -> "EmbeddingColumn":
    """A learned vector for each id, combined over each example's ids.

    Args:
        categorical_column: Gives the ids.
        dimension: The length of a vector.
        combiner: The weighted "sum"; that over the sum of the weights ("mean"); or over the root of
            the sum of their squares ("sqrtn"). The last two leave out weights of 0 or less.
        initializer: A name, or a function that fills the table in place. By default, a truncated
            normal with a deviation of `dimension ** -0.5`.
        ckpt_to_load_from: A TensorFlow checkpoint that has the first values instead.
        tensor_name_in_ckpt: Their name there.
        max_norm: Longer vectors are scaled to this length before they are combined.
        trainable: Whether the table learns.

    Returns:
        A dense column, of width `dimension`.

    Example:
        >>> from torchport.feature_column import categorical_column_with_hash_bucket
        >>> embedding_column(categorical_column_with_hash_bucket("city", 1000), 8).name
        'city_embedding'
    """
    checked_column("embedding_column", categorical_column, CategoricalColumn)
    source = None
    if ckpt_to_load_from is not None and tensor_name_in_ckpt is not None:
        source = (ckpt_to_load_from, tensor_name_in_ckpt)
    elif ckpt_to_load_from or tensor_name_in_ckpt:
        raise ConfigError("Give both ckpt_to_load_from and tensor_name_in_ckpt, or neither.")
    table = TableSpec(
        f"{categorical_column.name}_embedding",
        categorical_column.num_buckets,
        count("dimension", dimension),
        initializer,
        switch("trainable", trainable),
        source,
    )
    combiner, most = choice("combiner", combiner, COMBINERS), optional_amount("max_norm", max_norm)
    return EmbeddingColumn(categorical_column, table, combiner, most)


def shared_embedding_columns(
    categorical_columns: Iterable[CategoricalColumn],
    dimension: int,
    combiner: str = "mean",
    initializer: Initializer | None = None,
    shared_embedding_collection_name: str | None = None,
    ckpt_to_load_from: StrPath | None = None,
    tensor_name_in_ckpt: str | None = None,
    max_norm: float | None = None,
    trainable: bool = True,
) -> list["EmbeddingColumn"]:
    """Embed several categorical columns with one shared table.

    It takes the arguments of `embedding_column`, except for these.

    Args:
        categorical_columns: Columns with the same number of ids.
        shared_embedding_collection_name: The table's name.

    Returns:
        A dense column for each categorical one, in the same order.

    Example:
        >>> from torchport.feature_column import categorical_column_with_identity
        >>> items = [categorical_column_with_identity(key, 50) for key in ("seen", "bought")]
        >>> [column.name for column in shared_embedding_columns(items, 8)]
        ['seen_shared_embedding', 'bought_shared_embedding']
    """
    options = (initializer, ckpt_to_load_from, tensor_name_in_ckpt, max_norm, trainable)
    columns = [
        embedding_column(each, dimension, combiner, *options) for each in categorical_columns
    ]
    sizes = {column.categorical.name: column.table.rows for column in columns}
    if len(set(sizes.values())) != 1:
        raise ConfigError(f"Columns that share a table need the same number of ids, not {sizes}.")
    name = shared_embedding_collection_name or "_".join([*sorted(sizes), "shared_embedding"])
    table = replace(columns[0].table, name=name, is_shared=True)
    return [replace(column, table=table) for column in columns]


@dataclass(frozen=True)
class _OverIds(DenseColumn):
    categorical_column: CategoricalColumn

    @property
    def parse_example_spec(self) -> ParseSpec:
        return self.categorical_column.parse_example_spec

    @property
    def categorical(self) -> CategoricalColumn:
        return self.categorical_column


@dataclass(frozen=True)
class IndicatorColumn(_OverIds, FixedDenseColumn):
    @property
    def name(self) -> str:
        return f"{self.categorical_column.name}_indicator"

    @property
    def width(self) -> int:
        return self.categorical_column.num_buckets

    def dense(self, features: Features) -> Tensor:
        ids, weights = self.find_ids(features)
        present = (ids >= 0) & (ids < self.width)  # a vocabulary's default may lie past its end
        amounts = present.float() if weights is None else present * weights
        return amounts.new_zeros(ids.shape[0], self.width).scatter_add(1, ids * present, amounts)


@dataclass(frozen=True)
class EmbeddingColumn(_OverIds):
    table: TableSpec
    combiner: str
    max_norm: float | None

    @property
    def name(self) -> str:
        kind = "shared_embedding" if self.table.is_shared else "embedding"
        return f"{self.categorical_column.name}_{kind}"

    @property
    def width(self) -> int:
        return self.table.dimension
