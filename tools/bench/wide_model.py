"""The model onto which bench_checkpoints.py maps one dense kernel of 2.1 GiB."""

from torch import nn

INPUTS, OUTPUTS = 2**15, 17_200


def make() -> nn.Module:
    return nn.Linear(INPUTS, OUTPUTS, bias=False)
