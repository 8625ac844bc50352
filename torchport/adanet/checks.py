"""Checks of arguments and data that several parts of the search share."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from torchport_compat.errors import ConfigError, TorchportError
from torchport_compat.torch_utils.trees import leaves_with_paths


def check_optimizer_fn(name: str, value: object) -> None:
    if not callable(value):
        raise ConfigError(
            f"{name} must be a function from parameters to an optimizer, since each candidate "
            f"needs its own, not {type(value).__name__}. For example: "
            "lambda parameters: torchport.optim.create('AdamOptimizer', parameters)."
        )


def check_reusable_input(value: object) -> None:
    if isinstance(value, Iterator) or not (callable(value) or isinstance(value, Iterable)):
        raise ConfigError(
            "input_fn is read once in each iteration, so it must be a function or a loader, "
            f"not a {type(value).__name__}."
        )


def check_finite_data(where: str, data: Any) -> None:
    """Raise if any tensor in `data` holds a NaN or an infinity. This waits for the device."""
    for keys, leaf in leaves_with_paths(data):
        if isinstance(leaf, Tensor) and leaf.is_floating_point() and not leaf.isfinite().all():
            name = where + "".join(f"[{key!r}]" for key in keys)
            raise TorchportError(f"Found NaN or infinity in {name}. Clean the input data.")
