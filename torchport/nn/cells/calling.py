"""Calling any cell, a user's included, and telling whether a shortcut may bypass it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from torch import Tensor, nn

from torchport.nn.cells.base import Cell, Step
from torchport.nn.cells.gru import GRUCell
from torchport.nn.cells.lstm import LSTMCell
from torchport.nn.cells.plain import RNNCell
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.torch_internals import has_forward_hooks


def state_shapes(cell: nn.Module) -> list[tuple[int, ...]]:
    """The shape of each of a cell's states, without the batch."""
    sizes: Any = getattr(cell, "state_size", None)
    if not isinstance(cell, nn.Module) or not isinstance(sizes, int | Sequence):
        raise ConfigError(
            f"{type(cell).__name__} is not a cell. Use torchport.nn's RNNCell, LSTMCell or "
            "GRUCell, or a module with a state_size whose forward(inputs, states) returns "
            "(output, states)."
        )
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return [tuple(size) if isinstance(size, Sequence) else (size,) for size in sizes]


def call_cell(cell: Callable[..., Any], inputs: Tensor, states: Sequence[Tensor]) -> Step:
    """Take one step with any cell, and check what it returns."""
    result = cell(inputs, list(states))
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor):
        new_states = [result[1]] if isinstance(result[1], Tensor) else list(result[1])
        if len(new_states) == len(states):
            return result[0], new_states
    raise ConfigError(
        f"{type(cell).__name__}.forward must return (output, states), with {len(states)} "
        "state(s) as its state_size says."
    )


def is_unmodified(cell: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether `cell` computes just what one of `kinds` does, so that a shortcut may bypass it."""
    if has_forward_hooks(cell) or "forward" in vars(cell):
        return False
    return type(cell) in kinds or any(
        isinstance(cell, kind)
        and all(
            getattr(type(cell), method, None) is getattr(kind, method, None)
            for method in ("forward", "project", "advance")
        )
        for kind in kinds
    )


def is_built_in(cell: nn.Module) -> TypeGuard[Cell]:
    """Whether `cell` is a plain, LSTM or GRU cell that no subclass or hook has changed."""
    return is_unmodified(cell, RNNCell, LSTMCell, GRUCell)
