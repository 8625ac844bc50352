import torch.nn.functional as F
from torch import nn

import torchport
from tests.contract.entry import CLASSES, FEATURES, Entry


def layers(dropout):
    return nn.Sequential(
        nn.Linear(FEATURES, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, CLASSES)
    )


class Classifier(torchport.BaseModel):
    input_spec = {"x": {"shape": [None, FEATURES], "type": "float32"}}

    def _build(self, dropout, **config):
        self.net = layers(dropout)

    def _model(self, inputs, mode, **config):
        return {"logits": self.net(inputs["x"])}

    def _loss(self, outputs, inputs, **config):
        return F.cross_entropy(outputs["logits"], inputs["y"])

    def _metrics(self, outputs, inputs, **config):
        return {"loss": self._loss(outputs, inputs)}


class TwoHeads(torchport.Model):
    def __init__(self, dropout):
        super().__init__()
        self.net = layers(dropout)
        self.compile("adam", ["sce", "bce"], [1, 0.5], ["acc"], learning_rate=0.01)

    def forward(self, x):
        logits = self.net(x)
        return logits.softmax(-1), logits[:, 0].sigmoid()


ENTRIES = [
    Entry(
        "base_model",
        lambda dropout: Classifier(dropout=dropout, learning_rate=0.01),
        batch=lambda x, y: {"x": x, "y": y},
    ),
    Entry("model", TwoHeads, batch=lambda x, y: (x, (y, y == 0))),
]
