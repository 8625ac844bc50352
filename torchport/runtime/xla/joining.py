"""Joining batches for SPMD, so that a batch size is per device, as it is with processes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from torchport.data.sharding import InputFn, Shard, each_batch_once
from torchport.runtime.xla.plugins import SPMDStrategy
from torchport_compat.errors import ConfigError


def count_joined(trainer: Trainer) -> int:
    """How many devices this one process feeds."""
    return trainer.strategy.shards if isinstance(trainer.strategy, SPMDStrategy) else 1


def join_shards(shards: Iterator[Shard], devices: int) -> Iterator[Shard]:
    """Make each `devices` of an epoch's shards into one. The last may have fewer."""
    while group := list(islice(shards, devices)):
        yield group[-1]._replace(batch=join_batches([shard.batch for shard in group]))


def evaluation_batches(trainer: Trainer, input_fn: InputFn, steps: int | None) -> Iterator[Any]:
    """What this process evaluates: one epoch, or `steps` batches for each of its devices."""
    devices = count_joined(trainer)
    batches = each_batch_once(
        input_fn, trainer.global_rank, trainer.world_size, steps and steps * devices
    )
    while group := list(islice(batches, devices)):
        yield join_batches(group)


def join_batches(batches: Sequence[Any]) -> Any:
    """One batch that has the examples of all, in order."""
    first = batches[0]
    if len(batches) == 1:
        return first
    if isinstance(first, Tensor | np.ndarray) and first.ndim:
        if any(other.shape[1:] != first.shape[1:] for other in batches):
            raise _unjoinable(f"arrays of shapes {[list(other.shape) for other in batches]}")
        return torch.cat(list(batches)) if isinstance(first, Tensor) else np.concatenate(batches)
    if isinstance(first, Mapping):
        return {key: join_batches([other[key] for other in batches]) for key in first}
    if isinstance(first, tuple | list):
        if first and all(isinstance(item, str | bytes) for item in first):  # a text per example
            return type(first)(item for other in batches for item in other)
        if any(len(other) != len(first) for other in batches):
            raise _unjoinable(f"lists of lengths {[len(other) for other in batches]}")
        parts = [join_batches(part) for part in zip(*batches, strict=True)]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if any(other != first for other in batches):
        raise _unjoinable(f"the single values {list(batches)}")
    return first


def _unjoinable(what: str) -> ConfigError:
    return ConfigError(
        f"With SPMD the devices' batches are joined into one, and they hold {what}. Pad every "
        "batch to the same shape, and give values that change once for each example."
    )
