from torch import nn

import torchport
from tests.contract.entry import CLASSES, FEATURES, Entry


def make(dropout):
    net = nn.Sequential(
        nn.Linear(FEATURES, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, CLASSES)
    )
    return torchport.ClassificationEstimatorModule(
        net, metrics=["accuracy"], optimizer_params={"learning_rate": 0.01}
    )


ENTRIES = [Entry("estimator", make)]
