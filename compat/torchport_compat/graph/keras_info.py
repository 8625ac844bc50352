"""What a graph that was built from a Keras model knows beside its nodes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torchport_compat.graph.structure import Ref


class KerasWeight(NamedTuple):
    """A variable's node, with the configurations of its regularizer and its constraint."""

    variable: str
    regularizer: Any = None
    constraint: Any = None


class KerasOutput(NamedTuple):
    """One of a Keras model's outputs.

    Attributes:
        name: What `compile` calls it.
        tensor: Its value.
        mask: Which of its steps count, or None.
        activation: "softmax" or "sigmoid", if that is the last thing done to it.
        logits: What that activation was given.
    """

    name: str
    tensor: Ref
    mask: Ref | None = None
    activation: str | None = None
    logits: Ref | None = None


class KerasInfo(NamedTuple):
    """What training needs to know of a Keras model, beside its graph.

    Attributes:
        version: That of the Keras which saved it, such as (2, 4).
        compiled: The stored arguments of `compile`, or None.
        weights: All the variables. The trainable ones are in the order of `trainable_weights`.
        outputs: The outputs, in order.
        activities: Each tensor that has an activity regularizer, with its configuration.
        losses: The tensors that were given to `add_loss`.
        warnings: What the graph does otherwise than the model did.
    """

    version: tuple[int, int]
    compiled: Mapping[str, Any] | None
    weights: tuple[KerasWeight, ...]
    outputs: tuple[KerasOutput, ...]
    activities: tuple[tuple[Ref, Any], ...] = ()
    losses: tuple[Ref, ...] = ()
    warnings: tuple[str, ...] = ()
