"""Heads turn logits into a loss, predictions and metrics, as those of `tf.estimator` do.

Users take them from `torchport.adanet`.
"""

from torchport.heads.base import Head, Logits
from torchport.heads.multi import MultiHead
from torchport.heads.single import BinaryClassHead, MultiClassHead, MultiLabelHead, RegressionHead

__all__ = [
    "BinaryClassHead",
    "Head",
    "Logits",
    "MultiClassHead",
    "MultiHead",
    "MultiLabelHead",
    "RegressionHead",
]
