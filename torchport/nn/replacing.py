"""Swapping a few torch functions inside code that we do not own."""

from collections.abc import Callable, Mapping
from typing import Any

from torch.overrides import TorchFunctionMode

Replacements = Mapping[Callable[..., Any], Callable[..., Any]]


class Replacing(TorchFunctionMode):
    """A context in which each torch function given calls its replacement, in this thread only.

    A replacement may call the function that it replaces.
    """

    def __init__(self, replacements: Replacements) -> None:
        super().__init__()
        self._replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replacements.get(func, func)(*args, **(kwargs or {}))
