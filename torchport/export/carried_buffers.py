"""Buffers that carry a state from one call to the next, as a translated stateful model's do."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from torchport_compat.torch_utils.rng import preserve_rng
from torchport_compat.torch_utils.state import preserve_state

_LATER_CALLS = 3  # a state may take more than one to reach the outputs


def carried_buffers(module: nn.Module, run: Callable[[], Mapping[str, Tensor]]) -> list[str]:
    """The buffers that `run` writes, if that changes what later runs give."""
    before = {name: (buffer, buffer.clone()) for name, buffer in module.named_buffers()}
    if not before:
        return []

    def outputs() -> list[Tensor]:
        with preserve_rng(torch.device("cpu")):
            return [output.clone() for output in run().values()]

    with preserve_state(module, weights=False):
        first = outputs()
        written = [
            name
            for name, now in module.named_buffers()
            if name in before and not (now is before[name][0] and _is_same(now, before[name][1]))
        ]
        for _ in range(_LATER_CALLS if written else 0):
            if not all(map(_is_same, first, outputs())):
                return written
    return []


@contextmanager
def with_buffers(module: nn.Module, values: Mapping[str, Tensor]) -> Iterator[None]:
    """Let copies of `values` stand for the buffers of those names."""
    originals = {name: module.get_buffer(name) for name in values}

    def put(name: str, value: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(owner), attribute, value)

    try:
        for name, value in values.items():
            put(name, value.clone())
        yield
    finally:
        for name, original in originals.items():
            put(name, original)


def _is_same(one: Tensor, other: Tensor) -> bool:
    if one.layout != torch.strided:
        one, other = one.to_dense(), other.to_dense()
    return one.shape == other.shape and bool(((one == other) | (one != one)).all())
