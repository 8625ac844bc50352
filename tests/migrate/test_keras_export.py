"""The variables of Keras 3's `model.export`, whose keys are only numbers."""

from pathlib import Path

from torch import nn

import torchport

EXPORT = Path(__file__).parents[1] / "fixtures/checkpoints/keras3_export"


def test_they_are_matched_by_their_own_names():
    layers = nn.Linear(2, 3), nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3, eps=1e-3), nn.Linear(9, 3)
    report = torchport.load_tf_checkpoint(nn.Sequential(*layers), EXPORT)
    assert [
        report.names[key] for key in sorted(report.names, key=lambda k: int(k.split("/")[1]))
    ] == [
        *("0.weight", "0.bias", "1.weight", "1.bias"),
        *("2.weight", "2.bias", "2.running_mean", "2.running_var"),
        *("3.weight", "3.bias"),
    ]
