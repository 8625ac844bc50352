"""What a canned estimator adds around a head: label names, a weight column, more predictions."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport.feature_column.base import checked_column
from torchport.feature_column.features import Features, read_numbers, read_rows
from torchport.feature_column.numeric import NumericColumn, numeric_column
from torchport.heads import BinaryClassHead, MultiClassHead, RegressionHead
from torchport.heads.single import SingleHead
from torchport_compat.checks import choice, count
from torchport_compat.errors import ConfigError
from torchport_compat.records.features import as_bytes

WeightColumn = str | NumericColumn | None

_REDUCTIONS = ("sum", "sum_over_batch_size", "mean", "sum_by_nonzero_weights")
_WEIGHTS = "weights"


@dataclass(frozen=True)
class Task:
    """A head, with how to read its labels and weights.

    Attributes:
        reduction: One of `tf.losses.Reduction`, without "weighted_".
        classes: For a classifier, the name of each class.
        label_ids: With a label vocabulary, the index of each name.
    """

    head: SingleHead
    reduction: str
    weight_column: NumericColumn | None
    classes: tuple[bytes, ...] = ()
    label_ids: dict[bytes, int] | None = None

    def targets(self, features: Features, labels: Any, logits: Tensor) -> tuple[Tensor, Any]:
        """The labels and the features that the head takes."""
        labels = self._label_tensor(labels)
        if labels.is_cpu:  # elsewhere, it waits for the device
            self.head.check_labels(labels)
        if self.weight_column is None:
            return labels.to(logits.device), None
        return labels.to(logits.device), {
            _WEIGHTS: self.weight_column.dense(features).to(logits.device)
        }

    def loss(self, logits: Tensor, labels: Tensor, weights: Any) -> Tensor:
        loss = self.head.loss(logits, labels, weights)
        if self.reduction == "sum_by_nonzero_weights" and weights is not None:
            share = (weights[_WEIGHTS] != 0).to(loss.dtype).mean()
            return loss / torch.where(share == 0, 1, share)
        return loss

    def predictions(self, logits: Tensor) -> dict[str, Tensor]:
        """The predictions that are numbers."""
        predictions = self.head.predictions(logits)
        if self.classes:
            ids = torch.arange(len(self.classes), dtype=torch.int32, device=logits.device)
            predictions["all_class_ids"] = ids.repeat(logits.shape[0], 1)
        return predictions

    def class_names(self, predictions: dict[str, Tensor]) -> dict[str, Any]:
        """The predictions that are strings."""
        names = np.array(self.classes, object)
        keys = {"classes": "class_ids", "all_classes": "all_class_ids"} if self.classes else {}
        return {key: names[predictions[ids].numpy(force=True)] for key, ids in keys.items()}

    def _label_tensor(self, labels: Any) -> Tensor:
        given = {"labels": labels}
        if self.label_ids is None:
            try:
                return read_numbers(given, "labels")
            except ConfigError as error:
                raise ConfigError(
                    "The labels must be an array of numbers. If they are the names of classes, "
                    "give the classifier a label_vocabulary."
                ) from error
        lengths, names = read_rows(given, "labels")
        if (lengths != 1).any():
            raise ConfigError("Each example needs exactly one label. Check what input_fn yields.")
        try:
            return torch.tensor(
                [self.label_ids[name] for name in names.tolist()], dtype=torch.int64
            )
        except KeyError as error:
            raise ConfigError(
                f"The label {error} is not in label_vocabulary, which has {len(self.classes)} "
                f"strings such as {self.classes[0]!r}. Check what input_fn yields."
            ) from None


def classification(
    n_classes: int,
    weight_column: WeightColumn,
    label_vocabulary: Iterable[str | bytes] | None,
    loss_reduction: str,
) -> Task:
    """With two classes, one logit and sigmoid cross-entropy. With more, softmax cross-entropy."""
    size = count("n_classes", n_classes, 2)
    reduction, weights, options = _settings(loss_reduction, weight_column)
    head = BinaryClassHead(**options) if size == 2 else MultiClassHead(size, **options)
    if label_vocabulary is None:
        return Task(head, reduction, weights, tuple(as_bytes(map(str, range(size)))))
    names = tuple(as_bytes(label_vocabulary))
    are_strings = all(isinstance(name, bytes) for name in names)
    if not (are_strings and len(names) == len(set(names)) == size):
        raise ConfigError(
            f"label_vocabulary must be {size} different strings, one for each of n_classes, "
            f"not {label_vocabulary!r}."
        )
    return Task(head, reduction, weights, names, {name: at for at, name in enumerate(names)})


def regression(label_dimension: int, weight_column: WeightColumn, loss_reduction: str) -> Task:
    """Squared error."""
    reduction, weights, options = _settings(loss_reduction, weight_column)
    return Task(RegressionHead(label_dimension, **options), reduction, weights)


def _settings(reduction: str, column: Any) -> tuple[str, NumericColumn | None, dict[str, Any]]:
    name = str(reduction).lower().removeprefix("weighted_")
    name = name.replace("sum_over_nonzero", "sum_by_nonzero")  # TensorFlow has both spellings
    choice("loss_reduction", name, _REDUCTIONS)
    if isinstance(column, str):
        column = numeric_column(column)
    elif column is not None:
        checked_column("weight_column", column, NumericColumn)
    of_head = "sum_over_batch_size" if name == "sum_by_nonzero_weights" else name
    return name, column, {"weight_column": column and _WEIGHTS, "loss_reduction": of_head}
