"""How long it takes to plan a load: `python tools/bench/bench_mapping.py [LAYERS]`.

All layers are square, so that no shape singles one out. The trial run is part of the time.
"""

import sys

import torch
from harness import compare, time_calls
from torch import nn

from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata
from torchport_compat.mapping.planner import Variables, make_plan
from torchport_compat.mapping.rules import Rules
from torchport_compat.mapping.trace import trace_module

WIDTH = 8


def planner(scopes, layers, example):
    """A function that plans the load of dense layers under `scopes` into `layers`."""
    parts = {"kernel": (WIDTH, WIDTH), "bias": (WIDTH,)}
    shapes = {f"{scope}/{leaf}": shape for scope in scopes for leaf, shape in parts.items()}
    variables = Variables(shapes, dict.fromkeys(shapes, Role(Kind.WEIGHT)), CheckpointMetadata())
    module = nn.Sequential()
    for name in layers:
        module.add_module(name, nn.Linear(WIDTH, WIDTH))
        module.add_module(f"after_{name}", nn.ReLU())

    def plan():
        trace = trace_module(module, (example,)) if example is not None else None
        assert len(make_plan(variables, module, trace, Rules()).matches) == 2 * len(layers)

    return lambda: time_calls(plan)


def main(count=2000):
    scopes = ["dense", *(f"dense_{index}" for index in range(1, count))]
    indices, example = [str(index) for index in range(count)], torch.zeros(1, WIDTH)
    contenders = {
        "by order of execution": planner(scopes, indices, example),
        "by name": planner(scopes, scopes, example),
        "by declared order, no run": planner(scopes, indices, None),
        "one layer left over": planner(scopes, indices[:-1], example),
    }
    compare(f"Planning {count:,} layers", contenders)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
