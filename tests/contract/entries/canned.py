import torch
from torch.nn import functional as F

from tests.contract.entry import CLASSES, FEATURES, Entry
from torchport import estimator, optim
from torchport import feature_column as fc

X = fc.numeric_column("x", FEATURES)
BUCKETS = fc.bucketized_column(X, [-1.5, 0, 1.5])
DEEP = [X, fc.embedding_column(BUCKETS, 2)]


def adagrad(parameters):
    return optim.AdagradOptimizer(parameters, 0.02)


def dnn(dropout):
    """One optimizer, which Lightning steps, and a sparse table."""
    return estimator.DNNRegressor(
        [8],
        DEEP,
        label_dimension=CLASSES,
        optimizer=adagrad,
        activation_fn=torch.tanh,
        dropout=dropout,
        loss_reduction="sum_over_batch_size",  # as the twin's accumulation takes it to be
    ).module


def combined(dropout):
    """Both optimizers, sparse tables in both parts, and a loss that is a sum."""
    return estimator.DNNLinearCombinedRegressor(
        linear_feature_columns=[X, BUCKETS],
        dnn_feature_columns=DEEP,
        dnn_optimizer=adagrad,
        dnn_hidden_units=[8],
        dnn_activation_fn=torch.tanh,
        dnn_dropout=dropout,
        label_dimension=CLASSES,
    ).module


def batch(x, y):
    return {"x": x}, F.one_hot(y, CLASSES).float()


OPTIONS = {"pruned": "re:dnn.(hidden|logits).*weight", "per_batch": ("loss",)}
ENTRIES = [
    Entry("canned_dnn", dnn, batch, **OPTIONS),
    Entry("canned_combined", combined, batch, **OPTIONS),
]
