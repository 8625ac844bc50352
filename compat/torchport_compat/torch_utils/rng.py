"""The global random generators of torch, NumPy and Python, handled as one."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

RandomState = dict[str, Any]


def derive_seed(*parts: object) -> int:
    """A 32-bit seed that depends on all of `parts` and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest())


def get_rng_state(device: torch.device) -> RandomState:
    """The generators' state, in types that `torch.load(weights_only=True)` accepts."""
    torch_state, (_, keys, *numpy_rest), python_state = _get_host_state()
    state = {"torch": torch_state, "numpy": [keys.tolist(), *numpy_rest], "python": python_state}
    if device.type in ("cuda", "mps", "xpu"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_rng_state(state: RandomState, device: torch.device) -> None:
    """Put the generators back as `get_rng_state` found them."""
    _set_host_state((state["torch"].cpu(), ("MT19937", *state["numpy"]), state["python"]))
    if device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type].cpu(), device)


def seed_all(seed: int, device: torch.device) -> None:
    """Seed the generators of the host and of `device`."""
    seed_host(seed)
    if device.type in ("cuda", "mps", "xpu"):
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


def seed_host(seed: int) -> None:
    """Seed the host's generators alone, which is much quicker."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@contextmanager
def preserve_rng(device: torch.device) -> Iterator[None]:
    """Undo whatever the block draws."""
    state = get_rng_state(device)
    try:
        yield
    finally:
        set_rng_state(state, device)


class PrivateRng:
    """A second state for the host's generators, swapped in for the length of each `with` block.

    Inputs shuffle and augment inside one. So every rank sees the same order while its dropout
    differs, and reading ahead or replaying the input never moves the model's random numbers.
    """

    def __init__(self, seed: int) -> None:
        self._other = _get_host_state()
        with self:
            seed_host(seed)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        incoming, self._other = self._other, _get_host_state()
        _set_host_state(incoming)


def _get_host_state() -> tuple[Any, Any, Any]:
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def _set_host_state(state: tuple[Any, Any, Any]) -> None:
    torch.set_rng_state(state[0])
    np.random.set_state(state[1])
    random.setstate(state[2])
