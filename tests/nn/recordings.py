"""The cases that tools/record/layers.py recorded from TensorFlow, and our layer for each."""

import json
from functools import cache
from pathlib import Path

import numpy as np
import torch

from torchport import nn

FOLDER = Path(__file__).parents[1] / "fixtures/layers"


@cache
def cases(file):
    """{name: (description, tensors)}"""
    with np.load(FOLDER / f"{file}.npz") as arrays:
        found = {name: (case, {}) for name, case in json.loads(str(arrays["cases"])).items()}
        for key in set(arrays) - {"cases"}:
            name, field = key.split("/")
            found[name][1][field] = torch.tensor(arrays[key])
    return found


def names(file, *prefixes):
    return [name for name in cases(file) if name.startswith(prefixes or "")]


def numbered(tensors, key):
    return [tensors[f"{key}{i}"] for i in range(len(tensors)) if f"{key}{i}" in tensors]


def channels_first(tensor):
    return tensor.movedim(-1, 1).contiguous()


def torch_kernel(kernel):
    return kernel.permute(-1, -2, *range(kernel.dim() - 2))


def build_layer(name):
    case, tensors = cases("layers")[name]
    layer = getattr(nn, case["layer"])(*case["args"], **case.get("options", {}))
    if "kernel" in tensors:
        layer.load_state_dict({"weight": torch_kernel(tensors["kernel"]), "bias": tensors["bias"]})
    return layer


def build_rnn(name, **overrides):
    case, tensors = cases("recurrent")[name]
    cells = [
        getattr(nn, kind)(4 if depth else 2, 4, **options)
        for depth, (kind, options) in enumerate(case["cells"])
    ]
    options = {"return_sequences": True, "return_state": True} | case.get("layer", {}) | overrides
    layer = nn.RNN(cells if len(cells) > 1 else cells[0], **options)
    if "merge_mode" in case:
        layer = nn.Bidirectional(layer, case["merge_mode"])
    layer.load_state_dict(dict(zip(layer.state_dict(), numbered(tensors, "weight"), strict=True)))
    return layer


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


class GatedCell(torch.nn.Module):
    """A cell as a user might write one, with two states of different sizes."""

    state_size = (4, 1)

    def __init__(self):
        super().__init__()
        self.mix = nn.Dense(2 + 4, 4)
        self.norm = torch.nn.LayerNorm(4)

    def forward(self, inputs, states):
        hidden, energy = states
        hidden = torch.sin(self.norm(self.mix(torch.cat([inputs, hidden], dim=1))))
        energy = 0.5 * energy + hidden.square().mean(dim=1, keepdim=True)
        return hidden * energy, [hidden, energy]
