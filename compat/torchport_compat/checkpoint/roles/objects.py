"""Roles from the object graph of a TensorFlow 2 checkpoint.

A key is only the shortest path to a variable, and that path may lead through the optimizer. So a
weight is told from a slot by what else refers to it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.roles.names import NamedVariables
from torchport_compat.checkpoint.roles.role import (
    OPTIMIZER_ATTRIBUTE,
    OTHER,
    Kind,
    Role,
    optimizer_scalar,
    plain_role,
)
from torchport_compat.checkpoint.tensor_info import VALUE_SUFFIX

_COUNTS = {"iter", "iterations", "_iterations"}
_RATES = {"learning_rate", "_learning_rate", "_current_learning_rate", "_variables", "decay"}
_WEIGHT_LIST = "_trainable_variables"  # Keras 3's optimizers keep the model's variables here
_SLOT_LISTS = {"_momentums": "m", "_velocities": "v", "_velocity_hats": "vhat"}  # Adam's


def is_object_key(name: str) -> bool:
    """Whether a name is a path through the object graph, and not one of TensorFlow 1's."""
    return "/.ATTRIBUTES/" in name


class ObjectVariables:
    """The variables of an object-based checkpoint, to be classified by their place in its graph."""

    def __init__(self, checkpoint: Checkpoint, nodes: Sequence[Any]) -> None:
        self._checkpoint = checkpoint
        self._nodes = nodes
        self._children = [{c.local_name: c.node_id for c in n.children} for n in nodes]
        self._keys: dict[int, str] = {}
        self._full_names: dict[str, str] = {}
        for node_id, node in enumerate(nodes):
            for value in node.attributes:
                key = value.checkpoint_key
                if value.name == "VARIABLE_VALUE" and key in checkpoint and is_object_key(key):
                    self._keys[node_id], self._full_names[key] = key, value.full_name

    def classify(self) -> dict[str, Role]:
        """The role of each tensor that has an object's key."""
        roles = {name: self._by_key(name) for name in self._checkpoint if is_object_key(name)}
        optimizers = self._optimizers()
        weight_lists = [self._children[node].get(_WEIGHT_LIST, 0) for node in optimizers]
        model = self._reach([0, *weight_lists] if self._nodes else [], avoid=set(optimizers))
        by_name = self._by_full_name()
        for number, optimizer in enumerate(optimizers):
            for node in self._reach([optimizer], avoid=model) & self._keys.keys():
                key = self._keys[node]
                info, named = self._checkpoint.info(key), by_name.get(key, OTHER)
                if named.kind is Kind.SLOT:
                    roles[key] = named._replace(optimizer=number)
                elif info.shape == ():
                    leaf = key.removesuffix(VALUE_SUFFIX).rpartition("/")[2]
                    roles[key] = optimizer_scalar(leaf, info, number, None)
                else:
                    roles[key] = Role(Kind.SLOT, optimizer=number)
            roles |= self._declared_slots(optimizer, number, model)
        for key, named in by_name.items():
            if named.kind in (Kind.MOVING_AVERAGE, Kind.MASK) and roles[key].kind is Kind.WEIGHT:
                roles[key] = named
        return roles | self._pruning_masks()

    def _by_key(self, key: str) -> Role:
        if not key.endswith(VALUE_SUFFIX):
            return OTHER  # a table's contents, an iterator's position, a configuration
        if "seed_generator" in self._full_names.get(key, ""):
            return OTHER  # Keras 3 exports a dropout's random state among the numbered variables
        if "/.OPTIMIZER_SLOT/" in key:
            return Role(Kind.SLOT)
        return plain_role(key.removesuffix(VALUE_SUFFIX), self._checkpoint.info(key))

    def _optimizers(self) -> list[int]:
        found = {i for i, node in enumerate(self._nodes) if node.slot_variables}
        for node_id, children in enumerate(self._children):
            if children.keys() & _COUNTS and children.keys() & _RATES and node_id:
                found.add(node_id)
            for name, child in children.items():
                state = self._children[child].keys()
                if OPTIMIZER_ATTRIBUTE.fullmatch(name) and state & {
                    *_COUNTS,
                    *_RATES,
                    "step",
                    "m",
                }:
                    found.add(child)
        return sorted(found)

    def _reach(self, starts: Iterable[int], avoid: Collection[int]) -> set[int]:
        reached, pending = set(), list(starts)
        while pending:
            node = pending.pop()
            if node not in reached and node not in avoid:
                reached.add(node)
                pending += self._children[node].values()
        return reached

    def _by_full_name(self) -> dict[str, Role]:
        """What the variables' own names say, for those whose names are unique."""
        keys = defaultdict(list)
        for key, full_name in self._full_names.items():
            keys[full_name].append(key)
        unique = {name: found[0] for name, found in keys.items() if len(found) == 1}
        infos = {name: self._checkpoint.info(key) for name, key in unique.items()}
        return {
            unique[name]: role._replace(owner=unique.get(role.owner) if role.owner else None)
            for name, role in NamedVariables(infos).classify().items()
        }

    def _declared_slots(self, optimizer: int, number: int, model: set[int]) -> dict[str, Role]:
        slots = [
            (slot.slot_variable_node_id, slot.original_variable_node_id, slot.slot_name)
            for slot in self._nodes[optimizer].slot_variables
        ]
        lists = {name: self._children[node] for name, node in self._children[optimizer].items()}
        weights = lists.get(_WEIGHT_LIST, {})
        for name, items in lists.items():
            if name not in (_WEIGHT_LIST, "_variables") and items.keys() == weights.keys():
                slot_name = _SLOT_LISTS.get(name) if "_velocities" in lists else None
                slots += [(items[i], weights[i], slot_name) for i in items if items[i] not in model]
        return {
            self._keys[node]: Role(Kind.MOVING_AVERAGE, self._keys.get(owner))
            if slot_name == "average"  # TensorFlow Addons keeps it as a slot
            else Role(Kind.SLOT, self._keys.get(owner), slot_name, number)
            for node, owner, slot_name in slots
            if node in self._keys
        }

    def _pruning_masks(self) -> dict[str, Role]:
        """Model Optimization keeps a (weight, mask, threshold) for each pruned weight."""
        roles: dict[str, Role] = {}
        for children in self._children:
            if "pruning_vars" in children:
                for triple in self._children[children["pruning_vars"]].values():
                    nodes = self._children[triple]
                    weight, mask, threshold = (self._keys.get(nodes.get(i, -1)) for i in "012")
                    if mask and threshold:
                        roles |= {mask: Role(Kind.MASK, weight), threshold: OTHER}
        return roles
