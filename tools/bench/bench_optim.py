"""One optimizer update on one thread: TensorFlow 1.15, torch's namesake and ours."""

import json
from functools import partial

import torch
from harness import PEERS, TF1_PYTHON, Sample, compare, run_process, time_calls

from torchport import optim

SHAPES = [[256, 784], [256], [128, 256], [128], [10, 128], [10]]
CALLS = 500
# TensorFlow's optimizer: its arguments, and torch's nearest
OPTIMIZERS = {
    "AdamOptimizer": ({}, "Adam"),
    "MomentumOptimizer": ({"momentum": 0.9}, "SGD"),
    "RMSPropOptimizer": ({}, "RMSprop"),
}


def tensorflow(name: str, arguments: dict[str, float]) -> Sample:
    settings = map(json.dumps, (arguments, SHAPES, CALLS))
    peer = run_process(TF1_PYTHON, PEERS / "optimizer_steps.py", name, *settings)
    return Sample(float(peer.output))


def pytorch(name: str, arguments: dict[str, float]) -> Sample:
    weights = [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]
    for weight in weights:
        weight.grad = torch.randn_like(weight) / 100
    optimizer = optim.create(name, weights, **arguments)
    optimizer.step()
    return time_calls(optimizer.step, CALLS)


def main() -> None:
    torch.set_num_threads(1)
    for name, (settings, namesake) in OPTIMIZERS.items():
        arguments = {"learning_rate": 0.001, **settings}
        contenders = {
            "TensorFlow 1.15": partial(tensorflow, name, arguments),
            f"torch.optim.{namesake}": partial(pytorch, namesake, arguments),
            "torchport": partial(pytorch, name, arguments),
        }
        compare(f"{name}: one update of a 784-256-128-10 network", contenders, rounds=3)


if __name__ == "__main__":
    main()
