"""The smallest front end, for testing the runtime by itself."""

import random

import numpy as np
import torch
from lightning.pytorch import Callback
from torch import nn
from torch.utils.data import Dataset

from torchport import optim
from torchport.runtime import StepModule


class Toy(StepModule):
    def __init__(self, dropout=0.0, optimizer="AdamOptimizer", rate=0.05):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 1))
        self.kind, self.rate = optimizer, rate
        self.seen = []

    def forward(self, x):
        return self.net(x)

    def create_optimizers(self):
        return {"all": optim.create(self.kind, self.parameters(), learning_rate=self.rate)}

    def compute_losses(self, batch):
        self.seen.append(batch[0][0, 0].item())
        return {"all": self.evaluate_batch(batch)["loss"]}

    def evaluate_batch(self, batch):
        x, y = batch
        return {"loss": (self(x) - y).square().mean(), "label": y.mean()}


class Batches(Callback):
    """An ordinary Lightning callback, which makes the runtime take one batch per iteration."""

    def __init__(self):
        self.steps = []

    def on_train_batch_end(self, trainer, module, *_):
        self.steps.append(trainer.global_step)


def data(rows=22, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 3, generator=generator), torch.randn(rows, 1, generator=generator)


def numbered(count=6):
    """Batches whose features are their number."""
    return [(torch.full((2, 3), float(i)), torch.zeros(2, 1)) for i in range(count)]


class Augmented(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, row):
        x, y = data()
        return x[row] + torch.rand(3) + np.random.rand() + random.random(), y[row]


class TwoOptimizers(Toy):
    def create_optimizers(self):
        return {n: optim.create("adam", self.net[int(n)].parameters()) for n in ["0", "3"]}

    def compute_losses(self, batch):
        (loss,) = super().compute_losses(batch).values()
        return {"0": loss, "3": loss * 2}
