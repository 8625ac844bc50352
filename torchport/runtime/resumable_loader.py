"""The training input of one rank, which repeats and can return to any place."""

import logging
import math
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

from lightning.pytorch import Trainer

from torchport.data.sharding import InputFn, Share, call_input_fn, loader_generators, open_pass
from torchport.runtime.checkpointing.run_state import Progress
from torchport.runtime.xla.joining import join_shares
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.rng import PrivateRng, derive_seed

logger = logging.getLogger("torchport")


class _NoBatchesError(ConfigError):
    pass


class Feed:
    """Deals batches from where `progress` stands, and moves it on as steps complete."""

    def __init__(
        self, input_fn: InputFn, progress: Progress, rank: int, world: int, shards: int = 1
    ) -> None:
        self.input_fn = input_fn
        self.rank, self.world = rank, world
        self.shards = shards  # the devices that this rank feeds, each with a batch of its own
        self.length: int | None = None  # batches of a pass, for all ranks together
        self._progress = progress
        self._can_seek = True
        self._source: Iterable[Any] | None = None
        self._shares: Iterator[Share] | None = None
        self._peeked: Share | None = None

    @classmethod
    def resume(
        cls, input_fn: InputFn, progress: Progress, rank: int, world: int, shards: int = 1
    ) -> "Feed":
        """The feed that an earlier call left open on this input, or else a new one."""
        feed: Feed | None = progress.open_feed
        is_alike = feed is not None and feed.world == world == 1 and feed.shards == shards
        if feed is None or feed.input_fn is not input_fn or not is_alike:
            feed = cls(input_fn, progress, rank, world, shards)
        progress.open_feed = None
        return feed

    def leave_open(self) -> None:
        """Offer the feed to the next call, if returning to its place would mean a replay."""
        if self._shares is not None and not self._can_seek:
            self._progress.open_feed = self

    def rounds_per_pass(self) -> int | None:
        self.peek()
        return None if self.length is None else math.ceil(self.length / (self.world * self.shards))

    def peek(self) -> Share:
        """The share that `take` returns next."""
        if self._peeked is None:
            if self._shares is None:
                self._shares = self._open()
            self._peeked = next(self._shares)
        return self._peeked

    def take(self) -> Share:
        share, self._peeked = self.peek(), None
        return share

    def commit(self, share: Share) -> None:
        """Record that a step has trained on everything up to `share`."""
        self._progress.batches = share.taken
        if share.is_last:
            self._end_pass()

    def _end_pass(self) -> None:
        self._progress.epoch += 1
        self._progress.batches = 0
        self._progress.loader_states = [g.get_state() for g in loader_generators(self._source)]
        self._shares = None

    def _make_source(self) -> Iterable[Any]:
        """An iterator is made for each pass. Anything else is made once, as for the first pass.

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

    def _open(self) -> Iterator[Share]:
        progress = self._progress
        random = PrivateRng(derive_seed(progress.seed, progress.epoch))
        if self._source is None or isinstance(self._source, Iterator):
            self._source = self._make_source()
        generators = loader_generators(self._source)
        for generator, state in zip(generators, progress.loader_states or [], strict=False):
            generator.set_state(state)
        progress.loader_states = [generator.get_state() for generator in generators]

        opened = open_pass(self._source, progress.epoch, random)
        self.length, self._can_seek = opened.length, opened.can_seek
        fingerprint = opened.fingerprint()
        if progress.batches and progress.input_fingerprint not in (None, fingerprint):
            logger.info("This input is not the one that the run stopped in; starting at its top.")
            progress.batches = 0
        progress.input_fingerprint = fingerprint
        shares = opened.shares(progress.batches, self.rank, self.world)
        if self.shards > 1:
            shares = join_shares(shares, self.shards)
        if head := list(islice(shares, 1)):
            return chain(head, shares)
        if progress.batches:  # the input has become shorter than the place in it
            self._end_pass()
            return self._open()
        raise _NoBatchesError(
            "input_fn gave no batches. If it returns an iterator that has been used up, make it "
            "return a new one at each call, so that training can repeat the input."
        )


class FeedLoader:
    """A feed as Lightning sees it: a loader whose epoch is the rest of the present pass."""

    # Lightning reads ahead on loaders without a length, which would run past the stored place.
    _UNKNOWN_LENGTH = 2**31 - 1

    def __init__(self) -> None:
        self.feed: Feed | None = None  # set once the ranks have started
        self.share: Share | None = None  # the one dealt last
        self._trainer: Trainer | None = None
        self._failure: _NoBatchesError | None = None

    def start(self, feed: Feed, trainer: Trainer) -> None:
        self.feed, self._trainer = feed, trainer

    def finish(self) -> None:
        """Called once training has ended and saved. Raises if the input ran out too early."""
        if self._failure is not None:
            raise self._failure
        if self.feed is not None:
            self.feed.leave_open()

    def __len__(self) -> int:
        assert self.feed is not None
        if self.feed.length is None:
            return self._UNKNOWN_LENGTH
        return math.ceil(self.feed.length / (self.feed.world * self.feed.shards))

    def __iter__(self) -> "FeedLoader":
        self.share = None
        return self

    def __next__(self) -> Any:
        assert self.feed is not None
        if self.share is not None and self.share.is_last:
            raise StopIteration
        try:
            self.share = self.feed.take()
        except _NoBatchesError as error:  # stop in good order, so that the steps so far are saved
            assert self._trainer is not None
            self._failure, self._trainer.should_stop = error, True
            raise StopIteration from None
        return self.share.batch

    def commit(self) -> None:
        assert self.feed is not None
        assert self.share is not None
        self.feed.commit(self.share)
