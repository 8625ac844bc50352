"""The training input of one rank, which repeats and can return to any position."""

import logging
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from lightning.pytorch import Trainer

from torchport.data.sharding import InputFn, Shard, call_input_fn, loader_generators, open_epoch
from torchport.runtime.progress import RunProgress
from torchport.runtime.xla.joining import join_shards
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import PrivateRng, derive_seed

logger = logging.getLogger("torchport")


class _NoBatchesError(ConfigError):
    pass


class ResumableInput:
    """Gives batches from where `progress` stands, and moves it on as steps complete."""

    def __init__(
        self, input_fn: InputFn, progress: RunProgress, rank: int, world: int, devices: int = 1
    ) -> None:
        self.input_fn = input_fn
        self.rank, self.world = rank, world
        self.devices = devices  # the devices that this rank feeds, each with a batch of its own
        self.length: int | None = None  # batches of an epoch, for all ranks together
        self._progress = progress
        self._can_seek = True
        self._source: Iterable[Any] | None = None
        self._shards: Iterator[Shard] | None = None
        self._peeked: Shard | None = None

    @classmethod
    def resume(
        cls, input_fn: InputFn, progress: RunProgress, rank: int, world: int, devices: int = 1
    ) -> "ResumableInput":
        """The one that an earlier call left open on `input_fn`, or else a new one."""
        kept: ResumableInput | None = progress.open_input
        progress.open_input = None
        is_alike = kept and kept.world == world == 1 and kept.devices == devices
        if kept and is_alike and kept.input_fn is input_fn:
            return kept
        return cls(input_fn, progress, rank, world, devices)

    def leave_open(self) -> None:
        """Offer the input to the next call, if returning to its position would mean a replay."""
        if self._shards is not None and not self._can_seek:
            self._progress.open_input = self

    def rounds_per_epoch(self) -> int | None:
        self.peek()
        return None if self.length is None else math.ceil(self.length / (self.world * self.devices))

    def peek(self) -> Shard:
        """The shard that `take` returns next."""
        if self._peeked is None:
            if self._shards is None:
                self._shards = self._open()
            self._peeked = next(self._shards)
        return self._peeked

    def take(self) -> Shard:
        shard, self._peeked = self.peek(), None
        return shard

    def commit(self, shard: Shard) -> None:
        """Record that a step has trained on everything up to `shard`."""
        self._progress.batches = shard.taken
        if shard.is_last:
            self._end_epoch()

    def _end_epoch(self) -> None:
        self._progress.epoch += 1
        self._progress.batches = 0
        self._progress.loader_states = [g.get_state() for g in loader_generators(self._source)]
        self._shards = None

    def _make_source(self) -> Iterable[Any]:
        """An iterator is made for each epoch. Anything else is made once, as for the first.

        So a split or an order that `input_fn` draws is the same wherever the run resumes.
        """

        def make(epoch: int) -> Iterable[Any]:
            with PrivateRng(derive_seed(self._progress.seed, epoch, "input_fn")):
                return call_input_fn(self.input_fn)

        if self._source is None:
            source = make(0)
            if not (self._progress.epoch and isinstance(source, Iterator)):
                return source
        return make(self._progress.epoch)

    def _open(self) -> Iterator[Shard]:
        progress = self._progress
        random = PrivateRng(derive_seed(progress.seed, progress.epoch))
        if self._source is None or isinstance(self._source, Iterator):
            self._source = self._make_source()
        generators = loader_generators(self._source)
        for generator, state in zip(generators, progress.loader_states or [], strict=False):
            generator.set_state(state)
        progress.loader_states = [generator.get_state() for generator in generators]

        opened = open_epoch(self._source, progress.epoch, random)
        self.length, self._can_seek = opened.length, opened.can_seek
        fingerprint = opened.fingerprint()
        if progress.batches and progress.input_fingerprint not in (None, fingerprint):
            logger.info(
                "This is not the input that the run stopped in, so it starts from its beginning."
            )
            progress.batches = 0
        progress.input_fingerprint = fingerprint
        shards = opened.shards(progress.batches, self.rank, self.world)
        if self.devices > 1:
            shards = join_shards(shards, self.devices)
        if head := list(islice(shards, 1)):
            return chain(head, shards)
        if progress.batches:  # the input has become shorter than the position in it
            self._end_epoch()
            return self._open()
        raise _NoBatchesError(
            "input_fn gave no batches. If it returns an iterator that has been used up, make it "
            "return a new one at each call, so that training can repeat the input."
        )


class ResumableLoader:
    """A ResumableInput as Lightning sees it: a loader that gives the rest of the present epoch."""

    # Lightning reads ahead on loaders without a length, which would run past the stored position.
    _UNKNOWN_LENGTH = 2**31 - 1

    def __init__(self) -> None:
        self.input: ResumableInput | None = None  # set once the ranks have started
        self.shard: Shard | None = None  # the one given last
        self._trainer: Trainer | None = None
        self._failure: _NoBatchesError | None = None

    def start(self, training_input: ResumableInput, trainer: Trainer) -> None:
        self.input, self._trainer = training_input, trainer

    def finish(self) -> None:
        """Called once training has ended and saved. Raises if the input ran out too early."""
        if self._failure is not None:
            raise self._failure
        if self.input is not None:
            self.input.leave_open()

    @property
    def is_at_end(self) -> bool:
        """Whether the last batch that was given ends the epoch."""
        return self.shard is not None and self.shard.is_last

    def __len__(self) -> int:
        assert self.input is not None
        if self.input.length is None:
            return self._UNKNOWN_LENGTH
        return math.ceil(self.input.length / (self.input.world * self.input.devices))

    def __iter__(self) -> "ResumableLoader":
        self.shard = None
        return self

    def __next__(self) -> Any:
        assert self.input is not None
        if self.is_at_end:
            raise StopIteration
        try:
            self.shard = self.input.take()
        except _NoBatchesError as error:  # stop in good order, so that the steps so far are saved
            assert self._trainer is not None
            self._failure, self._trainer.should_stop = error, True
            raise StopIteration from None
        return self.shard.batch

    def commit(self) -> None:
        assert self.input is not None
        assert self.shard is not None
        self.input.commit(self.shard)
