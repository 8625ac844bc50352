"""`DNNClassifier` and `DNNRegressor`."""

from collections.abc import Iterable

import torch

from torchport.estimator.canned.base import CannedEstimator, Config
from torchport.estimator.canned.module import CannedModule
from torchport.estimator.canned.networks import DNN, CannedNetwork
from torchport.estimator.canned.optimizers import OptimizerFn, optimizer_fn
from torchport.estimator.canned.task import Task, WeightColumn, classification, regression
from torchport.feature_column.base import Column
from torchport.nn.activations import Activation
from torchport_compat.files import StrPath

_LEARNING_RATE = 0.05


class DNNClassifier(CannedEstimator):
    """`tf.estimator.DNNClassifier`: dense layers over feature columns.

    It takes the arguments of `LinearClassifier`, with these changes and additions.

    Args:
        hidden_units: The width of each hidden layer.
        feature_columns: Numeric, bucketized, indicator and embedding columns.
        optimizer: An optimizer's name, which gets a learning rate of 0.05, or a function from the
            parameters to an optimizer.
        activation_fn: A function of a tensor, or None.
        dropout: The share of each hidden layer's outputs to drop.
        input_layer_partitioner: Ignored. A variable that TensorFlow partitioned is loaded whole.
        batch_norm: Whether each hidden layer ends with batch norm.

    Example:
        >>> estimator = DNNClassifier([8], [torchport.feature_column.numeric_column("age")])
        >>> input_fn = torchport.array_input_fn({"age": [0.2, 0.7]}, [0, 1])
        >>> estimator.train(input_fn, steps=3).evaluate(input_fn)["global_step"]
        3
    """

    def __init__(
        self,
        hidden_units: Iterable[int],
        feature_columns: Iterable[Column],
        model_dir: StrPath | None = None,
        n_classes: int = 2,
        weight_column: WeightColumn = None,
        label_vocabulary: Iterable[str | bytes] | None = None,
        optimizer: str | OptimizerFn = "Adagrad",
        activation_fn: str | Activation | None = torch.relu,
        dropout: float | None = None,
        input_layer_partitioner: object = None,
        config: Config = None,
        warm_start_from: StrPath | None = None,
        loss_reduction: str = "sum",
        batch_norm: bool = False,
    ) -> None:
        task = classification(n_classes, weight_column, label_vocabulary, loss_reduction)
        units = task.head.logits_dimension
        dnn = DNN(feature_columns, hidden_units, units, activation_fn, dropout, batch_norm)
        module = _module(task, dnn, optimizer)
        super().__init__(module, model_dir, config, warm_start_from=warm_start_from)


class DNNRegressor(CannedEstimator):
    """`tf.estimator.DNNRegressor`: dense layers over feature columns, with squared error.

    It takes the arguments of `DNNClassifier`, with this one in place of the classes.

    Args:
        label_dimension: How many numbers each label has.

    Example:
        >>> age = torchport.feature_column.numeric_column("age")
        >>> estimator = DNNRegressor([8], [age], label_dimension=2)
        >>> next(estimator.predict(torchport.array_input_fn({"age": [0.2]})))["predictions"].shape
        (2,)
    """

    def __init__(
        self,
        hidden_units: Iterable[int],
        feature_columns: Iterable[Column],
        model_dir: StrPath | None = None,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        optimizer: str | OptimizerFn = "Adagrad",
        activation_fn: str | Activation | None = torch.relu,
        dropout: float | None = None,
        input_layer_partitioner: object = None,
        config: Config = None,
        warm_start_from: StrPath | None = None,
        loss_reduction: str = "sum",
        batch_norm: bool = False,
    ) -> None:
        task = regression(label_dimension, weight_column, loss_reduction)
        units = task.head.logits_dimension
        dnn = DNN(feature_columns, hidden_units, units, activation_fn, dropout, batch_norm)
        module = _module(task, dnn, optimizer)
        super().__init__(module, model_dir, config, warm_start_from=warm_start_from)


def _module(task: Task, dnn: DNN, optimizer: str | OptimizerFn) -> CannedModule:
    return CannedModule(CannedNetwork(dnn), task, {"dnn": optimizer_fn(optimizer, _LEARNING_RATE)})
