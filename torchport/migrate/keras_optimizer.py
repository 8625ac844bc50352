"""What a Keras file or an object checkpoint records of its optimizer."""

from collections.abc import Mapping
from typing import Any

from torchport_compat.checkpoint import Checkpoint
from torchport_compat.checkpoint.locate import natural_key
from torchport_compat.checkpoint.roles import Kind, Role
from torchport_compat.checkpoint.roles.keras import NUMBERED_VARIABLE
from torchport_compat.checkpoint.roles.names import family_of
from torchport_compat.mapping.checkpoint_metadata import CheckpointMetadata

_RATES = ("learning_rate", "current_learning_rate", "lr")
_NUMBERED_SLOTS = {"Adam": ("m", "v"), "SGD": ("momentum",)}  # each weight's, one after another


def keras_settings(checkpoint: Checkpoint, roles: Mapping[str, Role]) -> dict[str, Any]:
    """The first optimizer's settings under Keras's names, with its rate as `lr`.

    `family` is Keras's name for its kind, if the file says.
    """
    settings = checkpoint.keras_optimizer()
    if kind := settings.get("class_name"):
        kind = kind.rpartition(">")[2]
        settings["family"] = family_of(kind) or kind
    for name, role in roles.items():
        if role.kind is Kind.OTHER and role.slot and not role.optimizer:
            info = checkpoint.info(name)
            if info.shape == () and info.dtype.startswith("float"):
                settings[role.slot] = float(checkpoint[name])
    rates = [settings.pop(key) for key in _RATES if key in settings]
    return settings | ({"lr": rates[0]} if rates else {})


def name_numbered_slots(
    checkpoint: Checkpoint, roles: Mapping[str, Role], metadata: CheckpointMetadata, family: str
) -> dict[str, Role]:
    """The roles of a `.keras` file's slots, which follow the order of the trainable weights.

    None is named unless the configuration gives that order, and every shape bears it out.
    """
    numbered = [
        name for name in sorted(roles, key=natural_key) if NUMBERED_VARIABLE.fullmatch(name)
    ]
    slots = [name for name in numbered if roles[name] == Role(Kind.SLOT)]
    weights = [name for name in numbered if roles[name].kind is Kind.WEIGHT]
    if family not in _NUMBERED_SLOTS or not all(name in metadata.order for name in weights):
        return {}
    layers: dict[int, list[str]] = {}
    for name in weights:
        layers.setdefault(metadata.order[name], []).append(name)
    trained = []
    for _, names in sorted(layers.items()):
        config = metadata.config(names[0])
        if len({name.rpartition("/")[0] for name in names}) > 1:
            return {}  # a layer's parts are stored by the alphabet
        if config.get("trainable", True):
            trained += names[:-2] if config.get("class_name") == "BatchNormalization" else names
    wanted = [(owner, slot) for owner in trained for slot in _NUMBERED_SLOTS[family]]
    if [checkpoint.info(n).shape for n in slots] != [checkpoint.info(n).shape for n, _ in wanted]:
        return {}
    return {
        name: Role(Kind.SLOT, owner, slot, optimizer_name=family)
        for name, (owner, slot) in zip(slots, wanted, strict=True)
    }
