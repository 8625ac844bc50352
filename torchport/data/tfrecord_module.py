"""`TFRecordData`: TFRecord files for a stock Trainer, and for `torchport fit`."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer

from torchport.data.tfrecords import RecordEpoch, TFRecordInput, tfrecord_input_fn
from torchport_compat.errors import ConfigError
from torchport_compat.records import FixedLenFeature, FixedLenSequenceFeature, VarLenFeature

Patterns = str | list[str] | None


class TFRecordData(LightningDataModule):
    """A LightningDataModule that reads TFRecord files, and gives each rank its own batches.

    Args:
        train: The files to train on, as for `tfrecord_input_fn`. Only these are shuffled.
        features: As for `tfrecord_input_fn`. In YAML a feature is written as
            `{shape: [9], dtype: float32}`, and one with no `shape` is a `VarLenFeature`.
        label, batch_size, shuffle, seed, map_fn, num_workers: As for `tfrecord_input_fn`.
        val: The files to validate on.
        test: The files to test on.
        predict: The files to predict for.
        eval_map_fn: Takes the place of `map_fn` outside training, to leave out augmentation.
        sequence_features, drop_last, shuffle_buffer_size: As for `tfrecord_input_fn`.

    Example:
        >>> spec = {"x": {"shape": [9], "dtype": "float32"}, "y": {"shape": [], "dtype": "int64"}}
        >>> datamodule = TFRecordData("train-*", spec, "y", batch_size=64, val="val-*")
    """

    def __init__(
        self,
        train: Patterns = None,
        features: dict[str, Any] | None = None,
        label: str | list[str] | None = None,
        batch_size: int = 128,
        *,
        val: Patterns = None,
        test: Patterns = None,
        predict: Patterns = None,
        shuffle: bool = True,
        seed: int | None = None,
        map_fn: Callable[[Any], Any] | None = None,
        eval_map_fn: Callable[[Any], Any] | None = None,
        num_workers: int = 0,
        sequence_features: dict[str, Any] | None = None,
        drop_last: bool = False,
        shuffle_buffer_size: int | None = None,
    ) -> None:
        super().__init__()
        self.batch_size = batch_size  # Lightning's Tuner sets it
        self._patterns = {"train": train, "val": val, "test": test, "predict": predict}
        self._input_fn = partial(
            tfrecord_input_fn,
            features=_spec(features, FixedLenFeature),
            sequence_features=_spec(sequence_features, FixedLenSequenceFeature),
            label=label,
            seed=seed,
            map_fn=eval_map_fn or map_fn,
            num_workers=num_workers,
            shuffle_buffer_size=shuffle_buffer_size,
        )
        self._training = {"shuffle": shuffle, "drop_last": drop_last, "map_fn": map_fn}
        if val is None and type(self).val_dataloader is TFRecordData.val_dataloader:
            self.val_dataloader = None  # type: ignore[assignment]  # so Lightning skips validation

    def train_dataloader(self) -> "RankLoader":
        return self._loader("train", **self._training)

    def val_dataloader(self) -> "RankLoader":
        return self._loader("val")

    def test_dataloader(self) -> "RankLoader":
        return self._loader("test")

    def predict_dataloader(self) -> "RankLoader":
        return self._loader("predict")

    def _loader(self, stage: str, **options: Any) -> "RankLoader":
        if (pattern := self._patterns[stage]) is None:
            raise ConfigError(f"TFRecordData has no files for this stage. Give it {stage}=.")
        source = self._input_fn(pattern, batch_size=self.batch_size, **options)
        return RankLoader(source, self.trainer, is_training=stage == "train")


class RankLoader:
    """One rank's batches, with a length and a position that Lightning saves and restores.

    Ranks must train for the same number of steps, so one that has no batch in an epoch's last
    round repeats another's. torchport's own modules go through `open_epoch`, and do not count it.
    """

    def __init__(self, source: TFRecordInput, trainer: Trainer | None, *, is_training: bool):
        self._source, self._is_training = source, is_training
        self._rank, self._world = (trainer.global_rank, trainer.world_size) if trainer else (0, 1)
        self._seed = torch.initial_seed() if is_training else 0
        if trainer and is_training:
            self._seed = trainer.strategy.broadcast(self._seed)
        self._epoch, self._taken = trainer.current_epoch if trainer and is_training else 0, 0

    def open_epoch(self, epoch: int) -> RecordEpoch:
        return self._source.open_epoch(epoch)

    def __len__(self) -> int:
        first = 0 if self._is_training else self._rank
        return math.ceil((self._source.reader.length - first) / self._world)

    def __iter__(self) -> Iterator[Any]:
        # Training goes on from its own position, since Lightning also counts an epoch that it
        # has stopped in.
        epoch = self._source.open_epoch(self._epoch, self._seed)
        for shard in epoch.shards(self._taken, self._rank, self._world):
            if self._is_training:
                self._epoch += shard.is_last
                self._taken = 0 if shard.is_last else shard.taken
            if self._is_training or not shard.is_filler:
                yield shard.batch

    def state_dict(self) -> dict[str, int]:
        return {"seed": self._seed, "epoch": self._epoch, "taken": self._taken}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._seed, self._epoch = state["seed"], state["epoch"]
        self._taken = state["taken"] if state["taken"] < self._source.reader.length else 0


def _spec(features: Mapping[str, Any] | None, fixed: type) -> dict[str, Any] | None:
    """Make features of the dictionaries that YAML gives."""

    def feature(name: str, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        kind = FixedLenSequenceFeature if "allow_missing" in given else fixed
        try:
            return (kind if "shape" in given else VarLenFeature)(**given)
        except TypeError as error:
            raise ConfigError(
                f"The feature {name!r} is {dict(given)}. Give a dtype, and for a fixed length a "
                "shape and any default_value."
            ) from error

    return None if features is None else {n: feature(n, given) for n, given in features.items()}
