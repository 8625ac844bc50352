"""`LinearClassifier` and `LinearRegressor`."""

from collections.abc import Iterable

from torchport.estimator.canned.base import CannedEstimator, Config
from torchport.estimator.canned.module import CannedModule
from torchport.estimator.canned.networks import CannedNetwork
from torchport.estimator.canned.optimizers import OptimizerFn, optimizer_fn
from torchport.estimator.canned.task import Task, WeightColumn, classification, regression
from torchport.feature_column.base import Column
from torchport.feature_column.layers import LinearModel
from torchport_compat.files import StrPath

_LEARNING_RATE = 0.2


class LinearClassifier(CannedEstimator):
    """`tf.estimator.LinearClassifier`: logistic regression over feature columns.

    Args:
        feature_columns: Columns of any kind.
        model_dir: The run's folder, which may hold a run of TensorFlow's estimator.
        n_classes: The number of classes. Labels are their indices.
        weight_column: The feature, or numeric column, that weights each example.
        label_vocabulary: The names of the classes, if the labels are those.
        optimizer: "Adagrad", "Adam", "Ftrl", "RMSProp" or "SGD", at a rate of 0.2; or a function
            from the parameters to an optimizer.
        config: A RunConfig, or a dictionary or file of its settings.
        partitioner: Ignored. Variables are whole here, and TensorFlow's parts are joined.
        warm_start_from: A checkpoint of either kind whose weights start a new run.
        loss_reduction: "sum", "sum_over_batch_size", "mean" or "sum_by_nonzero_weights".
        sparse_combiner: How the weights of an example's ids combine: "sum", "mean" or "sqrtn".

    Example:
        >>> city = torchport.feature_column.categorical_column_with_hash_bucket("city", 100)
        >>> input_fn = torchport.array_input_fn({"city": ["Oslo", "Lima"]}, [0, 1])
        >>> LinearClassifier([city]).train(input_fn, steps=2).evaluate(input_fn)["accuracy"]
        1.0
    """

    def __init__(
        self,
        feature_columns: Iterable[Column],
        model_dir: StrPath | None = None,
        n_classes: int = 2,
        weight_column: WeightColumn = None,
        label_vocabulary: Iterable[str | bytes] | None = None,
        optimizer: str | OptimizerFn | None = "Ftrl",
        config: Config = None,
        partitioner: object = None,
        warm_start_from: StrPath | None = None,
        loss_reduction: str = "sum",
        sparse_combiner: str = "sum",
    ) -> None:
        task = classification(n_classes, weight_column, label_vocabulary, loss_reduction)
        module = _module(task, feature_columns, optimizer, sparse_combiner)
        super().__init__(module, model_dir, config, warm_start_from=warm_start_from)


class LinearRegressor(CannedEstimator):
    """`tf.estimator.LinearRegressor`: least squares over feature columns.

    It takes the arguments of `LinearClassifier`, with this one in place of the classes.

    Args:
        label_dimension: How many numbers each label has.

    Example:
        >>> estimator = LinearRegressor([torchport.feature_column.numeric_column("x")])
        >>> next(estimator.predict(torchport.array_input_fn({"x": [1.0]})))
        {'predictions': array([0.], dtype=float32)}
    """

    def __init__(
        self,
        feature_columns: Iterable[Column],
        model_dir: StrPath | None = None,
        label_dimension: int = 1,
        weight_column: WeightColumn = None,
        optimizer: str | OptimizerFn | None = "Ftrl",
        config: Config = None,
        partitioner: object = None,
        warm_start_from: StrPath | None = None,
        loss_reduction: str = "sum",
        sparse_combiner: str = "sum",
    ) -> None:
        task = regression(label_dimension, weight_column, loss_reduction)
        module = _module(task, feature_columns, optimizer, sparse_combiner)
        super().__init__(module, model_dir, config, warm_start_from=warm_start_from)


def _module(
    task: Task, columns: Iterable[Column], optimizer: str | OptimizerFn | None, combiner: str
) -> CannedModule:
    linear = LinearModel(columns, task.head.logits_dimension, combiner)
    # TensorFlow lowers the rate for many columns only if no optimizer is named, not even "Ftrl".
    rate = _LEARNING_RATE if optimizer else min(_LEARNING_RATE, len(linear.columns) ** -0.5)
    optimizers = {"linear": optimizer_fn(optimizer or "Ftrl", rate)}
    return CannedModule(CannedNetwork(linear=linear), task, optimizers)
