"""The bundled run's data, and its network as a front end."""

import numpy as np

import torchport
from torchport.demo import DigitsNet, load_digits

IMAGES, LABELS = load_digits()
TRAIN = torchport.array_input_fn(IMAGES[:1500, None], np.eye(10)[LABELS[:1500]], 50)
TEST = torchport.array_input_fn(IMAGES[1500:, None], LABELS[1500:], 100)
MOMENTUM = {
    "optimizer": "MomentumOptimizer",
    "optimizer_params": {"learning_rate": 0.05, "momentum": 0.9},
}


def classifier(net=None, **params):
    return torchport.ClassificationEstimatorModule(
        net or DigitsNet(), metrics=["accuracy"], **{**MOMENTUM, **params}
    )
