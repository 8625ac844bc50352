"""Translating a recorded Keras model, and running its `training.py` under a stock Trainer."""

import json
import shutil

import h5py
import torch

import torchport
from tests.helpers.callbacks import Losses
from tests.helpers.keras_runs import file_of
from tests.helpers.trainers import make_trainer
from torchport.translated import import_training


def translated(run, folder, **options):
    report = torchport.translate(file_of(run), folder, check=False, **options)
    assert not report.warnings
    return import_training(folder)


def edited(run, folder, edit, attribute="training_config"):
    """A copy of a run's `.h5` file, in which `edit` has changed a configuration."""
    path = shutil.copy(file_of(run), folder)
    with h5py.File(path, "r+") as file:
        edit(config := json.loads(file.attrs[attribute]))
        file.attrs[attribute] = json.dumps(config)
    return path


def fit(module, batches, **options):
    losses = Losses()
    make_trainer(losses, max_epochs=1, **options).fit(module, _loader(batches))
    return losses.values


def evaluate(module, batch):
    make_trainer().validate(module, _loader([batch]), verbose=False)
    return module.last_evaluation


def _loader(batches):
    return torch.utils.data.DataLoader(batches, batch_size=None)
