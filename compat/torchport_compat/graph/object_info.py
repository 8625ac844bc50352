"""What a TensorFlow 2 SavedModel says of its objects, layers and functions."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchport_compat.graph.structure import TensorSpec


class SavedLayer(NamedTuple):
    """A Keras 2 layer in a SavedModel: its own name, that of its class, and its settings."""

    name: str
    kind: str
    config: Mapping[str, Any]


class Trace(NamedTuple):
    """What a `tf.function` became for one kind of arguments.

    Attributes:
        function: Its name in the graph's library.
        inputs: Its tensors, each under its argument's name.
        captured: The nodes that it is given after those. None is a table or another resource.
        outputs: A name for each result.
        is_training: Whether it was traced with `training=True`.
    """

    function: str
    inputs: tuple[TensorSpec, ...]
    captured: tuple[str | None, ...]
    outputs: tuple[str, ...]
    is_training: bool


class Objects(NamedTuple):
    """The objects in a TensorFlow 2 SavedModel, by paths of attributes such as "block_0/dense".

    Attributes:
        paths: That of each variable's node.
        layers: The Keras 2 layers. The path of what was saved is "".
        functions: The traces of each function, by its object's path and its name.
        signatures: The keys of its signatures.
        is_keras_3: Whether Keras 3 exported it, which saves no layers.
    """

    paths: Mapping[str, str]
    layers: Mapping[str, SavedLayer]
    functions: Mapping[tuple[str, str], tuple[Trace, ...]]
    signatures: tuple[str, ...]
    is_keras_3: bool = False


class TrainingMode(NamedTuple):
    """What a graph that was traced for inference does in training, where that is known.

    Attributes:
        momenta: For each batch norm's moving mean, its momentum, or None if it stays as it is.
        dropouts: For a recurrent kernel, the rates of its cell, as arguments of `nn.RNN`.
        notes: What no file says.
        warnings: What the file says, and the graph lacks.
    """

    momenta: Mapping[str, float | None] = {}
    dropouts: Mapping[str, Mapping[str, Any]] = {}
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
