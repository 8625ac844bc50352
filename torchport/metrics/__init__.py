"""Losses and metrics with Keras's arithmetic, by class or by name.

Losses take `(y_true, y_pred)`, as they did in TensorFlow. Metrics are torchmetrics, so `update`
takes `(preds, target)`; their `update_state(y_true, y_pred)` keeps the old order.
"""

from torchport.metrics import functional, losses
from torchport.metrics.confusion import AUC, MeanIoU, MeanIou, Precision, Recall
from torchport.metrics.logits import keep_logits
from torchport.metrics.losses import Loss
from torchport.metrics.means import (
    Accuracy,
    BinaryAccuracy,
    CategoricalAccuracy,
    Mean,
    MeanMetricWrapper,
    SparseCategoricalAccuracy,
    TopKCategoricalAccuracy,
)
from torchport.metrics.names import get_loss, get_metric

__all__ = [
    "AUC",
    "Accuracy",
    "BinaryAccuracy",
    "CategoricalAccuracy",
    "Loss",
    "Mean",
    "MeanIoU",
    "MeanIou",
    "MeanMetricWrapper",
    "Precision",
    "Recall",
    "SparseCategoricalAccuracy",
    "TopKCategoricalAccuracy",
    "functional",
    "get_loss",
    "get_metric",
    "keep_logits",
    "losses",
]
