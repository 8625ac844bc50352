"""Streaming metrics with example weights, computed as TensorFlow's heads compute them."""

import torch
from torch import Tensor
from torchmetrics import Metric

from torchport.metrics import Mean

_THRESHOLDS = 200
_EPSILON = 1e-6


class MajorityAccuracy(Mean):
    """The accuracy of always answering with the more common of the labels 0 and 1."""

    def compute(self) -> Tensor:
        mean = super().compute()
        return torch.maximum(mean, 1 - mean)


class AreaUnderCurve(Metric):
    """The area under the ROC or precision-recall curve, by trapezoids over 200 thresholds."""

    positives: Tensor
    negatives: Tensor

    def __init__(self, precision_recall: bool = False) -> None:
        super().__init__()
        self.precision_recall = precision_recall
        # Entry k holds the weight of the examples that exceed exactly k thresholds.
        self.add_state("positives", torch.zeros(_THRESHOLDS), dist_reduce_fx="sum")
        self.add_state("negatives", torch.zeros(_THRESHOLDS), dist_reduce_fx="sum")

    def update(self, probabilities: Tensor, labels: Tensor, weights: Tensor) -> None:
        exceeded = (probabilities.float() * (_THRESHOLDS - 1)).nan_to_num(0).ceil().clamp(min=1)
        bins = exceeded.long().flatten()
        # Adding zeros carries a NaN probability into the result.
        weights = weights.float() + 0 * probabilities.float()
        self.positives = self.positives.index_add(0, bins, (weights * (labels != 0)).flatten())
        self.negatives = self.negatives.index_add(0, bins, (weights * (labels == 0)).flatten())

    def compute(self) -> Tensor:
        true, false = (
            torch.cat([counts[1:].flip(0).cumsum(0).flip(0), counts.new_zeros(1)])
            for counts in (self.positives, self.negatives)
        )
        recall = (true + _EPSILON) / (true[0] + _EPSILON)
        if self.precision_recall:
            return -torch.trapezoid((true + _EPSILON) / (true + false + _EPSILON), recall)
        return -torch.trapezoid(recall, false / (false[0] + _EPSILON))
