from torch import nn
from torch.nn.functional import cross_entropy, softplus

from tests.contract.entry import CLASSES, FEATURES, Entry
from torchport import trainers

CONFIG = {
    "lr": 0.02,
    "lr_end": 0.005,
    "lr_decay_end": 12,
    "stages": {
        1: {"end": 2, "losses": []},
        2: {"end": 7, "losses": ["head", "critic"]},
        3: {"losses": ["body", "head"]},
    },
}


class Net(trainers.MultiStageModel):
    """A classifier, and a critic of its features that `forward` leaves out."""

    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, 8), nn.Tanh(), nn.Dropout(dropout))
        self.head, self.critic = nn.Linear(8, CLASSES), nn.Linear(8, 1)

    def forward(self, x):
        return self.head(self.body(x))


class Losses:
    def make_losses(self, batch):
        features = self.model.body(batch["x"])
        error = cross_entropy(self.model.head(features), batch["y"])
        score = self.model.critic(features)
        return {
            "body": lambda: error + softplus(-score).mean(),
            "head": error,
            "critic": softplus(score).mean(),
        }


class Base(Losses, trainers.BaseTrainer):
    slow_keys, slow_factor = ["critic"], 0.5


class Frequency(Losses, trainers.FrequencyTrainer):
    opt_frequency = [["body", "head"], "critic", "head"]


class List(Losses, trainers.ListTrainer):
    def make_losses(self, batch):
        losses = super().make_losses(batch)
        return [{"model": losses["head"]}, losses]


class MultiStage(Losses, trainers.MultiStageTrainer):
    pass


ENTRIES = [
    Entry(
        f"edflow_{kind.__name__.lower()}",
        lambda dropout, kind=kind: kind(CONFIG, Net(dropout)),
        batch=lambda x, y: {"x": x, "y": y},
    )
    for kind in (Base, Frequency, List, MultiStage)
]
