"""The recorded checkpoints, unpacked on first use, and helpers for checking a load."""

import atexit
import shutil
import tarfile
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn

from torchport import load_tf_checkpoint
from torchport_compat.errors import TorchportWarning

FIXTURES = Path(__file__).parents[1] / "fixtures/migration"


@cache
def _unpacked():
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    for name in (
        "tf1.tar.xz",
        "tf2.tar.xz",
        "keras.tar.xz",
        "layers.tar.xz",
        "flow.tar.xz",
        "beside.tar.xz",
    ):
        with tarfile.open(FIXTURES / name) as archive:
            archive.extractall(root / "with_graph", filter="data")
    graphs = shutil.ignore_patterns("*.meta", "*.pbtxt")
    shutil.copytree(root / "with_graph", root / "bare", ignore=graphs)
    return root


def recording(name, graph=True):
    """The folder of a recorded checkpoint, with its `.meta` or without."""
    return _unpacked() / ("with_graph" if graph else "bare") / name


def arrays(name):
    with np.load(recording(name) / "io.npz") as stored:
        return {key: torch.from_numpy(value) for key, value in stored.items()}


def first_batch(name):
    x = arrays(name)["x"]
    return x if "-" in name else x[0]


def load(net, name, graph=True, **options):
    """Load a recorded run on its first batch. Any warning fails the test."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", TorchportWarning)
        return load_warned(net, name, graph, **options)


def load_warned(net, name, graph=True, **options):
    options.setdefault("example_inputs", (first_batch(name),))
    return load_tf_checkpoint(net, recording(name, graph), **options)


def difference(net, name):
    """The largest difference between the module's outputs and TensorFlow's."""
    with torch.no_grad():
        return (net.eval()(first_batch(name)) - arrays(name)["outputs"]).abs().max().item()


def assert_follows(net, optimizer, name):
    stored = arrays(name)
    batches = list(zip(stored["x"], stored["y"], strict=True)) * 4
    losses = next_losses(net, optimizer, batches)
    torch.testing.assert_close(losses, stored["losses"].double(), rtol=1e-4, atol=0)


def next_losses(net, optimizer, batches):
    losses = []
    for x, y in batches:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(net.train()(x), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses, dtype=torch.float64)
