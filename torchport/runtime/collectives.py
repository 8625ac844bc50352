"""Exchanges between ranks. With one process they do nothing."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn

T = TypeVar("T")


def all_sum(trainer: Trainer, tensor: Tensor) -> Tensor:
    """The sum over all ranks. `tensor` may be overwritten."""
    if trainer.world_size > 1:
        dist.all_reduce(tensor)
    return tensor


def any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    """For each flag, whether some rank has raised it."""
    if trainer.world_size == 1:
        return list(flags)
    votes = torch.tensor(flags, dtype=torch.float32, device=trainer.strategy.root_device)
    return [vote > 0 for vote in all_sum(trainer, votes).tolist()]


def gather_objects(trainer: Trainer, value: T) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(values, value)
    return values


def share_buffers(trainer: Trainer, module: nn.Module) -> None:
    """Give every rank the moving statistics of rank 0, which are the ones that get saved."""
    if trainer.world_size == 1 or not dist.is_initialized():
        return
    for layer in module.modules():
        if not getattr(layer, "stateful", False):  # a stateful RNN follows its own rank's rows
            for buffer in layer.buffers(recurse=False):
                dist.broadcast(buffer, src=0)
