import torch
from torch.nn import functional as F

from tests.contract.entry import CLASSES, FEATURES, Entry
from torchport import estimator, optim
from torchport import feature_column as fc


def make(dropout):
    """Both optimizers, sparse tables in both parts, and a loss that is a sum."""
    x = fc.numeric_column("x", FEATURES)
    buckets = fc.bucketized_column(x, [-1.5, 0, 1.5])
    return estimator.DNNLinearCombinedRegressor(
        linear_feature_columns=[x, buckets],
        dnn_feature_columns=[x, fc.embedding_column(buckets, 2)],
        dnn_optimizer=lambda parameters: optim.AdagradOptimizer(parameters, 0.02),
        dnn_hidden_units=[8],
        dnn_activation_fn=torch.tanh,
        dnn_dropout=dropout,
        label_dimension=CLASSES,
    ).module


def batch(x, y):
    return {"x": x}, F.one_hot(y, CLASSES).float()


ENTRIES = [Entry("canned", make, batch, "re:dnn.(hidden|logits).*weight", per_batch=("loss",))]
