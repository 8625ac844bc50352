"""What a Keras file or an object checkpoint records of its optimizer."""

from collections.abc import Mapping
from typing import Any

from torchport.translation.keras import keras_graph
from torchport.translation.keras_training.optimizers import older_settings, trainable_tensors
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.keras_state import (
    has_alternating_slots,
    optimizer_kind,
    read_optimizer_state,
)
from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.checkpoint.roles.names import family_of
from torchport_compat.errors import CheckpointError

_RATES = ("learning_rate", "current_learning_rate", "lr")


def keras_settings(checkpoint: Checkpoint, roles: Mapping[str, Role]) -> dict[str, Any]:
    """The first optimizer's settings under Keras's names, with its rate as `lr`.

    `family` is Keras's name for its kind, if the file says.
    """
    settings = checkpoint.keras_optimizer()
    kind = optimizer_kind(settings)
    if kind and not has_alternating_slots(checkpoint, settings):
        settings |= older_settings(kind, settings)
    if kind := kind or settings.get("class_name", "").rpartition(">")[2]:
        settings["family"] = keras_family(kind)
    for name, role in roles.items():
        if role.kind is Kind.OTHER and role.slot and not role.optimizer:
            info = checkpoint.info(name)
            if info.shape == () and info.dtype.startswith("float"):
                settings[role.slot] = float(checkpoint[name])
    rates = [settings.pop(key) for key in _RATES if key in settings]
    return settings | ({"lr": rates[0]} if rates else {})


def keras_family(kind: str) -> str:
    """The name under which slots know one of Keras's optimizers."""
    return "Adam" if kind == "AdamW" else family_of(kind) or kind


def name_keras_slots(checkpoint: Checkpoint, family: str | None) -> dict[str, Role]:
    """The roles of a Keras file's slots, which follow the order of the trainable weights.

    None is named unless the configuration gives that order, and every shape bears it out.
    """
    if family is None or not checkpoint.keras_optimizer_values():
        return {}
    try:
        graph = keras_graph(checkpoint)
    except CheckpointError:  # a subclassed model, whose order only its code knows
        return {}
    slots = read_optimizer_state(checkpoint, trainable_tensors(graph)).slots or {}
    return {
        name: Role(Kind.SLOT, owner, slot, optimizer_name=family)
        for owner, own in slots.items()
        for slot, name in own.items()
    }
