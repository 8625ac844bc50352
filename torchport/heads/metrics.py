"""Streaming metrics with example weights, computed as TensorFlow's heads compute them."""

import torch
from torch import Tensor

from torchport.metrics import AUC, Mean

_EPSILON = 1e-6


class MajorityAccuracy(Mean):
    """The accuracy of always answering with the more common of the labels 0 and 1."""

    def compute(self) -> Tensor:
        mean = super().compute()
        return torch.maximum(mean, 1 - mean)


class HeadAUC(AUC):
    """`AUC` with the trapezoids and the epsilon of `tf.metrics.auc`."""

    def __init__(self, precision_recall: bool = False) -> None:
        super().__init__()
        self.precision_recall = precision_recall

    def compute(self) -> Tensor:
        true, false = self._above_thresholds()
        recall = (true + _EPSILON) / (true[0] + _EPSILON)
        if self.precision_recall:
            return -torch.trapezoid((true + _EPSILON) / (true + false + _EPSILON), recall)
        return -torch.trapezoid(recall, false / (false[0] + _EPSILON))
