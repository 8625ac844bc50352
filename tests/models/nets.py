"""A tiny Model, its data, and a hook that notes what it is called for."""

import lightning
import numpy as np
import torch
from torch import nn

import torchport

X = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
Y = X[:, :3].argmax(1)


class Net(torchport.Model):
    def __init__(self, dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.drop, self.fc = nn.Dropout(dropout), nn.Linear(4, 3)

    def forward(self, x):
        return self.fc(self.drop(x)).softmax(-1)


def compiled(dropout=0.0, **options):
    model = Net(dropout)
    model.compile(**{"optimizer": "adam", "loss": "ce", "metrics": ["acc"], **options})
    return model


class Events(lightning.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, *_):
        self.seen.append("train")

    def on_validation_batch_end(self, *_):
        self.seen.append("validation")

    def on_validation_end(self, *_):
        self.seen.append("validated")
