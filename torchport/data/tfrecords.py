"""`tfrecord_input_fn`: batches from TFRecord files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, starmap
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from torchport.data.batches import fingerprint, to_tensors
from torchport.data.joint_parsing import parsed_together
from torchport.data.record_parser import RecordParser
from torchport.data.record_readers import Batching, SeekingReader, StreamingReader
from torchport.data.sharding import Shard
from torchport_compat.checks import count, optional_count, switch
from torchport_compat.errors import TorchportError
from torchport_compat.files import StrPath
from torchport_compat.records import FeatureSpec, RecordFile, TFRecordDataset
from torchport_compat.torch_utils.rng import derive_seed


def tfrecord_input_fn(
    pattern: StrPath | Iterable[StrPath],
    features: FeatureSpec | None = None,
    label: str | Sequence[str] | None = None,
    batch_size: int = 128,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    map_fn: Callable[[Any], Any] | None = None,
    num_workers: int = 0,
    sequence_features: FeatureSpec | None = None,
    drop_last: bool = False,
    shuffle_buffer_size: int | None = None,
    compression_type: str | None = None,
) -> "TFRecordInput":
    """Make an `input_fn` that gives each record of some TFRecord files once an epoch.

    Args:
        pattern: A path, URL or pattern, or a list of them.
        features: As for `parse_example`. Without any, `map_fn` gets an array of the records.
        label: The feature that makes a batch `(features, labels)`. A list gives a dictionary.
        batch_size: Examples per batch and process.
        shuffle: Whether each epoch has a new order.
        seed: Fixes those orders, and what `map_fn` draws. By default they follow the run's seed.
        map_fn: Takes each parsed batch, a dictionary of NumPy arrays that includes the label, and
            returns the batch to use.
        num_workers: Processes that parse and call `map_fn`. They do not change the batches.
        sequence_features: The feature lists of a `SequenceExample`. A padded one comes with its
            numbers of steps, as `<name>_length`.
        drop_last: Whether to leave out a short last batch.
        shuffle_buffer_size: How many records are held and mixed at a time. By default 16,384, or
            fewer if they are large.
        compression_type: "", "GZIP" or "ZLIB". By default each file's first bytes tell.

    Returns:
        An `input_fn`, which can also be iterated. Numbers come as tensors, and strings as NumPy
        arrays of `bytes`.

    Example:
        >>> from torchport import data
        >>> records = [data.serialize_example({"x": n / 2, "y": n}) for n in range(3)]
        >>> data.write_tfrecords("train.tfrecord", records)
        >>> spec = {"x": data.FixedLenFeature([], float), "y": data.FixedLenFeature([], int)}
        >>> next(iter(tfrecord_input_fn("train.tfrecord", spec, "y", batch_size=2)))
        ({'x': tensor([0.0000, 0.5000])}, tensor([0, 1]))
    """
    batching = Batching(
        count("batch_size", batch_size),
        switch("drop_last", drop_last),
        optional_count("shuffle_buffer_size", shuffle_buffer_size),
    )
    files = TFRecordDataset(pattern, compression_type).files
    parser = RecordParser([file.path for file in files], features, sequence_features, label, map_fn)
    return TFRecordInput(
        files,
        parser,
        batching,
        shuffle=switch("shuffle", shuffle),
        seed=optional_count("seed", seed, 0),
        num_workers=count("num_workers", num_workers, 0),
    )


class TFRecordInput:
    """An `input_fn` that is its own input. Each iteration over it is the next epoch."""

    def __init__(
        self,
        files: Sequence[RecordFile],
        parser: RecordParser,
        batching: Batching,
        *,
        shuffle: bool,
        seed: int | None,
        num_workers: int,
    ) -> None:
        self.parser, self.batching, self.num_workers = parser, batching, num_workers
        self.shuffle, self.seed = shuffle, seed
        self._epoch = 0
        self._open(files)

    def __call__(self) -> "TFRecordInput":
        return self

    def __iter__(self) -> Iterator[Any]:
        epoch, self._epoch = self.open_epoch(self._epoch), self._epoch + 1
        return (shard.batch for shard in epoch.shards(0, 0, 1))

    def __len__(self) -> int:
        if not self.reader.can_seek:  # as for a DataLoader; `list` would read the files twice
            raise TypeError("Compressed and remote files have no length until they are read.")
        return self.reader.length

    def __bool__(self) -> bool:
        return True

    def open_epoch(self, epoch: int, seed: int | None = None) -> "RecordEpoch":
        """Fix one epoch's order, by the input's own seed, or `seed`, or torch's generator."""
        if any(file.has_changed() for file in self.files):
            self._open([RecordFile(file.path) for file in self.files])
        seed = seed if self.seed is None else self.seed
        if seed is None:
            seed = int(torch.randint(2**31, ())) if self.shuffle or self.parser.map_fn else 0
        return RecordEpoch(self, derive_seed(seed, epoch))

    def _open(self, files: Sequence[RecordFile]) -> None:
        kind = SeekingReader if all(file.can_seek for file in files) else StreamingReader
        self.reader: SeekingReader | StreamingReader = kind(files, self.batching)
        self.files = files


class RecordEpoch:
    """One epoch. The rank's own process reads its records, and any workers parse them."""

    def __init__(self, source: TFRecordInput, seed: int) -> None:
        self._source, self._reader, self._seed = source, source.reader, seed
        self.can_seek = self._reader.can_seek
        self.length = self._reader.length if self.can_seek else None

    def fingerprint(self) -> int:
        files = self._source.files
        order = self._seed if self._source.shuffle else None
        first = list(islice(files[0], 1))
        return fingerprint(
            [[file.stamp.size for file in files], self._source.batching, order, first]
        )

    def shards(self, start: int, rank: int, world: int) -> Iterator[Shard]:
        source = self._source
        shards = self._reader.shards(start, rank, world, self._seed if source.shuffle else None)
        tasks = _Tasks(source.parser, self._seed)
        results: Iterable[Any] = map(tasks.__getitem__, shards)
        if source.num_workers:
            results = DataLoader(
                tasks,
                batch_size=None,
                sampler=shards,
                num_workers=source.num_workers,
                collate_fn=_unchanged,
                generator=torch.Generator(),  # or it would draw from the model's
            )
        elif source.parser.features and not source.parser.pads:
            results = starmap(tasks.finish, parsed_together(shards, source.parser.features))
        for result in results:
            if isinstance(result, TorchportError):
                raise result
            yield result._replace(batch=to_tensors(result.batch))


class _Tasks(Dataset[Any]):
    """A dataset whose index is a shard of records, and whose item is that shard parsed."""

    def __init__(self, parser: RecordParser, seed: int) -> None:
        self._parser, self._seed = parser, seed

    def __getitem__(self, shard: Shard) -> Shard | TorchportError:
        return self.finish(shard, None)

    def finish(self, shard: Shard, parsed: Any) -> Shard | TorchportError:
        """Parse the shard, unless that is done, and map it."""
        batch = shard.batch
        seed = derive_seed(self._seed, int(batch.files[0]), int(batch.numbers[0]))
        try:
            return shard._replace(batch=self._parser.parse(batch, seed, parsed))
        except TorchportError as error:  # raised in a worker, it would come wrapped in a traceback
            return error


def _unchanged(item: Any) -> Any:
    return item
