"""Checking that all ranks start from the same state. Each reads the model directory by itself."""

import zlib
from collections.abc import Iterable

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from torchport.runtime.distributed.collectives import gather_objects
from torchport.runtime.progress import RunProgress
from torchport_compat.errors import CheckpointError

_SAMPLED_VALUES = 256


def check_same_start(
    trainer: Trainer, progress: RunProgress, optimizers: Iterable[Optimizer] = ()
) -> None:
    """Raise on every rank if they have restored different steps or runs.

    Weights are no evidence: new layers may differ until DDP gives every rank those of rank 0.
    """
    if trainer.world_size == 1:
        return
    own = (progress.step, progress.epoch, progress.batches, progress.seed, _checksum(optimizers))
    states = gather_objects(trainer, own)
    for rank, state in enumerate(states):
        if state != states[0]:
            other = "another run's " if state[0] == states[0][0] else ""
            raise CheckpointError(
                f"Rank 0 starts from step {states[0][0]}, and rank {rank} from {other}step "
                f"{state[0]}. Every machine must see the same checkpoints: use a shared disk or a "
                "bucket, or copy rank 0's newest checkpoint to the others."
            )


def _checksum(optimizers: Iterable[Optimizer]) -> int:
    slots = (slot for each in optimizers for own in each.state.values() for slot in own.values())
    samples = (slot.flatten()[:_SAMPLED_VALUES] for slot in slots if type(slot) is Tensor)
    # A sum, since a restored optimizer may list its slots in another order.
    return sum(zlib.crc32(x.detach().to("cpu", torch.float64).numpy().tobytes()) for x in samples)
