"""Roles from TensorFlow 1's names, in which a slot is called after its weight.

A name alone is not trusted: a slot must also have the shape of a variable that is there.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from torchport_compat.checkpoint.roles.role import OTHER, Kind, Role, optimizer_scalar, plain_role
from torchport_compat.checkpoint.tensor_info import TensorInfo

# The slots of each optimizer, in the order in which they take the suffixes "", "_1", "_2".
SLOTS = {
    "Adadelta": ("accum", "accum_update"),
    "Adagrad": ("accumulator",),
    "AdagradDA": ("gradient_accumulator", "gradient_squared_accumulator"),
    "Adam": ("m", "v"),
    "AdaMax": ("m", "v"),
    "AdamW": ("m", "v"),
    "Ftrl": ("accum", "linear"),
    "Momentum": ("momentum",),
    "MomentumW": ("momentum",),
    "Nadam": ("m", "v"),
    "ProximalAdagrad": ("accumulator",),
    "RMSProp": ("rms", "momentum"),
}
_CENTERED_RMSPROP = ("rms", "mg", "momentum")
_FAMILIES = {name.lower(): name for name in [*SLOTS, "SGD", "Adafactor", "LAMB", "Lion"]}

# Slots that are named for themselves, by BERT's optimizer and by Keras's.
_BERT_SLOTS = {"adam_m": "m", "adam_v": "v"}
_KERAS_SLOTS = {
    *("m", "v", "vhat", "u", "momentum", "rms", "mg", "accumulator", "linear"),
    *("accum_grad", "accum_var", "velocity", "average_gradient", "accumulated_grad"),
    "accumulated_delta_var",
}
_AVERAGES = {"ExponentialMovingAverage", "EMA", "ema", "MovingAverage", "avg", "average"}
_MESH_SLOT = re.compile(r"(.+)_slot_(v[rc]?|m)", re.DOTALL)  # Mesh TensorFlow's Adafactor
_NUMBERED = re.compile(r"(.*?)(?:_(\d{1,6}))?", re.DOTALL)
_LIKE_AN_OPTIMIZER = re.compile(
    r"(^|_)adam|adam$|adafactor|amsgrad|optimi[sz]er|(^|_)opt$", re.IGNORECASE
)
_LIKE_A_WEIGHT = re.compile(
    r"weight|kernel|bias|gamma|beta|scale|offset|shift|mean|var|embed|alpha|mask|^[bgw]$",
    re.IGNORECASE,
)


class _Slot(NamedTuple):
    """One of `tf.train`'s slots: `scope/owner/label_position`."""

    name: str
    scope: str
    owner: str | None
    label: str
    position: int


def split_number(word: str) -> tuple[str, int]:
    """Part "Adam_3" into "Adam" and 3."""
    match = _NUMBERED.fullmatch(word)
    assert match is not None
    return match[1], int(match[2] or 0)


def family_of(word: str) -> str | None:
    """TensorFlow 1's name for the optimizer that `word` names, as in "RMSprop_1"."""
    return _FAMILIES.get(split_number(word)[0].lower().removesuffix("optimizer"))


class NamedVariables:
    """A checkpoint's variables, to be classified by name."""

    def __init__(self, infos: Mapping[str, TensorInfo]) -> None:
        self._infos = infos
        self._names = {name.removesuffix(":0"): name for name in infos}
        self._labels: Counter[str] = Counter()  # of the variables that extend another's name

    def classify(self) -> dict[str, Role]:
        """The role of each variable."""
        roles, slots, masks = {}, [], []
        for name in self._infos:
            stem, _, leaf = name.removesuffix(":0").rpartition("/")
            if self._exact(stem, name):
                self._labels[split_number(leaf)[0]] += 1
        for name, info in self._infos.items():
            bare = name.removesuffix(":0")
            # Keras's SGD calls its slot `momentum`, which could pass for tf.train's Momentum.
            found: Role | _Slot | None = (
                self._under_optimizer(name, bare) if bare.endswith("/momentum") else None
            )
            found = found or self._companion(name, bare) or self._under_optimizer(name, bare)
            if isinstance(found, _Slot):
                slots.append(found)
            else:
                roles[name] = found or plain_role(bare, info)
                if bare.endswith(("/nm_mask", "/mask")):
                    masks.append(name)
        roles |= _number_slots(slots)
        if masks:
            roles |= self._masks(masks, roles)
        return {name: roles[name] for name in self._infos}

    def _exact(self, bare: str, like: str) -> str | None:
        """The variable called `bare`, if it has the shape of the variable `like`."""
        name = self._names.get(bare.removesuffix(":0"))
        return name if name and self._infos[name].shape == self._infos[like].shape else None

    def _scoped(self, stem: str, like: str) -> tuple[str, str | None]:
        """Part `stem` into an extra scope and the longest name of a variable shaped like `like`."""
        start = 0
        while not (owner := self._exact(stem[start:], like)):
            start = stem.find("/", start) + 1
            if not start:
                return "", None
        return stem[:start], owner

    def _companion(self, name: str, bare: str) -> Role | _Slot | None:
        """The role of a variable whose name is another's with a suffix."""
        stem, _, leaf = bare.rpartition("/")
        if (mesh := _MESH_SLOT.fullmatch(bare)) and (owner := self._names.get(mesh[1])):
            return Role(Kind.SLOT, owner, mesh[2], optimizer_name="Adafactor")
        if not stem:
            return None
        label, position = split_number(leaf)
        if label == "biased" and f"{stem}/local_step" in self._names:
            return OTHER  # the working value of a debiased average
        if label in _AVERAGES:
            return self._average(name, stem, label)
        if family_of(label) and (slot := self._train_slot(name, stem, label, position)):
            return slot
        if label in _BERT_SLOTS and (owner := self._scoped(stem, name)[1]):
            return Role(Kind.SLOT, owner, _BERT_SLOTS[label], position, "Adam")
        if _LIKE_AN_OPTIMIZER.search(label):
            scope, owner = self._scoped(stem, name)
            if owner := owner or self._names.get(stem):  # Adafactor's have shapes of their own
                return _Slot(name, scope, owner, label, position)
        if owner := self._exact(stem, name):
            if label in _KERAS_SLOTS and (self._labels[label] > 1 or label not in ("u", "v")):
                return Role(Kind.SLOT, owner, label, position)
            if label == "v" and self._labels["m"]:
                return Role(Kind.SLOT, owner, label, position)
            # An optimizer that was given a name of its own leaves it on several variables.
            if self._labels[label] > 1 and not _LIKE_A_WEIGHT.search(label):
                return _Slot(name, "", owner, label, position)
        return None

    def _average(self, name: str, stem: str, label: str) -> Role | None:
        is_standard = label == "ExponentialMovingAverage"
        if owner := self._scoped(stem, name)[1] if is_standard else self._exact(stem, name):
            return Role(Kind.MOVING_AVERAGE, owner)
        # This averages no variable. A scalar follows a loss; anything larger is the only copy of
        # something that the model needs, as in batch norm written by hand.
        return OTHER if self._infos[name].shape == () and label != "average" else None

    def _train_slot(self, name: str, stem: str, label: str, position: int) -> _Slot | None:
        scope, owner = self._scoped(stem, name)
        # Under a scope, a partitioned variable's slot gains a scrap of "/part_0": `w/t_0/Adam`.
        shorter = stem if stem[-1].isdigit() else ""
        while shorter and not owner:
            shorter = shorter.rpartition("/")[0]
            owner = self._exact(shorter, name)
        is_pair = f"{stem}/{label}" in self._names and f"{stem}/{label}_1" in self._names
        if owner or (label in SLOTS and is_pair):
            return _Slot(name, scope if owner else stem, owner, label, position)
        return None

    def _under_optimizer(self, name: str, bare: str) -> Role | None:
        """The role of a variable in the scope of one of Keras's optimizers."""
        parts = bare.split("/")
        at = next((i for i, part in enumerate(parts[:-1]) if family_of(part)), None)
        if at is None:
            return None
        family, rest, info = family_of(parts[at]), parts[at + 1 :], self._infos[name]
        for slot, weight in ((rest[-1], rest[:-1]), (rest[0], rest[1:])):
            label, position = split_number(slot)
            if label in _KERAS_SLOTS and (owner := self._scoped("/".join(weight), name)[1]):
                return Role(Kind.SLOT, owner, label, position, family)
        if len(rest) > 1:
            return None
        if info.shape == ():
            return optimizer_scalar(rest[0], info, split_number(parts[at])[1], family)
        if at and parts[at - 1].startswith("training"):  # Keras 2 numbered its slots
            return Role(Kind.SLOT, optimizer_name=family)
        return None

    def _masks(self, masks: list[str], roles: Mapping[str, Role]) -> dict[str, Role]:
        """Pair each pruning mask with the one weight of its shape in the nearest scope."""
        weights = defaultdict(list)
        for name in roles.keys() - set(masks):
            if roles[name].kind is Kind.WEIGHT:
                weights[name.rpartition("/")[0], self._infos[name].shape].append(name)
        found = {}
        for mask in masks:
            scope, shape = mask.rpartition("/")[0], self._infos[mask].shape
            if "_nm_ks/" in mask:  # SparseML's: <operation>_nm_ks/<hash>/nm_mask
                scope = mask.partition("_nm_ks/")[0]
                while scope and (scope, shape) not in weights:
                    scope = scope.rpartition("/")[0]
                owners = weights.get((scope, shape), [])
                found[mask] = Role(Kind.MASK, owners[0] if len(owners) == 1 else None)
            elif threshold := self._names.get(f"{scope}/threshold"):  # tf.contrib.model_pruning's
                owners = weights.get((scope, shape), [])
                found[mask] = Role(Kind.MASK, owners[0] if len(owners) == 1 else None)
                found[threshold] = OTHER
        return found


def _number_slots(slots: list[_Slot]) -> dict[str, Role]:
    """Give each of `tf.train`'s slots its name and its optimizer, from its place among its kin."""
    groups = defaultdict(list)
    for slot in slots:
        groups[slot.owner or "", slot.label, slot.scope].append(slot)
    roles = {}
    earlier: Counter[tuple[str, str]] = Counter()  # optimizers of the same weight in other scopes
    for (owner, label, scope), group in sorted(groups.items()):
        family, count = family_of(label), max(slot.position for slot in group) + 1
        names: tuple[str | None, ...] = SLOTS.get(family or "", ())
        if family == "RMSProp" and count % 2 and count % 3 == 0:
            names = _CENTERED_RMSPROP
        width, first = len(names) or count, earlier[owner or scope, label]
        for slot in group:
            number, place = divmod(slot.position, width)
            slot_name = names[place] if names else None
            details = slot_name, first + number, family or label, slot.position
            roles[slot.name] = Role(Kind.SLOT, slot.owner, *details)
        earlier[owner or scope, label] += -(-count // width)
    return roles
