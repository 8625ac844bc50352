"""A BaseModel's named datasets, batched for the ranks of whichever run asks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any

from torchport.data.sharding import InputFn
from torchport.models.base_model.batching import Examples, TowerBatching
from torchport.models.base_model.input_spec import Spec
from torchport.runtime import StepModule, lightning_internals
from torchport.runtime.xla.joining import count_joined
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError, suggest

NAMES = ("training", "validation", "test")


class Datasets:
    def __init__(
        self, module: StepModule, data: Mapping[str, Any], spec: Spec, config: Mapping[str, Any]
    ) -> None:
        if not isinstance(data, Mapping):
            raise ConfigError("data must be a dictionary of datasets, such as {'training': ...}.")
        for name in data:
            if name not in NAMES:
                raise ConfigError(
                    f"Unknown dataset name {name!r}; the names are {list(NAMES)}."
                    f"{suggest(name, NAMES)}"
                )
        self._module = module
        keys = ("batch_size", "eval_batch_size") if data else ()
        self._sizes = {key: count(key, config[key]) for key in keys}
        self._examples = {name: Examples(name, data[name], spec) for name in NAMES if name in data}
        # The same object at each `fit`, so that the runtime can leave a stream open between them.
        self._training_input = self._repeating_batches

    def training_input(self) -> InputFn:
        self._require("training")
        return self._training_input

    def evaluation_input(self, name: str) -> InputFn:
        self._require(name)
        return partial(self._batches, name, "eval_batch_size")

    def loader(self, name: str) -> Iterable[Any]:
        """One epoch of this rank's batches."""
        self._require(name)
        if name == "training" and self._module.engine_settings:  # an Engine shards it itself
            return self._batches(name, "batch_size")
        return _RankBatches(self, name)

    def sample(self) -> dict[str, Any] | None:
        """A batch, from the training data if there is any."""
        return next((examples.sample for examples in self._examples.values()), None)

    def steps_per_epoch(self) -> int | None:
        batching, examples = self._training_batching(), self._examples["training"].length
        return examples and math.ceil(examples / (batching.round_size * batching.accumulate))

    def validated_sizes(self) -> set[int]:
        """The batch sizes of training with validation, as far as they are known."""
        rest = (self._examples["validation"].length or 0) % self._sizes["eval_batch_size"]
        return {*self._sizes.values(), rest} - {0}

    def _require(self, name: str) -> None:
        if name not in self._examples:
            raise ConfigError(
                f"There is no {name!r} dataset; the model was given {list(self._examples)}."
                f"{suggest(name, self._examples)}"
            )

    def _batches(self, name: str, size_key: str) -> Iterable[Any]:
        return self._examples[name].batches(
            TowerBatching(self._sizes[size_key], self._rank_and_world()[1])
        )

    def _repeating_batches(self) -> Iterable[Any]:
        return self._examples["training"].batches(self._training_batching())

    def _training_batching(self) -> TowerBatching:
        settings = self._module.engine_settings
        accumulate = 1 if settings is None else settings[1].accumulate_grad_batches
        towers = self._rank_and_world()[1] * (
            1 if settings is None else count_joined(self._module.trainer)
        )
        return TowerBatching(self._sizes["batch_size"], towers, True, accumulate)

    def _rank_and_world(self) -> tuple[int, int]:
        trainer = lightning_internals.attached_trainer(self._module)
        return (0, 1) if trainer is None else (trainer.global_rank, trainer.world_size)


class _RankBatches:
    """For a stock Trainer, which shards only DataLoaders, and repeats examples to do so.

    In training, a last round that some rank has no part in is left out.
    """

    def __init__(self, datasets: Datasets, name: str) -> None:
        self._is_training = name == "training"
        size_key = "batch_size" if self._is_training else "eval_batch_size"
        self._batches = partial(datasets._batches, name, size_key)
        self._rank_and_world = datasets._rank_and_world

    def __len__(self) -> int:
        (rank, world), batches = self._rank_and_world(), self._batches()
        if not isinstance(batches, Sized):
            raise TypeError("This dataset has no length.")
        return len(batches) // world if self._is_training else len(range(rank, len(batches), world))

    def __iter__(self) -> Iterator[Any]:
        (rank, world), batches = self._rank_and_world(), iter(self._batches())
        while group := list(islice(batches, world)):
            if len(group) == world or (rank < len(group) and not self._is_training):
                yield group[rank]
