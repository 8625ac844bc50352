"""The layers that lifts put into a program, and where their weights come from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torchport.translation.code import Code
from torchport.translation.ir import Value
from torchport_compat.mapping.layers import Region
from torchport_compat.mapping.transforms import Steps


class Source(NamedTuple):
    """A variable or a constant, the steps that lay it out, and the part of a parameter it fills."""

    value: Value
    steps: Steps = ()
    region: Region | None = None


@dataclass(frozen=True, eq=False)
class Layer:
    """A submodule.

    Attributes:
        scope: TensorFlow's name for it.
        constructor: The expression that makes it.
        weights: What fills each of its parameters and buffers, by their paths in it.
        updates: The variables whose updates, in training, it makes in the graph's place.
    """

    scope: str
    constructor: Code
    weights: Mapping[str, tuple[Source, ...]]
    updates: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Slot:
    """In the expression of a `Code` operation, the place of one of its inputs."""

    index: int
    native: bool = False
