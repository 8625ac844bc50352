"""Running a test on a second device: a stand-in on every run, and CUDA under `make test-gpu`."""

import functools
from importlib import import_module
from typing import Any, NamedTuple

import pytest

from tests.helpers import stand_in
from tests.helpers.processes import run_in_child

needs_stand_in = pytest.mark.skipif(not stand_in.IS_AVAILABLE, reason="needs torch 2.10")
_NAMES = [
    pytest.param(stand_in.NAME, marks=needs_stand_in),
    pytest.param("cuda", marks=pytest.mark.gpu),
]


class Device(NamedTuple):
    name: str
    accelerator: Any


def on_each_device(test):
    """Give the test a `device`. The stand-in gets a process of its own."""

    @pytest.mark.parametrize("device", _NAMES)
    @functools.wraps(test)
    def run(device, **fixtures):
        def work():
            with stand_in.stand_in() as accelerator:
                test(device=Device(device, accelerator), **fixtures)

        if device == "cuda":
            test(device=Device("cuda", "gpu"), **fixtures)
        else:
            import_module("torch._dynamo")  # once, and not in every child
            run_in_child(work)

    return run
