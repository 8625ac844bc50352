"""The recorded feature columns and canned estimators, made with torchport."""

import json
import shutil
import tarfile
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import torchport
from tests.helpers.callbacks import Losses
from tools.record import _canned_cases as cases
from torchport_compat.errors import TorchportWarning

LIBRARY = SimpleNamespace(
    feature_column=torchport.feature_column,
    int64=torch.int64,
    tanh=torch.tanh,
    partitioner=lambda parts: None,
    optimizer=lambda name, **settings: partial(torchport.optim.create, name, **settings),
    decaying=lambda name, rate, steps, factor: partial(
        torchport.optim.create, name, learning_rate=lambda step: rate * factor ** (step // steps)
    ),
)
NAMES = [
    "linear_classifier",
    "linear_regressor",
    "linear_tied",
    "linear_many",
    "linear_v2",
    "dnn_classifier",
    "dnn_regressor",
    "dnn_momentum",
    "combined_classifier",
    "combined_regressor",
    "combined_tied",
    "combined_decay",
]
FEATURES, LABELS = cases.make_data()
HELD_OUT = range(cases.ROWS - cases.EVAL_ROWS, cases.ROWS)
FOLLOWING = range(cases.BATCH * cases.FIRST_STEPS, cases.ROWS)


class Recordings:
    def __init__(self, fixtures, folder):
        with tarfile.open(fixtures / "canned/runs.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        self.folder = folder
        self.columns = cases.make_columns(LIBRARY, folder)
        self.estimators = cases.make_estimators(LIBRARY, self.columns)

    def expected(self, name):
        return json.loads((self.folder / name / "expected.json").read_text())

    def copy(self, name, parent):
        return shutil.copytree(self.folder / name, parent / name)

    def estimator(self, name, model_dir=None, **changes):
        class_name, arguments, _ = self.estimators[name]
        return getattr(torchport.estimator, class_name)(model_dir=model_dir, **arguments | changes)

    def input_fn(self, name, rows, size=cases.BATCH):
        labels = LABELS[self.estimators[name][2]]
        parts = [slice(first, min(first + size, rows.stop)) for first in rows[::size]]
        return lambda: [(cases.take(FEATURES, part), labels[part]) for part in parts]


def check_follows_tensorflow(runs, name, estimator):
    expected, held_out, losses = runs.expected(name), runs.input_fn(name, HELD_OUT), Losses()
    with warnings.catch_warnings():
        warnings.simplefilter("error", TorchportWarning)
        assert estimator.evaluate(held_out) == pytest.approx(expected["metrics"], 1e-5, 1e-5)
    rows = list(estimator.predict(held_out))
    assert rows[0].keys() == expected["predictions"].keys()
    for key, values in expected["predictions"].items():
        predicted = np.stack([row[key] for row in rows])
        if predicted.dtype == object:
            assert predicted.astype(str).tolist() == values
        else:
            np.testing.assert_allclose(predicted, values, atol=1e-5)
    estimator.train(runs.input_fn(name, FOLLOWING), [losses])
    assert losses.values == pytest.approx(expected["losses"], rel=1e-5)
