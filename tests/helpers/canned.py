"""The recorded feature columns and canned estimators, made with torchport."""

import json
import shutil
import tarfile
from functools import partial
from types import SimpleNamespace

import torch

import torchport
from tools.record import _canned_cases as cases

LIBRARY = SimpleNamespace(
    feature_column=torchport.feature_column,
    int64=torch.int64,
    tanh=torch.tanh,
    partitioner=lambda parts: None,
    optimizer=lambda name, **settings: partial(torchport.optim.create, name, **settings),
)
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
