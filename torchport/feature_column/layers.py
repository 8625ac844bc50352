"""The layers that hold columns' weights: a network's input layer, and the linear model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchport.feature_column.base import (
    CategoricalColumn,
    Column,
    DenseColumn,
    FixedDenseColumn,
    in_order,
)
from torchport.feature_column.dense import EmbeddingColumn
from torchport.feature_column.features import Features
from torchport.feature_column.tables import COMBINERS, Table, TableSpec
from torchport.nn import Dense
from torchport_compat.checks import choice, count, switch
from torchport_compat.errors import ConfigError


class ColumnLayer(nn.Module):
    """A layer over some columns, which holds the tables of their embeddings.

    Attributes:
        columns: The columns, sorted by name.
    """

    _like: Tensor

    def __init__(
        self, columns: Sequence[Column], *, sparse: bool, shared: Mapping[str, Table] | None = None
    ) -> None:
        super().__init__()
        self.columns = columns
        self._children: dict[tuple[str, str], str] = {}
        # It follows the module's device and dtype, which a layer with no weights has to know too.
        self.register_buffer("_like", torch.empty(0), persistent=False)
        for column in columns:
            if isinstance(column, EmbeddingColumn):
                self._add_table(column.table, sparse, shared or {})

    def tables(self, *, shared_only: bool = False) -> dict[str, Table]:
        """The embeddings' tables, by TensorFlow's names for them."""
        tables = {name: self._child(kind, name) for kind, name in self._children if kind == "table"}
        return {name: t for name, t in tables.items() if t.spec.is_shared or not shared_only}

    def _dense(self, column: Column, features: Features) -> Tensor:
        if isinstance(column, EmbeddingColumn):
            table: Table = self._child("table", column.table.name)
            return table.combine(column.find_ids(features), column.combiner, column.max_norm)
        assert isinstance(column, FixedDenseColumn)
        return column.dense(features).to(self._like.device, self._like.dtype)

    def _add_table(self, spec: TableSpec, sparse: bool, shared: Mapping[str, Table]) -> None:
        table = self.tables().get(spec.name) or shared.get(spec.name) or Table(spec, sparse=sparse)
        if table.weight.shape != (spec.rows, spec.dimension):
            raise ConfigError(f"Two tables of different shapes are called {spec.name!r}.")
        if ("table", spec.name) not in self._children:
            self._add_child("table", spec.name, table, spec.name)

    def _add_child(self, kind: str, name: str, child: nn.Module, attribute: str) -> None:
        attribute = attribute.replace(".", "_")
        while hasattr(self, attribute):
            attribute += "_"
        self.add_module(attribute, child)
        self._children[kind, name] = attribute

    def _child(self, kind: str, name: str) -> Any:
        return getattr(self, self._children[kind, name])

    def _check_sizes(self, parts: Sequence[Tensor]) -> None:
        if torch.compiler.is_exporting():
            return
        for column, part in zip(self.columns, parts, strict=True):
            if part.shape[0] != parts[0].shape[0]:
                raise ConfigError(
                    f"The batch has {len(parts[0])} examples for {self.columns[0].name!r}, but "
                    f"{len(part)} for {column.name!r}. Check what input_fn yields."
                )


class DenseFeatures(ColumnLayer):
    """From a dictionary of features to `[batch, out_features]`: the columns, sorted by name.

    It takes the place of `tf.keras.layers.DenseFeatures` and `tf.feature_column.input_layer`.

    Args:
        feature_columns: Numeric, bucketized, indicator and embedding columns.
        trainable: Whether the embeddings learn.
        sparse: Whether their gradients are sparse, as TensorFlow's are. All of `torchport.optim`
            takes those, but few of torch's own optimizers do.

    Example:
        >>> from torchport import feature_column as fc
        >>> size = fc.categorical_column_with_vocabulary_list("size", ["S", "L"])
        >>> layer = DenseFeatures([fc.indicator_column(size), fc.numeric_column("age")])
        >>> layer({"age": [31.0], "size": ["L"]})
        tensor([[31.,  0.,  1.]])
    """

    def __init__(
        self, feature_columns: Iterable[Column], trainable: bool = True, *, sparse: bool = False
    ) -> None:
        columns = in_order("feature_columns", feature_columns)
        super().__init__(columns, sparse=switch("sparse", sparse))
        self.out_features = sum(map(_dense_width, columns))
        if not switch("trainable", trainable):
            self.requires_grad_(False)

    def forward(self, features: Features) -> Tensor:
        parts = [self._dense(column, features) for column in self.columns]
        self._check_sizes(parts)
        return torch.cat(parts, 1)


class LinearModel(ColumnLayer):
    """A weighted sum of columns, plus a bias. All weights start at zero.

    Args:
        feature_columns: Columns of any kind. A categorical one has weights for each id.
        units: The number of sums.
        sparse_combiner: How the weights of an example's ids are combined.
        shared: Tables of shared embeddings that another layer has made.
    """

    def __init__(
        self,
        feature_columns: Iterable[Column],
        units: int = 1,
        sparse_combiner: str = "sum",
        shared: Mapping[str, Table] | None = None,
    ) -> None:
        super().__init__(in_order("feature_columns", feature_columns), sparse=True, shared=shared)
        self.sparse_combiner = choice("sparse_combiner", sparse_combiner, COMBINERS)
        self.bias = nn.Parameter(torch.zeros(count("units", units)))
        for column in self.columns:
            weights: nn.Module
            if isinstance(column, CategoricalColumn):
                spec = TableSpec(column.name, column.num_buckets, units, "zeros")
                weights = Table(spec, sparse=True)
            else:
                weights = Dense(_dense_width(column), units, False, kernel_initializer="zeros")
            self._add_child("weights", column.name, weights, f"{column.name}_weights")

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def column_weights(self) -> Iterator[tuple[Column, Table | Dense]]:
        """Each column with the layer that holds its weights."""
        return ((column, self._child("weights", column.name)) for column in self.columns)

    def forward(self, features: Features) -> Tensor:
        parts = [
            weights.combine(column.find_ids(features), self.sparse_combiner)
            if isinstance(weights, Table)
            else weights(self._dense(column, features))
            for column, weights in self.column_weights()
        ]
        self._check_sizes(parts)
        return sum(parts[1:], parts[0]) + self.bias


def _dense_width(column: Column) -> int:
    if not isinstance(column, DenseColumn):
        raise ConfigError(
            f"The column {column.name!r} is categorical, and a network needs numbers. "
            "Wrap it in embedding_column or indicator_column."
        )
    return column.width
