"""The model and trainers of `tools/record/edflow_trainers.py`, ported."""

import json
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

from tests.helpers.trainers import make_trainer
from torchport import trainers

FOLDER = Path(__file__).parents[1] / "fixtures/edflow"
INDEX = json.loads((FOLDER / "recorded.json").read_text())
ARRAYS = {name: torch.from_numpy(array) for name, array in np.load(FOLDER / "recorded.npz").items()}
BATCHES = [{"x": x} for x in ARRAYS["batches"]]

CONFIG = {"lr": 0.02, "lr_end": 0.004, "lr_decay_begin": 6, "lr_decay_end": 33, "num_steps": 40}
STAGES = {
    3: {"name": "all", "losses": ["encoder", "decoder", "critic"]},
    1: {"name": "wait", "end": 4, "losses": []},
    2: {"name": "warm up", "end": 25, "losses": ["decoder"]},
}


class Model(trainers.MultiStageModel):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(6, 4)
        self.decoder = nn.Linear(4, 6)
        self.critic = nn.Sequential(
            OrderedDict(hidden=nn.Linear(6, 3), tanh=nn.Tanh(), score=nn.Linear(3, 1, bias=False))
        )

    def forward(self, x):
        return self.decoder(self.encoder(x).tanh())


class Losses:
    def make_losses(self, batch):
        x, critic = batch["x"], self.model.critic
        copy = self.model(x)
        error = self.log_ops["error"] = (copy - x).square().mean()
        return {
            "encoder": error,
            "decoder": lambda: error + batch["global_step"] / 40 * softplus(-critic(copy)).mean(),
            "critic": (softplus(-critic(x)) + softplus(critic(copy))).mean(),
        }

    def run_once(self, batch):
        self.model.decoder.bias.copy_(self.average(batch["x"].mean(0)))


class Base(Losses, trainers.BaseTrainer):
    slow_keys = ["critic"]
    slow_factor = 0.25


class Counts(Losses, trainers.FrequencyTrainer):
    opt_frequency = {"decoder": 1, "critic": 2, "encoder": 1}


class Nested(Losses, trainers.FrequencyTrainer):
    opt_frequency = [["encoder", "decoder"], "critic", "decoder"]


class Turns(Losses, trainers.ListTrainer):
    def make_losses(self, batch):
        losses = super().make_losses(batch)
        return [
            {"model": losses["encoder"]},
            {"critic": losses["critic"], "decoder": losses["decoder"]},
            {"decoder": losses["encoder"]},
        ]

    def get_learning_rate_multiplier(self, i):
        return [1.0, 0.5, 2.0][i]


class Staged(Losses, trainers.MultiStageTrainer):
    def make_losses(self, batch):
        losses = super().make_losses(batch)
        return losses | {"decoder": losses["decoder"]() + self.model.stage * losses["encoder"]}


CASES = {
    "base": (Base, {}),
    "base_rmsprop": (Base, {"optimizer": "RMSPropOptimizer", "ckpt_freq": 20}),
    "counts": (Counts, {"beta1": 0.8, "beta2": 0.99}),
    "nested": (Nested, {"lr": 0.001, "lr_end": 0.03, "ckpt_freq": 10}),
    "turns": (Turns, {}),
    "staged": (Staged, {"stages": STAGES}),
}


def recorded_weights(case, when):
    prefix = f"{case}/{when}/model/"
    return {
        name.removeprefix(prefix).replace("kernel", "weight").replace("/", "."): value.t()
        for name, value in ARRAYS.items()
        if name.startswith(prefix)
    }


def first_model(case="base"):
    model = Model()
    model.load_state_dict(recorded_weights(case, "first"))
    return model


def make(case, model=None, root=None, **changes):
    kind, settings = CASES[case]
    return kind(CONFIG | settings | changes, model or first_model(case), root)


def fit(module, batches=BATCHES, ckpt_path=None, **options):
    """Train under a stock Trainer that writes nothing unless it is told to."""
    trainer = make_trainer(**{"max_epochs": -1} | options)
    trainer.fit(module, DataLoader(batches, batch_size=None), ckpt_path=ckpt_path)
    return trainer
