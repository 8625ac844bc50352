"""Batching a BaseModel's datasets of single examples, as the original's towers saw them.

The examples of one step are sharded in turn: of `n` towers, tower `i` takes every `n`-th from
`i`. Training data repeats before it is batched, so no training batch is short.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from itertools import islice
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchport.data.arrays import ArrayInput
from torchport.data.batches import copy_arrays, take_examples
from torchport.data.replay import Replay
from torchport.data.sharding import EpochSource, first_batch
from torchport.models.base_model.input_spec import Spec, conform, require_dictionary
from torchport.models.base_model.ragged import stack_rows
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.trees import leaves, map_arrays


@dataclass(frozen=True)
class TowerBatching:
    """How to cut examples into batches.

    Attributes:
        batch_size: For each tower.
        repeat: Start over in mid-batch, and end only where a step and the data end together.
        accumulate: Batches of one tower in a step.
    """

    batch_size: int
    towers: int = 1
    repeat: bool = False
    accumulate: int = 1

    @property
    def round_size(self) -> int:
        return self.batch_size * self.towers


class Examples:
    """One dataset, checked against the model's spec as it is made.

    Attributes:
        length: The number of examples, if it is known.
        sample: A first batch.
    """

    def __init__(self, name: str, source: Any, spec: Spec) -> None:
        self._where, self._spec = f"The {name} dataset", spec
        self.length: int | None = None
        if isinstance(source, Mapping):
            source = conform(
                {key: _as_array(part) for key, part in source.items()}, spec, self._where
            )
            self.length = self._common_length(source)
        elif isinstance(source, Iterator):
            source = Replay(source)
        elif _is_indexed(source):
            self.length = len(source)
        elif not (callable(source) or isinstance(source, Iterable)):
            raise ConfigError(
                f"{self._where} must be a Dataset, an iterable of dictionaries or a dictionary of "
                f"arrays, not a {type(source).__name__}."
            )
        self._source = source
        sample = first_batch(self.batches(TowerBatching(1)))
        if sample is None:
            raise ConfigError(f"{self._where} is empty. Give it examples, or leave it out.")
        self.sample = conform(sample, spec, self._where)

    def batches(self, batching: TowerBatching) -> Iterable[Any]:
        """One epoch of the towers' batches, in the order that the runtime shards them."""
        source = self._source
        if _makes_batches(source):
            return source  # type: ignore[no-any-return]
        if self.length is None:
            return _Streamed(source, self._collate, batching)
        indexed = _Indexed(self._take, self.length, batching)
        if isinstance(source, Mapping | list | tuple):
            return indexed
        # A Dataset may augment at random. The runtime seeds each batch that a DataLoader makes.
        return DataLoader(indexed, collate_fn=itemgetter(0))

    def _take(self, rows: range) -> dict[str, Any]:
        assert self.length is not None
        if not isinstance(self._source, Mapping):
            return self._collate([self._source[row % self.length] for row in rows])
        if rows[-1] < self.length:
            cut = slice(rows.start, rows.stop, rows.step)
            return copy_arrays(take_examples(self._source, cut))  # type: ignore[no-any-return]
        wrapped = np.array(rows) % self.length
        return map_arrays(itemgetter(wrapped), self._source)  # type: ignore[no-any-return]

    def _collate(self, examples: list[Any]) -> dict[str, Any]:
        require_dictionary(examples[0], self._where)
        return conform(_stack(examples, self._where), self._spec, self._where)

    def _common_length(self, arrays: Mapping[str, Any]) -> int:
        lengths = {key: {a.shape[:1] for a in leaves(part)} for key, part in arrays.items()}
        distinct = set().union(*lengths.values())
        if len(distinct) != 1 or distinct == {()}:
            found = {key: [n for shape in shapes for n in shape] for key, shapes in lengths.items()}
            raise ConfigError(f"{self._where} needs arrays of one length, but they have {found}.")
        return int(distinct.pop()[0])


class _Indexed(Sequence[Any], Dataset[Any]):
    def __init__(
        self, take: Callable[[range], Any], examples: int, batching: TowerBatching
    ) -> None:
        self._take, self._batching = take, batching
        step_size = batching.round_size * batching.accumulate
        self._examples = math.lcm(examples, step_size) if batching.repeat else examples

    def __len__(self) -> int:
        rounds, rest = divmod(self._examples, self._batching.round_size)
        return rounds * self._batching.towers + min(rest, self._batching.towers)

    def __getitem__(self, index: Any) -> Any:
        batching = self._batching
        round_, tower = divmod(index, batching.towers)
        first = round_ * batching.round_size
        rows = range(
            first + tower, min(first + batching.round_size, self._examples), batching.towers
        )
        if not rows:
            raise IndexError(index)
        return self._take(rows)


class _Streamed:
    def __init__(
        self, source: Any, collate: Callable[[list[Any]], Any], batching: TowerBatching
    ) -> None:
        self._source, self._collate, self._batching = source, collate, batching

    def __iter__(self) -> Iterator[Any]:
        examples, towers = self._read(), self._batching.towers
        while group := list(islice(examples, self._batching.round_size)):
            for tower in range(min(towers, len(group))):
                yield self._collate(group[tower::towers])

    def _read(self) -> Iterator[Any]:
        source, batching, read = self._source, self._batching, 0
        while True:
            before = read
            for example in source if isinstance(source, Iterable) else source():
                read += 1
                yield copy_arrays(example)  # a generator may fill the same array again
            if (
                not batching.repeat
                or read == before
                or read % (batching.round_size * batching.accumulate) == 0
            ):
                return


def _makes_batches(source: object) -> bool:
    has_sampler = getattr(source, "batch_sampler", None) is not None
    return has_sampler or isinstance(source, ArrayInput | EpochSource)


def _is_indexed(source: object) -> bool:
    is_stream = isinstance(source, IterableDataset | str)
    return hasattr(source, "__getitem__") and isinstance(source, Sized) and not is_stream


def _as_array(values: Any) -> Any:
    if isinstance(values, Mapping):
        return {key: _as_array(part) for key, part in values.items()}
    if isinstance(values, list | tuple) and len(values) and np.ndim(values[0]):
        return stack_rows(values)
    return values if isinstance(values, Tensor) else np.asarray(values)


def _stack(values: list[Any], where: str) -> Any:
    try:
        if isinstance(values[0], Mapping):
            return {
                key: _stack([each[key] for each in values], f"{where}'s {key!r}")
                for key in values[0]
            }
        return stack_rows(values)
    except ConfigError:
        raise
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        raise ConfigError(
            f"{where} cannot be batched, because its examples differ ({error!r}). Give them the "
            "same features and numbers of axes, or use a batch size of 1."
        ) from error


def as_batch(data: Mapping[str, Any], *, add_axis: bool) -> dict[str, Any]:
    """Arrays from features as a user gives them to `predict`."""
    arrays: dict[str, Any] = copy_arrays(_as_array(data))
    return map_arrays(itemgetter(None), arrays) if add_axis else arrays
