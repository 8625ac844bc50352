"""Translating a recorded Keras model, as it is or edited."""

import json
import shutil

import h5py

import torchport
from tests.helpers.keras_runs import file_of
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
