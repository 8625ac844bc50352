"""One epoch over an input, sharded among the ranks in rounds of one batch each.

Rank `r` of `w` takes batches `r`, `r + w`, ... So the ranks of a round together hold the batch
that one process would hold at `w` times the size, and no example is repeated.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from torchport.data.arrays import ArrayInput
from torchport.data.batches import fingerprint, to_tensors
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import PrivateRng, derive_seed, seed_host

InputFn = Callable[[], Iterable[Any]] | Iterable[Any]


class Shard(NamedTuple):
    """One rank's part of a round."""

    batch: Any
    is_filler: bool  # the epoch ran out before this rank; the batch is another's and must not count
    taken: int  # batches that all ranks have taken, this round's included
    is_last: bool


class Epoch(Protocol):
    length: int | None
    can_seek: bool

    def fingerprint(self) -> int:
        """Tells this input from another, without reading more than its top."""

    def shards(self, start: int, rank: int, world: int) -> Iterator[Shard]: ...


@runtime_checkable
class EpochSource(Protocol):
    """An input that shards and seeks by itself."""

    def open_epoch(self, epoch: int) -> Epoch: ...


def call_input_fn(input_fn: InputFn) -> Iterable[Any]:
    """Get the batches from an `input_fn`. A loader or an iterable may stand in for one."""
    source = input_fn() if callable(input_fn) else input_fn
    is_one_batch = isinstance(source, torch.Tensor | np.ndarray | Mapping | str) or (
        isinstance(source, tuple) and any(isinstance(x, torch.Tensor | np.ndarray) for x in source)
    )
    if is_one_batch or not isinstance(source, Iterable):
        raise ConfigError(
            f"input_fn must return a DataLoader or an iterable of batches, not a "
            f"{type(source).__name__}. For arrays, use torchport.array_input_fn(x, y)."
        )
    return source


def open_epoch(source: Iterable[Any], epoch: int, random: PrivateRng) -> Epoch:
    """Fix the order of one epoch. Whatever the input draws, it draws from `random`."""
    with random:
        if isinstance(source, EpochSource):
            return source.open_epoch(epoch)
        if isinstance(source, ArrayInput):
            return _IndexedEpoch(source.batches(epoch), len(source))
        if isinstance(source, Sequence):
            return _IndexedEpoch(lambda index: to_tensors(source[index]), len(source))
        for part in (source, getattr(source, "sampler", None), getattr(source, "dataset", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        if type(source) is DataLoader and _has_plan(source):
            return _LoaderEpoch(source, epoch, random)
    return _StreamEpoch(source, random)


def each_batch_once(
    input_fn: InputFn, rank: int = 0, world: int = 1, steps: int | None = None
) -> Iterator[Any]:
    """This rank's batches of one epoch, for evaluation: the same at every call, and no filler."""
    if type(input_fn) is list:  # it draws nothing, and swapping the generators is slow
        yield from map(to_tensors, input_fn[rank::world][:steps])
        return
    random = PrivateRng(0)
    with random:
        source = call_input_fn(input_fn)
    for shard in islice(open_epoch(source, 0, random).shards(0, rank, world), steps):
        if not shard.is_filler:
            yield shard.batch


def first_batch(input_fn: InputFn) -> Any:
    """The input's first batch, or None. A loader's own generators stay where they were."""
    with preserved_generators(input_fn):
        return next(each_batch_once(input_fn), None)


def loader_generators(source: Any) -> list[torch.Generator]:
    """The generators of a loader's own, whose state carries from one epoch to the next."""
    owners = [source, getattr(source, "sampler", None)]
    owners.append(getattr(getattr(source, "batch_sampler", None), "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(g for g in found if isinstance(g, torch.Generator)))


@contextmanager
def preserved_generators(*sources: Any) -> Iterator[None]:
    """Undo what the block draws from the loaders' own generators."""
    states = {g: g.get_state() for source in sources for g in loader_generators(source)}
    yield
    for generator, state in states.items():
        generator.set_state(state)


class _IndexedEpoch:
    """Batches that can be fetched by number, so resuming and sharding cost nothing."""

    length: int | None
    can_seek = True

    def __init__(self, batch_at: Callable[[int], Any], length: int) -> None:
        self._batch_at = batch_at
        self.length = self._length = length

    def fingerprint(self) -> int:
        return derive_seed(self._length, fingerprint(self._batch_at(0))) if self._length else 0

    def shards(self, start: int, rank: int, world: int) -> Iterator[Shard]:
        for index, is_filler, taken, is_last in shard_indices(start, self._length, rank, world):
            yield Shard(self._batch_at(index), is_filler, taken, is_last)


class _LoaderEpoch:
    """A DataLoader over a map-style dataset: each rank loads only its own batches."""

    length: int | None

    def __init__(self, loader: DataLoader[Any], epoch: int, random: PrivateRng) -> None:
        self._loader, self._random = loader, random
        self.can_seek = not loader.num_workers
        # A DataLoader draws this seed before its order. Doing the same keeps the order users know.
        self._seed = int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))
        self._plan = _plan(loader, epoch)
        self.length = len(self._plan)

    def fingerprint(self) -> int:
        first, dataset = self._plan[0] if self._plan else [], self._loader.dataset
        # With workers, the dataset may not expect to be read in this process.
        reads = 3 if len(first) and not self._loader.num_workers else 0
        with self._random:
            examples = {fingerprint(dataset[first[0]]) for _ in range(reads)}
        # An example that is augmented anew at each read says nothing of which input this is.
        return fingerprint([self.length, first, min(examples) if len(examples) == 1 else None])

    def shards(self, start: int, rank: int, world: int) -> Iterator[Shard]:
        loader = self._loader
        # A worker's random state depends on all that it has loaded, so workers replay the epoch.
        rounds = list(
            shard_indices(
                start % world if loader.num_workers else start, len(self._plan), rank, world
            )
        )
        own = DataLoader(
            loader.dataset,
            batch_sampler=[self._plan[index] for index, *_ in rounds],
            generator=torch.Generator().manual_seed(derive_seed(self._seed, rank)),
            **{name: getattr(loader, name) for name in _LOADER_SETTINGS},
        )
        batches = _iterate(own, self._random)
        for index, is_filler, taken, is_last in rounds:
            with self._random:
                seed_host(derive_seed(self._seed, index))
                batch = next(batches)
            if taken > start:
                yield Shard(to_tensors(batch), is_filler, taken, is_last)


class _StreamEpoch:
    """Any other iterable: every rank reads all of it, one batch ahead, and keeps its own part."""

    can_seek = False

    def __init__(self, source: Iterable[Any], random: PrivateRng) -> None:
        self.length = _length(source)
        stream = _read(source, random)
        head = list(islice(stream, 1))
        self._stream = chain(head, stream)
        self._fingerprint = fingerprint(head)

    def fingerprint(self) -> int:
        return self._fingerprint

    def shards(self, start: int, rank: int, world: int) -> Iterator[Shard]:
        for shard in shard_stream(self._stream, start, rank, world):
            yield shard._replace(batch=to_tensors(shard.batch))


def shard_stream(stream: Iterator[Any], start: int, rank: int, world: int) -> Iterator[Shard]:
    """A rank's part of each round of a stream of batches, after the first `start` batches."""
    taken = start
    ahead = list(islice(stream, start, start + 1))
    while ahead:
        batches = [*ahead, *islice(stream, world - 1)]
        ahead = list(islice(stream, 1))
        taken += len(batches)
        is_filler = rank >= len(batches)
        yield Shard(batches[0 if is_filler else rank], is_filler, taken, not ahead)


_LOADER_SETTINGS = [
    "collate_fn",
    "multiprocessing_context",
    "num_workers",
    "pin_memory",
    "prefetch_factor",
    "timeout",
    "worker_init_fn",
]


def shard_indices(
    start: int, length: int, rank: int, world: int
) -> Iterator[tuple[int, bool, int, bool]]:
    """For each round, the index of the rank's batch, and then the other fields of its Shard."""
    for first in range(start, length, world):
        is_filler = first + rank >= length
        taken = min(first + world, length)
        yield first if is_filler else first + rank, is_filler, taken, taken == length


def _has_plan(loader: DataLoader[Any]) -> bool:
    is_map_style = not isinstance(loader.dataset, IterableDataset)
    return is_map_style and loader.batch_sampler is not None and _length(loader) is not None


def _plan(loader: DataLoader[Any], epoch: int) -> list[Any]:
    sampler = loader.sampler
    if type(sampler) is not DistributedSampler or loader.batch_size is None:
        return list(loader.batch_sampler or [])
    # It has been sharded already, and padded. Take the order of the whole dataset instead.
    whole: DistributedSampler[Any] = DistributedSampler(
        loader.dataset, num_replicas=1, rank=0, shuffle=sampler.shuffle, seed=sampler.seed
    )
    whole.set_epoch(epoch)
    return list(BatchSampler(whole, loader.batch_size, loader.drop_last))


def _length(source: Iterable[Any]) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a DataLoader has __len__ even when its dataset has none
        return None


def _iterate(source: Iterable[Any], owner: object) -> Iterator[Any]:
    batches = iter(source)
    if isinstance(source, DataLoader) and source.num_workers:
        # Collected as part of a cycle, it would find its queues closed, and wait 5 s per worker.
        weakref.finalize(owner, lambda _: None, batches)
    return batches


def _read(source: Iterable[Any], random: PrivateRng) -> Iterator[Any]:
    with random:
        batches = _iterate(source, random)
    while True:
        with random:
            following = list(islice(batches, 1))
        if not following:
            return
        yield following[0]
