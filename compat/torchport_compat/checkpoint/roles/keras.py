"""Roles in Keras's files, where an optimizer's state lies in a group of its own."""

import re
from collections import defaultdict

from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.locate import natural_key
from torchport_compat.checkpoint.roles.names import NamedVariables
from torchport_compat.checkpoint.roles.role import (
    OPTIMIZER_ATTRIBUTE,
    OTHER,
    Kind,
    Role,
    optimizer_scalar,
    plain_role,
)

NUMBERED_VARIABLE = re.compile(r"(.*?)/?vars/(\d+)", re.DOTALL)

_OPTIMIZER_GROUP = "optimizer_weights/"
_METRICS = re.compile(r"_?(compiled?_)?(metrics|loss_tracker)|\w+_(tracker|metric)")


def is_training_state(name: str) -> bool:
    """Whether a dataset belongs to an optimizer, a metric or a random generator."""
    return name.startswith(_OPTIMIZER_GROUP) or bool(_optimizer_of(name)) or _is_bookkeeping(name)


def classify_keras(checkpoint: Checkpoint) -> dict[str, Role]:
    """The role of each dataset."""
    roles, numbered, named = {}, defaultdict(list), {}
    for name in checkpoint:
        if name.startswith(_OPTIMIZER_GROUP):
            named[name.removeprefix(_OPTIMIZER_GROUP)] = name
        elif optimizer := _optimizer_of(name):
            numbered[optimizer].append(name)
        elif _is_bookkeeping(name):
            roles[name] = OTHER
        else:
            roles[name] = plain_role(name.removesuffix(":0"), checkpoint.info(name))
    for number, names in enumerate(numbered.values()):
        roles |= _numbered_state(checkpoint, sorted(names, key=natural_key), number)
    if named:
        roles |= _named_state(checkpoint, named)
    return {name: roles[name] for name in checkpoint}


def _path(name: str) -> list[str]:
    """The attributes that lead from the model to a numbered variable. Windows wrote backslashes."""
    numbered = NUMBERED_VARIABLE.fullmatch(name)
    return re.split(r"[/\\]", numbered[1]) if numbered else []


def _optimizer_of(name: str) -> str | None:
    path = _path(name)
    return "/".join(path) if path and OPTIMIZER_ATTRIBUTE.fullmatch(path[-1]) else None


def _is_bookkeeping(name: str) -> bool:
    path = _path(name)
    return bool(path and (_METRICS.fullmatch(path[0]) or "seed_generator" in path[-1]))


def _numbered_state(checkpoint: Checkpoint, names: list[str], number: int) -> dict[str, Role]:
    """An update count, perhaps a rate, and then slots. Their order alone would be a guess."""
    roles = dict.fromkeys(names, Role(Kind.SLOT, optimizer=number))
    for name, setting in zip(names, ["iterations", "learning_rate"], strict=False):
        if checkpoint.info(name).shape == ():
            roles[name] = optimizer_scalar(setting, checkpoint.info(name), number, None)
    return roles


def _named_state(checkpoint: Checkpoint, state: dict[str, str]) -> dict[str, Role]:
    """Find owners by the variables' own names, which follow the layer's in each path."""
    weights = {
        name.partition(f"{layer}/")[2]: name
        for layer, names in checkpoint.keras_layers().items()
        for name in names
    }
    infos = {short: checkpoint.info(name) for short, name in (weights | state).items()}
    found, roles = NamedVariables(infos).classify(), {}
    for short, name in state.items():
        role, info = found[short], infos[short]
        if role.kind is Kind.SLOT:
            roles[name] = role._replace(owner=weights.get(role.owner) if role.owner else None)
        elif info.shape == ():
            setting = short.removesuffix(":0").rpartition("/")[2]
            roles[name] = optimizer_scalar(setting, info, 0, role.optimizer_name)
        else:
            roles[name] = Role(Kind.SLOT)
    return roles
