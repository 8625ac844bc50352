"""Checks of arguments and data that several parts of the search share."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

from torchport_compat.errors import ConfigError, TorchportError


def check_optimizer_fn(name: str, value: object) -> None:
    if not callable(value):
        raise ConfigError(
            f"{name} must be a function from parameters to an optimizer, since each candidate "
            f"needs its own, not {type(value).__name__}. For example: "
            "lambda parameters: torchport.optim.create('Adam', parameters, learning_rate=0.01)."
        )


def check_reusable_input(value: object) -> None:
    if isinstance(value, Iterator) or not (callable(value) or isinstance(value, Iterable)):
        raise ConfigError(
            "input_fn is read once in each iteration, so it must be a function or a loader, "
            f"not a {type(value).__name__}."
        )


def check_finite(where: str, data: Any) -> None:
    """Raise if any tensor in `data` holds a NaN or an infinity. This waits for the device."""
    for name, tensor in named_tensors(where, data):
        if tensor.is_floating_point() and not tensor.isfinite().all():
            raise TorchportError(f"Found NaN or infinity in {name}. Clean the input data.")


def named_tensors(name: str, data: Any) -> Iterator[tuple[str, Tensor]]:
    if isinstance(data, Tensor):
        yield name, data
    elif isinstance(data, Mapping | list | tuple):
        for key, value in data.items() if isinstance(data, Mapping) else enumerate(data):
            yield from named_tensors(f"{name}[{key!r}]", value)
