"""`array_input_fn`: batches cut from arrays that are in memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchport.data.batches import to_tensors
from torchport_compat.checks import count, optional_count
from torchport_compat.errors import ConfigError
from torchport_compat.records import Ragged
from torchport_compat.torch_utils.rng import derive_seed
from torchport_compat.torch_utils.trees import leaves, map_arrays


def array_input_fn(
    x: Any,
    y: Any = None,
    batch_size: int = 128,
    *,
    shuffle: bool = False,
    seed: int | None = None,
    drop_last: bool = False,
) -> "ArrayInput":
    """Make an `input_fn` that slices arrays into batches, with no work per example.

    Args:
        x: Features: an array, a tensor, or a dictionary or tuple of them.
        y: Labels, in the same forms. Without them a batch is the features alone.
        batch_size: Examples per batch and process.
        shuffle: Whether each epoch has a new order.
        seed: Fixes those orders. By default they follow the run's seed.
        drop_last: Whether to leave out a short last batch.

    Returns:
        An `input_fn`. Calling it gives an iterable of batches, with tensors in place of numeric
        arrays.

    Example:
        >>> [len(x) for x, y in array_input_fn(np.zeros((5, 3)), np.zeros(5), batch_size=2)()]
        [2, 2, 1]
    """
    x, y = to_tensors(_as_arrays(x)), to_tensors(_as_arrays(y))
    data = x if y is None and not isinstance(x, tuple) else (x, y)
    lengths = [len(leaf) if leaf.ndim else 0 for leaf in leaves(data) if leaf is not None]
    if len(set(lengths)) != 1 or not lengths[0]:
        raise ConfigError(
            f"Features and labels need the same number of rows, at least one; they have {lengths}."
        )
    batch_size = count("batch_size", batch_size)
    if drop_last and lengths[0] < batch_size:
        raise ConfigError(f"drop_last leaves nothing of {lengths[0]} rows. Lower batch_size.")
    examples = lengths[0]
    return ArrayInput(
        data, examples, batch_size, shuffle, optional_count("seed", seed, 0), drop_last
    )


@dataclass(eq=False, repr=False)
class ArrayInput:
    """An `input_fn` that is its own input, so a stock Trainer can take it as a loader too."""

    data: Any
    examples: int
    batch_size: int
    shuffle: bool
    seed: int | None
    drop_last: bool
    _epoch: int = 0

    def __call__(self) -> "ArrayInput":
        return self

    def __len__(self) -> int:
        whole, rest = divmod(self.examples, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        batch_at = self.batches(self._epoch)
        self._epoch += 1
        for index in range(len(self)):
            yield batch_at(index)

    @property
    def sampler(self) -> "ArrayInput":
        """Lightning tells a loader the epoch through `sampler.set_epoch`."""
        return self

    batch_sampler = None  # which Lightning looks for in any loader that has a sampler

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def batches(self, epoch: int) -> Callable[[int], Any]:
        """Draw one epoch's order, and return the function from an index to that batch."""
        order = None
        if self.shuffle:
            seed = None if self.seed is None else derive_seed(self.seed, epoch)
            generator = None if seed is None else torch.Generator().manual_seed(seed)
            order = torch.randperm(self.examples, generator=generator)

        def batch_at(index: int) -> Any:
            rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
            return map_arrays(lambda array: _take(array, rows, order), self.data)

        return batch_at


def _take(array: Any, rows: slice, order: Tensor | None) -> Any:
    if not isinstance(array, Tensor):
        return array[rows if order is None else order[rows].numpy()]
    if order is None:
        return array[rows].clone()  # a model that works in place must not spoil the data
    return array.index_select(0, order[rows].to(array.device))


def _as_arrays(data: Any, *, is_feature: bool = False) -> Any:
    if data is None or isinstance(data, Tensor | np.ndarray):
        return data
    if isinstance(data, Mapping):
        return {key: _as_arrays(part, is_feature=True) for key, part in data.items()}
    if isinstance(data, Ragged):
        return np.fromiter(data.tolist(), object)
    if is_feature and isinstance(data, list) and _are_ragged(data):
        return np.fromiter(data, object)
    if isinstance(data, tuple | list) and any(getattr(part, "ndim", 0) for part in data):
        return tuple(_as_arrays(part) for part in data)
    return np.asarray(data)


def _are_ragged(rows: list[Any]) -> bool:
    are_rows = all(isinstance(row, list | tuple) or getattr(row, "ndim", 0) == 1 for row in rows)
    return are_rows and len(set(map(len, rows))) > 1
