"""`ClassificationEstimatorModule`: SparseML's `ClassificationEstimatorModelFn`."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics import Metric

from torchport.estimator.module import EstimatorModule
from torchport.heads.labels import check_label_range
from torchport.metrics import CategoricalAccuracy, get_loss, get_metric
from torchport.metrics.names import metric_name
from torchport_compat.errors import ConfigError


class _Unset(str):
    """A default that means None, and that keeps LightningCLI from passing the argument at all."""

    def __repr__(self) -> str:
        return "None"


# jsonargparse fails on passing any argument called `class_type`, which is a name of its own.
_UNSET = _Unset(argparse.SUPPRESS)


class ClassificationEstimatorModule(EstimatorModule):
    """Trains a network that returns logits, with the classes along the last axis.

    Args:
        model: The network.
        loss: "cross_entropy", the mean softmax cross-entropy, or a loss function of the logits.
            Labels may be one-hot (or soft), or class indices.
        metrics: Names or torchmetrics, or a dictionary of them. "accuracy" takes either kind of
            label. The others get the `probabilities` and the labels as they come.
        apply_softmax: False says that the network's outputs are probabilities already.
        class_type: "single" (a softmax, the default) or "multi" (a sigmoid for each class).
        multi_label: The same as `class_type="multi"`, which a stock LightningCLI cannot pass.
        **params: Those of `EstimatorModule`: `optimizer`, `optimizer_params`, `recipe_path`, ...

    Example:
        >>> module = ClassificationEstimatorModule(
        ...     nn.Linear(64, 10), metrics=["accuracy"], optimizer_params={"learning_rate": 0.01}
        ... )
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        loss: str | Callable[..., Tensor] = "cross_entropy",
        metrics: Sequence[Any] | Mapping[str, Any] | None = (),
        apply_softmax: bool | None = None,
        class_type: str | None = _UNSET,
        multi_label: bool = False,
        **params: Any,
    ) -> None:
        super().__init__(model, **params)
        if loss != "cross_entropy" and not callable(loss):
            raise ConfigError(f"loss must be 'cross_entropy' or a function, not {loss!r}.")
        class_type = None if class_type == _UNSET else class_type
        if multi_label and class_type == "single":
            raise ConfigError("multi_label contradicts class_type='single'. Give one of them.")
        self.apply_softmax = apply_softmax
        self.class_type = class_type or ("multi" if multi_label else None)
        self._loss = softmax_cross_entropy if loss == "cross_entropy" else get_loss(loss)
        listed = [metrics] if isinstance(metrics, str | Metric) else metrics or ()
        named = listed if isinstance(listed, Mapping) else {metric_name(m): m for m in listed}
        if len(named) < len(listed) or named.keys() & {"loss", "global_step"}:
            raise ConfigError("Each metric needs a name of its own. Give them as a dictionary.")
        self._prototypes = {
            name: CategoricalAccuracy() if _is_accuracy(metric) else get_metric(metric)
            for name, metric in named.items()
        }

    @property
    def class_type(self) -> str | None:
        return self._class_type

    @class_type.setter
    def class_type(self, class_type: str | None) -> None:
        if class_type not in (None, "single", "multi"):
            raise ConfigError(f"class_type must be 'single', 'multi' or None, not {class_type!r}.")
        self._class_type = class_type

    def create_predictions(self, net_outputs: Tensor) -> dict[str, Tensor]:
        return {"probabilities": self._probabilities(net_outputs), "net_outputs": net_outputs}

    def create_loss(self, net_outputs: Tensor, labels: Tensor) -> Tensor:
        if not isinstance(net_outputs, Tensor) or not isinstance(labels, Tensor):
            raise ConfigError(
                f"Logits and labels must be tensors, not a {type(net_outputs).__name__} and a "
                f"{type(labels).__name__}. For dictionaries, subclass EstimatorModule."
            )
        return self._loss(labels, net_outputs)

    def create_metrics(self) -> Mapping[str, Metric]:
        return self._prototypes

    def update_metrics(self, metrics: Mapping[str, Metric], net_outputs: Any, labels: Any) -> None:
        for metric in metrics.values():
            ranks_only = isinstance(metric, CategoricalAccuracy)
            metric.update(net_outputs if ranks_only else self._probabilities(net_outputs), labels)

    def _probabilities(self, net_outputs: Tensor) -> Tensor:
        if self.class_type == "multi":
            return net_outputs.sigmoid()
        if self.apply_softmax is None or self.apply_softmax:
            return net_outputs.softmax(-1)
        return net_outputs


def softmax_cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """The mean of `tf.nn.softmax_cross_entropy_with_logits`, or of its sparse twin."""
    if logits.ndim < 2 or logits.shape[-1] < 2:
        raise ConfigError(
            f"Logits need a last axis of two classes or more, but have shape {list(logits.shape)}."
        )
    if labels.shape == logits.shape:
        labels = labels.flatten(0, -2).to(logits.dtype)
    elif labels.shape in (logits.shape[:-1], (*logits.shape[:-1], 1)):
        if labels.is_cpu:
            check_label_range("Cross-entropy", labels, logits.shape[-1] - 1, whole=True)
        labels = labels.flatten().long()
    else:
        raise ConfigError(
            f"Labels of shape {list(labels.shape)} fit logits of shape {list(logits.shape)} "
            "neither as one-hot rows nor as class indices."
        )
    return F.cross_entropy(logits.flatten(0, -2), labels)


def _is_accuracy(metric: object) -> bool:
    return isinstance(metric, str) and metric in ("accuracy", "acc")
