"""Losses and metrics from their names, and from other people's functions."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeVar

import torch.nn.functional as F
import torchmetrics
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from torchport.metrics import confusion, functional, losses, means
from torchport.metrics.losses import Loss
from torchport.metrics.shapes import aligned, class_indices, true_classes, with_same_rank
from torchport_compat.errors import ConfigError, suggest

T = TypeVar("T")

# Each is also known by its class's name. Case and underscores do not matter.
_LOSSES: dict[type[Loss], tuple[str, ...]] = {
    losses.MeanSquaredError: ("mse",),
    losses.MeanAbsoluteError: ("mae",),
    losses.MeanAbsolutePercentageError: ("mape",),
    losses.MeanSquaredLogError: ("msle", "mean_squared_logarithmic_error"),
    losses.KullbackLeiblerDivergence: ("kld", "kl_divergence"),
    losses.CosineProximity: ("cosine", "cosine_similarity"),
    losses.Hinge: (),
    losses.SquaredHinge: ("square_hinge",),
    losses.CategoricalHinge: (),
    losses.LogCosh: ("log_cosh_error",),
    losses.Huber: ("huber_loss",),
    losses.Poisson: (),
    losses.CategoricalCrossEntropy: ("ce",),
    losses.SparseCategoricalCrossEntropy: ("sce",),
    losses.BinaryCrossEntropy: ("bce",),
}
_METRICS: dict[type[Metric], tuple[str, ...]] = {
    means.BinaryAccuracy: ("bce_acc", "bce_accuracy"),
    means.CategoricalAccuracy: ("ce_acc", "ce_accuracy"),
    means.SparseCategoricalAccuracy: ("sce_acc", "sce_accuracy"),
    means.TopKCategoricalAccuracy: ("sparse_top_k_categorical_accuracy",),
    confusion.Precision: (),
    confusion.Recall: (),
    confusion.AUC: (),
    confusion.MeanIoU: (),
}
_PREDICTION_NAMES = re.compile(
    r"(y_?)?(input|output|out|pred|predict|prediction|predicted|logit|score|prob|hat)s?"
)
_TARGET_NAMES = re.compile(r"y|(y_?)?(true|truth|target|label|gt)s?")
_TORCH_LOGIT_LOSSES = (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits)
_TORCH_BINARY_LOSSES = (nn.BCELoss, F.binary_cross_entropy, *_TORCH_LOGIT_LOSSES)
_TORCH_CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss)


def get_loss(identifier: object) -> Loss:
    """Look up a loss, as `compile` does.

    Args:
        identifier: A name, a class, a function, or a `{"class_name": ..., "config": ...}`
            dictionary. A function is called as `f(y_true, y_pred)` and a torch module as
            `f(y_pred, y_true)`, unless the name of its first parameter (such as `input`, `logits`
            or `y_true`) says otherwise.

    Returns:
        A `Loss`, which takes `(y_true, y_pred)`.

    Example:
        >>> get_loss("mse")(torch.zeros(2), torch.tensor([1.0, 3.0]))
        tensor(5.)
    """
    if isinstance(identifier, str | Mapping):
        name, config = _name_and_config(identifier)
        if (found := _look_up(name, _LOSSES)) is None:
            raise _unknown("loss", name, _spellings(_LOSSES))
        return _construct(found, config)
    if isinstance(identifier, type):
        identifier = identifier()
    if isinstance(identifier, Loss):
        return identifier
    if not callable(identifier):
        raise ConfigError(f"A loss is a name, a Loss or a function, but this is {identifier!r}.")
    return _FunctionLoss(identifier)


def get_metric(identifier: object, *, loss: object = None, num_classes: int = 2) -> Metric:
    """Look up a metric, as `compile` does.

    Args:
        identifier: As for `get_loss`. Every loss is also a metric. A `Metric` is returned as it is.
        loss: The output's loss, which helps `"acc"` and `"accuracy"` to choose the right accuracy.
        num_classes: For `"mean_iou"`.

    Returns:
        A torchmetrics `Metric`, which takes `(predictions, targets)`.

    Example:
        >>> get_metric("mae")(torch.tensor([1.0, 3.0]), torch.zeros(2))
        tensor(2.)
    """
    if isinstance(identifier, str | Mapping):
        criterion = None if loss is None else get_loss(loss)
        return _named_metric(*_name_and_config(identifier), criterion, num_classes)
    if isinstance(identifier, type):
        identifier = identifier()
    if isinstance(identifier, Metric):
        return identifier
    if isinstance(identifier, MetricCollection):
        raise ConfigError("Give the metrics of a MetricCollection as a list.")
    if not callable(identifier):
        raise ConfigError(f"A metric is a name, a Metric or a function, not {identifier!r}.")
    return means.MeanMetricWrapper(get_loss(identifier).forward)


def metric_name(identifier: object) -> str:
    """The key for a metric's results: the name it was asked for by, or else its own."""
    if isinstance(identifier, str | Mapping):
        name, config = _name_and_config(identifier)
        return name if isinstance(identifier, str) else config.get("name") or _snake_case(name)
    if isinstance(given := getattr(identifier, "name", None), str):
        return given
    if type(identifier) is means.MeanMetricWrapper:
        return metric_name(identifier.function)
    if isinstance(identifier, partial):
        return metric_name(identifier.func)
    return _snake_case(getattr(identifier, "__name__", type(identifier).__name__).strip("<>"))


def feed_metric(metric: Metric, y_true: Tensor, y_pred: Tensor, axis: int = -1) -> None:
    """Update a metric of any origin with targets in the forms that Keras takes.

    torchmetrics' multiclass metrics want indices, and scores along axis 1. Given one-hot rows they
    would compare them with the scores as if both were labels, and report 0.
    """
    if not isinstance(metric, means.KerasNames) and isinstance(y_true, Tensor):
        kinds = [kind.__name__ for kind in type(metric).__mro__]
        are_scores = y_pred.is_floating_point() and y_pred.ndim > 1
        if are_scores and any(kind.startswith("Multiclass") for kind in kinds):
            y_true, y_pred = true_classes(y_true, y_pred, axis), y_pred.movedim(axis, 1)
        else:
            y_true = with_same_rank(y_true, y_pred)
            if any(kind.startswith(("Binary", "Multilabel")) for kind in kinds):
                y_true = y_true.long()
    metric.update(y_pred, y_true)


def takes_probabilities(loss: Loss) -> bool:
    """Whether a loss is one of the cross-entropies, made without `from_logits`."""
    kinds = losses.CategoricalCrossEntropy, losses.BinaryCrossEntropy
    return isinstance(loss, kinds) and not loss.from_logits


def class_axis(loss: Loss | None) -> int:
    """The axis along which a loss expects the classes."""
    return 1 if _wraps(loss, _TORCH_CLASS_LOSSES) else getattr(loss, "axis", -1)


class _FunctionLoss(Loss):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function
        self._predictions_first = _takes_predictions_first(function)

    def forward(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        y_true = with_same_rank(y_true, y_pred)
        if y_true.shape == y_pred.shape:
            if _wraps(self, _TORCH_BINARY_LOSSES + _TORCH_CLASS_LOSSES):
                y_true, y_pred = aligned(y_true, y_pred)
        elif _wraps(self, _TORCH_CLASS_LOSSES):
            y_true = class_indices(y_true, y_pred, 1)
        if self._predictions_first:
            return self.function(y_pred, y_true)
        return self.function(y_true, y_pred)


def _takes_predictions_first(function: Callable[..., Tensor]) -> bool:
    is_module = isinstance(function, nn.Module)
    try:
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
    except ValueError:  # built-in functions have no signature
        return True
    first = next(iter(parameters), "").lower()
    if _PREDICTION_NAMES.fullmatch(first):
        return True
    return is_module and not _TARGET_NAMES.fullmatch(first)


def _wraps(loss: Loss | None, kinds: tuple[object, ...]) -> bool:
    function = getattr(loss, "function", None)
    function = getattr(function, "func", function)
    return function in kinds or type(function) in kinds


def _named_metric(name: str, config: dict[str, Any], loss: Loss | None, classes: int) -> Metric:
    key = _key(name)
    if name == "Accuracy":
        return _construct(means.Accuracy, config)
    if key in ("acc", "accuracy"):
        return _accuracy_for(loss)
    if key == "cosinesimilarity":
        return means.MeanMetricWrapper(functional.cosine_similarity, **config)
    if key in ("rmse", "rootmeansquarederror"):
        return _RootMeanSquaredError()
    if key == "auc":
        config = {"from_logits": _takes_logits(loss), **config}
    if key == "meaniou":
        config = {"num_classes": classes, "axis": class_axis(loss), **config}
    if metric := _look_up(name, _METRICS):
        return _construct(metric, config)
    if formula := _look_up(name, _LOSSES):
        return means.MeanMetricWrapper(_construct(formula, config).forward)
    raise _unknown("metric", name, ["acc", "accuracy", "rmse", *_spellings(_METRICS | _LOSSES)])


class _RootMeanSquaredError(torchmetrics.MeanSquaredError):
    def __init__(self) -> None:
        super().__init__(squared=False)

    def update(self, preds: Tensor, target: Tensor) -> None:
        target, preds = aligned(target, preds)
        super().update(preds.flatten(), target.flatten())


def _takes_logits(loss: Loss | None) -> bool:
    return getattr(loss, "from_logits", False) or _wraps(loss, _TORCH_LOGIT_LOSSES)


def _accuracy_for(loss: Loss | None) -> Metric:
    is_binary = isinstance(loss, losses.BinaryCrossEntropy) or _wraps(loss, _TORCH_BINARY_LOSSES)
    is_signed = _takes_logits(loss) or isinstance(loss, losses.Hinge | losses.SquaredHinge)
    return means.MeanMetricWrapper(
        _accuracy, is_binary=is_binary, threshold=0.0 if is_signed else 0.5, axis=class_axis(loss)
    )


def _accuracy(
    y_true: Tensor, y_pred: Tensor, is_binary: bool, threshold: float, axis: int
) -> Tensor:
    if not y_pred.is_floating_point():
        return functional.exact_accuracy(y_true, y_pred)
    if is_binary or y_pred.ndim < 2 or y_pred.shape[axis] == 1:
        return functional.binary_accuracy(y_true, y_pred, threshold)
    return functional.categorical_accuracy(y_true, y_pred, axis)


def _name_and_config(identifier: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    if isinstance(identifier, str):
        return identifier, {}
    if "class_name" not in identifier:
        raise ConfigError(f"{identifier!r} needs a 'class_name', and may have a 'config'.")
    return identifier["class_name"], dict(identifier.get("config", {}))


def _look_up(name: str, table: Mapping[type[T], tuple[str, ...]]) -> type[T] | None:
    for kind, aliases in table.items():
        if _key(name) in map(_key, (kind.__name__, *aliases)):
            return kind
    return None


def _construct(kind: type[T], config: dict[str, Any]) -> T:
    try:
        return kind(**config)
    except TypeError as error:
        raise ConfigError(f"Cannot make {kind.__name__} from {config}: {error}.") from error


def _spellings(table: Mapping[Any, tuple[str, ...]]) -> list[str]:
    return [
        name for kind, aliases in table.items() for name in (*aliases, _snake_case(kind.__name__))
    ]


def _unknown(what: str, name: str, known: list[str]) -> ConfigError:
    return ConfigError(
        f"There is no {what} named {name!r}.{suggest(name, known)} "
        f"The names are: {', '.join(sorted(known))}."
    )


def _key(name: str) -> str:
    return name.replace("_", "").lower()


def _snake_case(name: str) -> str:
    name = name.replace("IoU", "Iou").replace("CrossEntropy", "Crossentropy")
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
