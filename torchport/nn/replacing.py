"""Swapping a few torch functions inside code that we do not own."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function

Replacements = Mapping[Callable[..., Any], Callable[..., Any]]
P = ParamSpec("P")
T = TypeVar("T")


class Replacing(TorchFunctionMode):
    """A context in which each torch function given calls its replacement, in this thread only.

    A replacement may call the function that it replaces.
    """

    def __init__(self, replacements: Replacements) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **(kwargs or {}))


def replaceable(function: Callable[P, T]) -> Callable[P, T]:
    """Let an export's `Replacing` see the calls of a function of ours, as it sees torch's."""

    @wraps(function)
    def dispatched(*args: P.args, **kwargs: P.kwargs) -> T:
        if torch.compiler.is_exporting() and has_torch_function(args):
            result: T = handle_torch_function(dispatched, (), *args, **kwargs)
            return result
        return function(*args, **kwargs)

    return dispatched
