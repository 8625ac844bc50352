"""`tf.feature_column`, with TensorFlow's names, ids and order of columns."""

from torchport.feature_column.base import make_parse_example_spec
from torchport.feature_column.categorical import (
    categorical_column_with_hash_bucket,
    categorical_column_with_identity,
    weighted_categorical_column,
)
from torchport.feature_column.crossed import crossed_column
from torchport.feature_column.dense import (
    embedding_column,
    indicator_column,
    shared_embedding_columns,
)
from torchport.feature_column.encoding import encode_features
from torchport.feature_column.layers import DenseFeatures
from torchport.feature_column.numeric import bucketized_column, numeric_column
from torchport.feature_column.vocabulary import (
    categorical_column_with_vocabulary_file,
    categorical_column_with_vocabulary_list,
)

__all__ = [
    "DenseFeatures",
    "bucketized_column",
    "categorical_column_with_hash_bucket",
    "categorical_column_with_identity",
    "categorical_column_with_vocabulary_file",
    "categorical_column_with_vocabulary_list",
    "crossed_column",
    "embedding_column",
    "encode_features",
    "indicator_column",
    "make_parse_example_spec",
    "numeric_column",
    "shared_embedding_columns",
    "weighted_categorical_column",
]
