"""Running a module over a list of batches, under a stock Trainer."""

import torch

import torchport
from tests.helpers.callbacks import Losses
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights


def assert_resumes_exactly(load, batches, model_dir):
    """A run that stops after three steps must end with the weights of one that does not."""
    unbroken = load()
    fit(unbroken, batches)
    for steps in (3, len(batches) - 3):
        resumed = torchport.Estimator(load(), model_dir)
        resumed.train(lambda: batches, steps=steps)
    assert_same_weights(resumed.module, unbroken)


def fit(module, batches, **options):
    losses = Losses()
    make_trainer(losses, max_epochs=1, **options).fit(module, _loader(batches))
    return losses.values


def evaluate(module, batch):
    make_trainer().validate(module, _loader([batch]), verbose=False)
    return module.last_evaluation


def _loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)
