"""What a tensor is for, and what its own name and type say about that."""

import re
from enum import StrEnum
from typing import NamedTuple

from torchport_compat.checkpoint.tensor_info import TensorInfo

OPTIMIZER_ATTRIBUTE = re.compile(r"(.*_)?(optimizer|optim|opt)(_.*|\d*)", re.IGNORECASE)


class Kind(StrEnum):
    """The purposes that a tensor can have. Batch-norm statistics count as weights."""

    WEIGHT = "weight"
    SLOT = "optimizer slot"
    MOVING_AVERAGE = "moving average"
    MASK = "mask"
    COUNTER = "counter"
    OTHER = "other"


class Role(NamedTuple):
    """What one tensor is for.

    Attributes:
        kind: Its purpose.
        owner: The weight that a slot, a moving average or a mask belongs to, where it is known.
        slot: A slot's name, as `tf.train`'s `get_slot_names()` gives it, where it is known. For an
            optimizer's scalars, their name: "beta1_power", "iter", "learning_rate"...
        optimizer: Which optimizer, from 0. TensorFlow 1's names only tell apart the optimizers of
            one kind that share a weight: `w/Adam_2` and `beta1_power_1` give 1.
        optimizer_name: TensorFlow's name for that optimizer, such as "Adam", where it is known.
        position: For TensorFlow 1's slots, the number that ends the name: 3 for `w/Adam_3`.

    Example:
        >>> Role(Kind.SLOT, owner="w", slot="momentum").kind.value
        'optimizer slot'
    """

    kind: Kind
    owner: str | None = None
    slot: str | None = None
    optimizer: int = 0
    optimizer_name: str | None = None
    position: int | None = None


WEIGHT, COUNTER, OTHER = Role(Kind.WEIGHT), Role(Kind.COUNTER), Role(Kind.OTHER)

_BETA_POWER = re.compile(r"(?:.*/)?(beta[12]_power)(?:_(\d{1,6}))?")
_STEP = re.compile(r"(.*/)?(global_step|local_step|epoch|step)(_\d+)?")
_BOOKKEEPING = re.compile(
    r"(.*/)?_?(learning_rate|lr|(current_)?loss_scale|total|count|\w*loss|best_\w+)(_\d+)?"
    r"|(.*/)?(losses_avg|train_stats)/.*"
)
_NOT_WEIGHTS = re.compile(
    r"keras_api/metrics/|(^|[/\\])_?(compile_)?metrics[/\\].*(total|count|_positives|_negatives)$"
    r"|(^|/)(true|false)_(positives|negatives)(_\d+)?$|seed_generator|/_state_var$"
    r"|/moving_(mean|variance)/(_hidden|biased)$|_nm_ks/"
)


def plain_role(name: str, info: TensorInfo) -> Role:
    """The role of a tensor that belongs to no weight: a weight, a counter or something else."""
    if info.dtype in ("string", "bool") or not info.readable:
        return OTHER
    if info.shape == ():
        if power := _BETA_POWER.fullmatch(name):
            number = int(power[2] or 0)
            return Role(Kind.COUNTER, slot=power[1], optimizer=number, optimizer_name="Adam")
        if "int" in info.dtype or _STEP.fullmatch(name):
            return COUNTER
        if _BOOKKEEPING.fullmatch(name):
            return OTHER
    elif info.shape == (1,) and name.endswith("global_step"):
        return COUNTER
    return OTHER if _NOT_WEIGHTS.search(name) else WEIGHT


def optimizer_scalar(name: str, info: TensorInfo, optimizer: int, family: str | None) -> Role:
    """The role of an optimizer's update count or of one of its settings."""
    counts = "int" in info.dtype or (name.endswith("_power") and name.startswith("beta"))
    kind = Kind.COUNTER if counts else Kind.OTHER
    return Role(kind, None, name.lstrip("_"), optimizer, family)
