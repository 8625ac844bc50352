"""Exchanges between ranks. With one process they do nothing."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor, nn

from torchport.runtime.distributed.links import find_links
from torchport.runtime.xla import devices as xla

T = TypeVar("T")

_MOST_GATHERED = 4096  # elements. Gloo gathers a few in a third of the time that it sums them in.


def has_xla_ranks(trainer: Trainer) -> bool:
    """Whether the ranks are XLA's, which `torch.distributed` does not know of."""
    return trainer.world_size > 1 and trainer.strategy.root_device.type == "xla"


def all_sum(trainer: Trainer, tensor: Tensor) -> Tensor:
    """The sum over all ranks. `tensor` may be overwritten."""
    if has_xla_ranks(trainer):
        return xla.sum_replicas(tensor)
    if trainer.world_size > 1:
        if tensor.is_sparse:
            return _sum_rows(tensor.coalesce())
        if tensor.is_cpu and tensor.numel() * trainer.world_size <= _MOST_GATHERED:
            parts = _gather_few(tensor, trainer.world_size)
            return sum(parts[1:], parts[0])
        links = find_links(2) if trainer.world_size == 2 else None
        if links and tensor.is_cpu and tensor.is_contiguous():
            links.add_pair(tensor.detach())
        else:
            dist.all_reduce(tensor)
    return tensor


def any_rank(trainer: Trainer, *flags: bool) -> list[bool]:
    """For each flag, whether some rank has raised it."""
    if trainer.world_size == 1:
        return list(flags)
    if links := find_links(trainer.world_size):
        return [any(votes) for votes in zip(*links.gather(bytes(map(bool, flags))), strict=True)]
    votes = torch.tensor(flags, dtype=torch.float32, device=trainer.strategy.root_device)
    return [vote > 0 for vote in all_sum(trainer, votes).tolist()]


def gather_objects(trainer: Trainer, value: T) -> list[T]:
    """Every rank's value, in the order of the ranks."""
    if trainer.world_size == 1:
        return [value]
    if has_xla_ranks(trainer):
        return xla.gather_replicas(value)
    values: list[Any] = [None] * trainer.world_size
    dist.all_gather_object(values, value)
    return values


def share_buffers(trainer: Trainer, module: nn.Module) -> None:
    """Give every rank the moving statistics of rank 0, which are the ones that get saved."""
    if trainer.world_size == 1:
        return
    # A stateful RNN follows its own rank's rows.
    layers = (layer for layer in module.modules() if not getattr(layer, "stateful", False))
    buffers = [buffer for layer in layers for buffer in layer.buffers(recurse=False)]
    if has_xla_ranks(trainer):
        xla.copy_from_first_replica(buffers)
    elif dist.is_initialized():
        for buffer in buffers:
            dist.broadcast(buffer, src=0)


def connect_metrics(trainer: Trainer, modules: Iterable[nn.Module]) -> None:
    """Have the metrics in `modules` add up over the ranks, where they would not by themselves."""
    if has_xla_ranks(trainer):
        xla.connect_metrics(modules)


def _sum_rows(own: Tensor) -> Tensor:
    """Only the rows that are there travel. NCCL has no `all_reduce` for sparse tensors."""
    sizes = _gather(own.indices().new_tensor([len(own.values())]))
    most, counts = int(max(sizes)), [int(size) for size in sizes]

    def joined(rows: Tensor) -> Tensor:
        parts = _gather(torch.cat([rows, rows.new_zeros(most - len(rows), *rows.shape[1:])]))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    indices, values = joined(own.indices().T).T, joined(own.values())
    return torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False).coalesce()


def _gather_few(tensor: Tensor, world: int) -> list[Tensor]:
    links = find_links(world)
    if links is None or not tensor.numel() or tensor.dtype not in (torch.float32, torch.float64):
        return _gather(tensor)
    joined = bytearray().join(links.gather(tensor.numpy(force=True).tobytes()))
    return list(torch.frombuffer(joined, dtype=tensor.dtype).view(world, *tensor.shape).unbind())


def _gather(tensor: Tensor) -> list[Tensor]:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return parts
