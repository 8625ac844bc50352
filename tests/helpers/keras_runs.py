"""The compiled Keras models that `tools/record/keras_training*.py` recorded."""

import json

import numpy as np
import torch

from tests.helpers.archives import folders_in, unpacked

_ARCHIVES = [f"translation/keras_training_{name}.tar.xz" for name in ("tf1", "tf2")]
RUNS = {name: archive for archive in _ARCHIVES for name in folders_in(archive)}


def file_of(run, stem="model"):
    """The saved "model", the "last" weights, or the recording "train"."""
    (path,) = (unpacked(RUNS[run]) / run).glob(f"{stem}.*")
    return path


def batches_of(run):
    recorded = np.load(file_of(run, "train"))
    columns = [torch.from_numpy(recorded[key]) for key in recorded if key.startswith("arr_")]
    return list(zip(*columns, strict=True))


def losses_of(run):
    return np.load(file_of(run, "train"))["losses"]


def results_of(run):
    """What Keras's evaluation of the first batch gave."""
    return json.loads(str(np.load(file_of(run, "train"))["results"]))
