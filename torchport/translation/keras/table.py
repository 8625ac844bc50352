"""The table from Keras's layers to what they compute."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from torchport.translation.keras.config import Settings
from torchport.translation.keras.version import Version

Function = TypeVar("Function", bound=Callable[..., Any])
Weights = Callable[[Settings], Iterable[str]]


class Entry(NamedTuple):
    """How one class is translated.

    Attributes:
        function: Takes a `Call` and the call's arguments, and gives the outputs.
        weights: Names the layer's own weights, in Keras's order. An empty name is left out.
        keeps_mask: Whether the outputs have the mask of the first input, in a given version.
    """

    function: Callable[..., Any]
    weights: Weights
    keeps_mask: Callable[[Version], bool]


LAYERS: dict[str, Entry] = {}


def entry_for(kind: str) -> Entry | None:
    """A class's entry. All of Keras 3's operations have one."""
    return LAYERS.get("ops" if kind.startswith("ops.") else kind)


def translates(
    *kinds: str,
    weights: Weights = lambda settings: (),
    keeps_mask: bool | Callable[[Version], bool] = False,
) -> Callable[[Function], Function]:
    """Enter a function as the translation of these classes."""

    def register(function: Function) -> Function:
        assert LAYERS.keys().isdisjoint(kinds), f"{kinds} has two entries"
        keeps = keeps_mask if callable(keeps_mask) else lambda _: keeps_mask
        LAYERS.update(dict.fromkeys(kinds, Entry(function, weights, keeps)))
        return function

    return register


def with_bias(*names: str) -> Weights:
    """These weights, and then a bias if the layer has one."""
    return lambda settings: [*names, "bias" * bool(settings["use_bias"])]
