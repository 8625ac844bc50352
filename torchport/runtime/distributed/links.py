"""Exchanges among forked ranks, through sockets to rank 0 and memory that they share.

Gloo passes every exchange through two more threads, which takes as long as a small model's step.
"""

import mmap
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import cycle

import torch
from torch import Tensor
from torch.distributed.constants import default_pg_timeout

_SLOT_BYTES = 2**21


def shared_memory() -> mmap.mmap:
    """What the ranks need for `Links.add_pair`. It must be made before they are forked."""
    return mmap.mmap(-1, 4 * _SLOT_BYTES)


class Links:
    """One rank's sockets: rank 0 has one for each other rank, in order, and the others one."""

    def __init__(
        self, rank: int, world: int, sockets: list[socket.socket], memory: mmap.mmap
    ) -> None:
        self.rank, self.world, self._sockets = rank, world, sockets
        # Two pairs of slots take turns, so that a rank may write while the other still reads.
        pairs = torch.frombuffer(memory, dtype=torch.uint8).view(2, 2, -1)
        self._slots = cycle([pair.unbind() for pair in pairs])

    def gather(self, own: bytes) -> list[bytes]:
        """Every rank's bytes, in the order of the ranks. All must give as many, and few."""
        for link in self._sockets:
            _send(link, own)
        if self.rank:
            parts = [_receive(self._sockets[0], len(own)) for _ in range(self.world - 1)]
            return [*parts[: self.rank], own, *parts[self.rank :]]
        parts = [_receive(link, len(own)) for link in self._sockets]
        for index, link in enumerate(self._sockets):
            if others := b"".join(parts[:index] + parts[index + 1 :]):
                _send(link, others)
        return [own, *parts]

    def add_pair(self, tensor: Tensor) -> None:
        """Add the other rank's contiguous tensor to this one. There must be just two ranks.

        With more, the sum would depend on the order of the additions, and so differ from gloo's.
        """
        for part in tensor.view(-1).split(_SLOT_BYTES // tensor.itemsize):
            slots = [slot[: part.nbytes].view(part.dtype) for slot in next(self._slots)]
            slots[self.rank].copy_(part)
            self.gather(b"\0")  # both have written
            part.add_(slots[1 - self.rank])


_LINKS: ContextVar[Links | None] = ContextVar("links", default=None)


@contextmanager
def linked(
    rank: int, world: int, sockets: list[socket.socket], memory: mmap.mmap
) -> Iterator[None]:
    """Have `find_links` give these sockets. Leaving the block releases the ranks that wait."""
    for link in sockets:
        link.settimeout(default_pg_timeout.total_seconds())
    token = _LINKS.set(Links(rank, world, sockets, memory))
    try:
        yield
    finally:
        _LINKS.reset(token)
        for link in sockets:
            with link, suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)  # a loader's workers hold copies of it


def find_links(world: int) -> Links | None:
    """The links among this many ranks, if they were forked."""
    links = _LINKS.get()
    return links if links is not None and links.world == world else None


def _send(link: socket.socket, data: bytes) -> None:
    try:
        link.sendall(data, socket.MSG_NOSIGNAL)
    except ConnectionError as error:
        raise _lost_peer() from error


def _receive(link: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        try:
            part = link.recv(size - len(data))
        except ConnectionError as error:
            raise _lost_peer() from error
        if not part:
            raise _lost_peer()
        data += part
    return data


def _lost_peer() -> RuntimeError:
    return RuntimeError("Connection closed by peer")  # as gloo says it, which the launcher knows
