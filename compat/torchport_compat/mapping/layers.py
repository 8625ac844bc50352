"""The form in which both sides are described, so that they can be compared.

Each tensor is a `Port`. The two sides meet in TensorFlow's usual layout: a variable's port leads
from the stored values to that layout, and a parameter's port leads on from there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from torchport_compat.mapping.transforms import Shape, Steps

Region = tuple[int, int, int]  # axis, start, stop

UNKNOWN_AXIS = 0  # no map has its channels on the batch axis


class LayerKind(StrEnum):
    KERNEL = "kernel"  # dense, convolution, embedding
    NORM = "norm"
    RECURRENT = "recurrent"
    TENSOR = "tensor"  # a vector or a scalar on its own


@dataclass(frozen=True)
class Port:
    """One variable or parameter, or a part of one.

    Attributes:
        name: The variable's or the parameter's name.
        role: "kernel", "recurrent", "bias", "recurrent_bias", "scale", "mean", "variance" or "".
        shape: Its shape in TensorFlow's usual layout.
        steps: The way to that layout (a variable) or from it (a parameter).
        region: The part of the parameter that is filled, if not all of it.
    """

    name: str
    role: str
    shape: Shape
    steps: Steps = ()
    region: Region | None = None


@dataclass(frozen=True)
class CellSpec:
    """The arithmetic of a recurrent layer.

    Attributes:
        gates: 1 for a plain cell, 3 for a GRU, 4 for an LSTM.
        reset_after: Whether a GRU resets after the recurrent product. None if unknown.
        forget_bias: The constant added to an LSTM's forget gate at run time. None if unknown.
    """

    gates: int
    reset_after: bool | None = None
    forget_bias: float | None = 0.0


@dataclass(eq=False)
class Layer:
    """The tensors that make one layer, and what is known about it.

    Attributes:
        name: Its TensorFlow scope or its path in the module.
        path: The parts of that name.
        ports: Its tensors. The first decides which layers it can be paired with.
        form: "dense", "conv", "depthwise", "transposed" or "embedding", where that is certain.
        traits: Hints, such as "transposed" or "backward", that only break ties.
        aliases: Other paths that it is known by.
        own_name: What its author called it, if `name` is only a key that Keras stored it under.
        position: Its place in the order of execution, if known.
        parents: The layers that feed it, if known. Empty for a layer that reads the input.
        activation: The first function that its output goes through, where that was seen.
        free_layout: Whether it is a bare parameter whose layout nothing reveals.
        channels_first: Whether TensorFlow flattened the feature map it reads channels-first.
        unknown_flatten: Whether TensorFlow moved that map's axes in a way that was not followed.
        is_from_objects: Whether Keras or TensorFlow 2 stored it, and not TensorFlow 1's saver.
        unordered_in: The object of TensorFlow's, such as a subclassed model, that holds it and
            does not record in which order its layers run.
    """

    name: str
    path: tuple[str, ...]
    kind: LayerKind
    ports: list[Port]
    form: str | None = None
    cell: CellSpec | None = None
    traits: frozenset[str] = frozenset()
    aliases: tuple[tuple[str, ...], ...] = ()
    position: int | None = None
    parents: "tuple[Layer, ...] | None" = field(default=None, repr=False)
    activation: str | None = None
    free_layout: bool = False
    channels_first: bool = False
    unknown_flatten: bool = False
    is_from_objects: bool = False
    unordered_in: tuple[str, ...] | None = None
    own_name: str = ""

    @property
    def label(self) -> str:
        """What messages call it. A rule needs the key, so that is given too."""
        return f"{self.own_name} (stored as {self.name})" if self.own_name else self.name

    def port(self, role: str) -> Port | None:
        return next((port for port in self.ports if port.role == role), None)


def moved_axis(axis: int, permutation: Sequence[int]) -> int:
    """Where a transpose puts a map's channels. The last axis is -1."""
    if axis == UNKNOWN_AXIS:
        return axis
    order = [index % len(permutation) for index in permutation]
    old = axis % len(order)
    moved = order.index(old) if old in order else UNKNOWN_AXIS
    return -1 if moved == len(order) - 1 else moved


def squeeze(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
