"""The port of the network in tools/record/recipes.py, and its data."""

import json
import shutil

import numpy as np
import torch
from torch import nn

import torchport
from torchport.demo import load_digits
from torchport.runtime import StepCallback

STEPS_PER_EPOCH, STOP_STEP, LAST_STEP = 8, 24, 64


class Port(nn.Module):
    """Named unlike the original, and flattened in PyTorch's order."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 4, 3, padding=1)
        self.second = torchport.nn.Conv2d(4, 8, 3, stride=2, padding="same")
        self.hidden = nn.Linear(128, 12)
        self.logits = nn.Linear(12, 10)
        self.example_input_array = torch.zeros(1, 1, 8, 8)

    def forward(self, images):
        features = self.second(self.first(images).tanh()).tanh()
        return self.logits(self.hidden(features.flatten(1)).tanh())


def batches():
    images, labels = (torch.as_tensor(array)[:128] for array in load_digits())
    return list(zip(images.reshape(-1, 1, 8, 8).split(16), labels.split(16), strict=True))


class Run:
    """A copy of a recorded run that stopped at step 24, and how the original went on."""

    def __init__(self, fixtures, name, folder):
        self.folder = shutil.copytree(fixtures / "recipes" / name, folder / name)
        self.recipe = self.folder / "recipe.yaml"
        self.arrays = dict(np.load(self.folder / "run.npz"))
        self.losses = self.arrays.pop("losses").tolist()
        self.optimizer, self.optimizer_params = json.loads(str(self.arrays.pop("optimizer")))

    def masks(self, step):
        """The masks once `step` steps were complete, in the port's names and layout."""
        ported = {
            "conv1": ("first", lambda m: m.permute(3, 2, 0, 1)),
            "conv2": ("second", lambda m: m.permute(3, 2, 0, 1)),
            "fc1": ("hidden", lambda m: m.reshape(16, 8, 12).permute(2, 1, 0).reshape(12, 128)),
            "fc2": ("logits", lambda m: m.T),
        }
        return {
            f"{ported[layer][0]}.weight": ported[layer][1](torch.from_numpy(masks[step]))
            for layer, masks in self.arrays.items()
        }

    def module(self, **params):
        defaults = {"optimizer": self.optimizer, "optimizer_params": self.optimizer_params}
        return torchport.ClassificationEstimatorModule(Port(), **defaults | params)

    def estimator(self, devices=1, **params):
        config = torchport.RunConfig(accelerator="cpu", devices=devices)
        return torchport.Estimator(self.module(**params), self.folder, config)


def nonzero(network, names):
    return {name: network.get_parameter(name).detach() != 0 for name in names}


class Follow(StepCallback):
    """Holds the weights' zeros to the original's masks at every step, and keeps the losses."""

    def __init__(self, run):
        self.run, self.losses = run, []

    def on_step_start(self, trainer, module, step):
        masks = self.run.masks(step)
        for name, weights in nonzero(module.get_network(), masks).items():
            assert torch.equal(weights, masks[name]), (name, step)

    def on_step_end(self, trainer, module, step):
        self.losses.append(module.last_loss.item())
