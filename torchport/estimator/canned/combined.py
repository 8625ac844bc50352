"""`DNNLinearCombinedClassifier` and `DNNLinearCombinedRegressor`: wide and deep models."""

from collections.abc import Iterable

import torch

from torchport.estimator.canned.base import CannedEstimator, Config
from torchport.estimator.canned.module import CannedModule
from torchport.estimator.canned.networks import DNN, CannedNetwork
from torchport.estimator.canned.optimizers import OptimizerFn, optimizer_fn
from torchport.estimator.canned.task import Task, WeightColumn, classification, regression
from torchport.feature_column.base import Column, as_columns
from torchport.feature_column.layers import LinearModel
from torchport.nn.activations import Activation
from torchport_compat.errors import ConfigError
from torchport_compat.files import StrPath

_DNN_LEARNING_RATE, _LINEAR_LEARNING_RATE = 0.001, 0.005


class DNNLinearCombinedClassifier(CannedEstimator):
    """`tf.estimator.DNNLinearCombinedClassifier`: the sum of a linear model and a DNN.

    Either part may be left out. It takes the arguments of `DNNClassifier`, except for these.

    Args:
        linear_feature_columns, linear_sparse_combiner: As for `LinearClassifier`, without the
            prefix.
        linear_optimizer: The linear model's optimizer. A name gets a learning rate of 0.005.
        dnn_feature_columns, dnn_hidden_units, dnn_activation_fn, dnn_dropout: As for
            `DNNClassifier`, without the prefix.
        dnn_optimizer: The DNN's optimizer. A name gets a learning rate of 0.001.

    Example:
        >>> from torchport import feature_column as fc
        >>> estimator = DNNLinearCombinedClassifier(
        ...     linear_feature_columns=[fc.crossed_column(["city", "job"], 1000)],
        ...     dnn_feature_columns=[fc.numeric_column("age")],
        ...     dnn_hidden_units=[16, 8],
        ... )
        >>> list(estimator.module.named_optimizers)
        ['dnn', 'linear']
    """

    def __init__(
        self,
        model_dir: StrPath | None = None,
        linear_feature_columns: Iterable[Column] | None = None,
        linear_optimizer: str | OptimizerFn = "Ftrl",
        dnn_feature_columns: Iterable[Column] | None = None,
        dnn_optimizer: str | OptimizerFn = "Adagrad",
        dnn_hidden_units: Iterable[int] | None = None,
        dnn_activation_fn: str | Activation | None = torch.relu,
        dnn_dropout: float | None = None,
        n_classes: int = 2,
        weight_column: WeightColumn = None,
        label_vocabulary: Iterable[str | bytes] | None = None,
        input_layer_partitioner: object = None,
        config: Config = None,
        warm_start_from: StrPath | None = None,
        loss_reduction: str = "sum",
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        task = classification(n_classes, weight_column, label_vocabulary, loss_reduction)
        dnn = _dnn(
            task, dnn_feature_columns, dnn_hidden_units, dnn_activation_fn, dnn_dropout, batch_norm
        )
        module = _module(
            task,
            dnn,
            dnn_optimizer,
            linear_feature_columns,
            linear_optimizer,
            linear_sparse_combiner,
        )
        super().__init__(module, model_dir, config, warm_start_from=warm_start_from)


class DNNLinearCombinedRegressor(CannedEstimator):
    """`tf.estimator.DNNLinearCombinedRegressor`: a linear model plus a DNN, with squared error.

    It takes the arguments of `DNNLinearCombinedClassifier`, with this one in place of the classes.

    Args:
        label_dimension: How many numbers each label has.

    Example:
        >>> age = torchport.feature_column.numeric_column("age")
        >>> estimator = DNNLinearCombinedRegressor(None, [age], "Ftrl", [age], "Adagrad", [8])
        >>> list(next(estimator.predict(torchport.array_input_fn({"age": [0.2]}))))
        ['predictions']
    """

    def __init__(
        self,
        model_dir: StrPath | None = None,
        linear_feature_columns: Iterable[Column] | None = None,
        linear_optimizer: str | OptimizerFn = "Ftrl",
        dnn_feature_columns: Iterable[Column] | None = None,
        dnn_optimizer: str | OptimizerFn = "Adagrad",
        dnn_hidden_units: Iterable[int] | None = None,
        dnn_activation_fn: str | Activation | None = torch.relu,
        dnn_dropout: float | None = None,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        input_layer_partitioner: object = None,
        config: Config = None,
        warm_start_from: StrPath | None = None,
        loss_reduction: str = "sum",
        batch_norm: bool = False,
        linear_sparse_combiner: str = "sum",
    ) -> None:
        task = regression(label_dimension, weight_column, loss_reduction)
        dnn = _dnn(
            task, dnn_feature_columns, dnn_hidden_units, dnn_activation_fn, dnn_dropout, batch_norm
        )
        module = _module(
            task,
            dnn,
            dnn_optimizer,
            linear_feature_columns,
            linear_optimizer,
            linear_sparse_combiner,
        )
        super().__init__(module, model_dir, config, warm_start_from=warm_start_from)


def _dnn(
    task: Task,
    columns: Iterable[Column] | None,
    hidden_units: Iterable[int] | None,
    activation: str | Activation | None,
    dropout: float | None,
    batch_norm: bool,
) -> DNN | None:
    if not (columns := as_columns("dnn_feature_columns", columns or ())):
        return None
    if hidden_units is None:
        raise ConfigError("dnn_feature_columns need dnn_hidden_units, such as [64, 32].")
    return DNN(columns, hidden_units, task.head.logits_dimension, activation, dropout, batch_norm)


def _module(
    task: Task,
    dnn: DNN | None,
    dnn_optimizer: str | OptimizerFn,
    linear_columns: Iterable[Column] | None,
    linear_optimizer: str | OptimizerFn,
    combiner: str,
) -> CannedModule:
    columns = as_columns("linear_feature_columns", linear_columns or ())
    if dnn is None and not columns:
        raise ConfigError("Give linear_feature_columns, dnn_feature_columns or both.")
    optimizers = {"dnn": optimizer_fn(dnn_optimizer, _DNN_LEARNING_RATE)}
    if not columns:
        return CannedModule(CannedNetwork(dnn), task, optimizers)
    shared = {} if dnn is None else dnn.input_layer.tables(shared_only=True)
    linear = LinearModel(columns, task.head.logits_dimension, combiner, shared)
    rate = min(_LINEAR_LEARNING_RATE, len(columns) ** -0.5)
    optimizers["linear"] = optimizer_fn(linear_optimizer, rate)
    return CannedModule(CannedNetwork(dnn, linear), task, optimizers)
