"""Replays the gradients and rates that `tools/record/optimizers.py` gave to TensorFlow."""

import json
from pathlib import Path

import numpy as np
import torch

from torchport import optim

_FOLDER = Path(__file__).parents[1] / "fixtures/optim"
INDEX = json.loads((_FOLDER / "recorded.json").read_text())
ARRAYS = {
    name: torch.from_numpy(array) for name, array in np.load(_FOLDER / "recorded.npz").items()
}
CASES = INDEX["cases"]
START = ARRAYS["start"]


def make_optimizer(case, params):
    """The recorded optimizer, on the recorded rates."""
    spec = CASES[case]
    rates = (spec["rate"] * ARRAYS["rate_factors"]).tolist()
    return optim.create(
        spec["optimizer"], params, learning_rate=lambda step: rates[step % 100], **spec["arguments"]
    )


def gradient(layout, step):
    if layout == "dense":
        return ARRAYS["dense"][step].clone()
    rows, values = ARRAYS["rows"][step], ARRAYS["sparse"][step]
    return torch.sparse_coo_tensor(rows[None], values, START.shape, check_invariants=True)


def replay(optimizer, weight, steps, layout="dense"):
    for step in steps:
        weight.grad = gradient(layout, step).to(weight.device, weight.dtype)
        optimizer.step()


def drift(weight, case, layout="dense"):
    """The distance from TensorFlow's last weights, as a share of the distance that they moved."""
    expected = ARRAYS[f"{case}/{layout}"][-1, 0]
    return ((weight.detach().cpu() - expected).norm() / (expected - START).norm()).item()
