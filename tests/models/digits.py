"""The port of the BaseModel that `tools/record/base_model.py` trained in TensorFlow."""

import numpy as np
import torch
import torch.nn.functional as F

import torchport
from torchport import nn
from torchport.demo import load_digits

IMAGES, LABELS = load_digits()


def arrays(rows):
    return {"image": IMAGES[rows, None], "label": LABELS[rows]}


def examples(rows):
    columns = arrays(rows)
    return [
        {"image": image, "label": label} for image, label in zip(*columns.values(), strict=True)
    ]


TRAINING, TEST = np.arange(52), np.arange(52, 75)


class Digits(torchport.BaseModel):
    input_spec = {"image": {"shape": [None, 1, 8, 8], "type": torch.float32}}
    default_config = {"batch_size": 8, "learning_rate": 0.02, "classes": 10}

    def _build(self, classes, **config):
        self.conv = nn.Conv2d(1, 4, 3, 2, "same", bias=False)
        self.bn = nn.BatchNorm2d(4, momentum=0.9)
        self.flatten = nn.Flatten()
        self.fc = nn.Dense(64, classes, kernel_regularizer=nn.L2(0.01))

    def _model(self, inputs, mode, **config):
        logits = self.fc(self.flatten(self.bn(self.conv(inputs["image"])).relu()))
        return {"logits": logits, "digit": logits.argmax(-1)}

    def _loss(self, outputs, inputs, **config):
        return F.cross_entropy(outputs["logits"], inputs["label"])

    def _metrics(self, outputs, inputs, **config):
        return {"accuracy": outputs["digit"] == inputs["label"]}


class DigitsPort(torchport.Model):
    """The same network as a Model."""

    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(*Digits().children())
        self.net.insert(2, torch.nn.ReLU())

    def forward(self, image):
        return self.net(image)


RECIPE = """
modifiers:
  - !GMPruningModifier
    params: [fc.weight]
    init_sparsity: 0.1
    final_sparsity: 0.5
    start_epoch: 0
    end_epoch: 2
    update_frequency: 0.5
"""
