"""Joining batches for SPMD, so that a batch size is per device, as it is with processes."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from lightning.pytorch import Trainer

from torchport.data.sharding import InputFn, Shard, each_batch_once
from torchport.runtime.xla.plugins import SPMDStrategy
from torchport_compat.torch_utils.trees import concatenate

_REMEDY = (
    "With SPMD the devices' batches become one. Pad every batch to the same shape, and give values "
    "that change once for each example."
)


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
    return batches[0] if len(batches) == 1 else concatenate(batches, remedy=_REMEDY)
