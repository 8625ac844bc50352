"""Trainers of two weights, whose updates can be worked out by hand."""

import torch
from torch import nn

from tests.trainers.ports import BATCHES
from torchport import trainers
from torchport.runtime import Engine

SGD = {"lr": 1.0, "optimizer": "GradientDescentOptimizer"}


class Numbers(trainers.MultiStageModel):
    """Two weights, `a` and `b`."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.tensor(3.0))


def subclass(kind, make_losses, **attributes):
    return type("Mine", (kind,), {"make_losses": make_losses, **attributes})


def own_losses(self, batch):
    """Under gradient descent, each weight falls by its rate on each of its turns."""
    return {"a": self.model.a * 1, "b": self.model.b * 1}


def train(module, steps):
    Engine(module).train(lambda: BATCHES, steps=steps)
    return module.model.a.item(), module.model.b.item()
