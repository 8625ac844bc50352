"""The runs that `tools/record/training_graphs.py` recorded."""

import json

import torch

import torchport
from tests.helpers.archives import folders_in, unpacked
from torchport.translated import import_training
from torchport.translation.training.analysis import analyse
from torchport_compat.graph import read_graph

ARCHIVE = "translation/training.tar.xz"


def folder_of(name):
    return unpacked(ARCHIVE) / name


def case_of(name):
    return json.loads((folder_of(name) / "case.json").read_text())


REFUSED = [name for name in folders_in(ARCHIVE) if case_of(name)["refused"]]
CARRIED = [name for name in folders_in(ARCHIVE) if name not in REFUSED]


def batches_of(recorded, inputs):
    return [
        tuple(torch.from_numpy(recorded[f"step{step}_in_{n}"]) for n in range(len(inputs)))
        for step in range(len(recorded["losses"]))
    ]


def analysed(name, **options):
    return analyse(read_graph(folder_of(name)), case_of(name)["train_op"], **options)


def translated(name, folder, **changes):
    """The module `training` of a run's translation."""
    names = {key: value for key, value in case_of(name).items() if key != "refused"}
    report = torchport.translate(folder_of(name), folder, **names | changes)
    assert not report.warnings
    return import_training(folder)
