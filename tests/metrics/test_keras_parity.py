"""Every loss and metric against values recorded from `tf.keras`."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from torchport.metrics import get_loss, get_metric, keep_logits

FIXTURES = Path(__file__).parents[1] / "fixtures/metrics"
RECORDED = json.loads((FIXTURES / "keras.json").read_text())
DATA = {name: torch.from_numpy(values) for name, values in np.load(FIXTURES / "data.npz").items()}
ACTIVATIONS = {None: lambda x: x, "softmax": torch.nn.Softmax(-1), "sigmoid": torch.nn.Sigmoid()}


def describe(case):
    name, config = case["identifier"].values()
    return "-".join([name, *(f"{k}={v}" for k, v in config.items()), case["predictions"]])


def assert_close(actual, expected):
    torch.testing.assert_close(actual, torch.tensor(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", RECORDED["losses"], ids=describe)
def test_loss_and_gradient(case):
    loss = get_loss(case["identifier"])
    inputs = DATA[case["predictions"]].clone().requires_grad_()
    with keep_logits():
        y_pred = ACTIVATIONS[case["activation"]](inputs)
    value = loss(DATA[case["targets"]], y_pred)
    assert_close(value, case["value"])
    assert_close(torch.autograd.grad(value, inputs)[0], case["gradient"])
    assert_close(loss(DATA[case["targets"]], y_pred, DATA["weights"]), case["weighted"])


@pytest.mark.parametrize("case", RECORDED["metrics"], ids=describe)
def test_metric_over_uneven_batches(case):
    metric = get_metric(case["identifier"])
    columns = [DATA[case["predictions"]], DATA[case["targets"]]]
    for key, extra in {"value": [], "weighted": [DATA["weights"]]}.items():
        if key in case:
            metric.reset()
            for batch in zip(*(column.split(5) for column in columns + extra), strict=True):
                metric.update(*batch)
            assert_close(metric.compute(), case[key])
