"""From the data that a Model is given, to batches."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchport.data.arrays import ArrayInput
from torchport.data.batches import take_examples
from torchport.data.replay import Replay
from torchport.data.sharding import InputFn
from torchport.runtime import array_input_fn
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.trees import concatenate, leaves, map_arrays

T = TypeVar("T")

DEFAULT_BATCH_SIZE = 32


def make_input(x: Any, y: Any, batch_size: int | None, *, shuffle: bool = False) -> InputFn:
    """An input of `(x, y)` batches, from arrays, a Dataset of examples, or a loader."""
    size = DEFAULT_BATCH_SIZE if batch_size is None else count("batch_size", batch_size)
    if _holds_arrays(x):
        return array_input_fn(x, y, size, shuffle=shuffle)
    if not (isinstance(x, Dataset | Iterable) or callable(x)):
        raise ConfigError(f"x must be arrays, a Dataset or a loader, not a {type(x).__name__}.")
    if y is not None:
        raise ConfigError(f"A {type(x).__name__} gives its own targets. Leave y out.")
    if isinstance(x, Dataset):
        return DataLoader(x, size, shuffle=shuffle and not isinstance(x, IterableDataset))
    if batch_size not in (None, getattr(x, "batch_size", None)):
        raise ConfigError(f"A {type(x).__name__} makes its own batches. Leave batch_size out.")
    input_fn: InputFn = Replay(x) if isinstance(x, Iterator) else x
    return input_fn


def make_validation_input(data: Any, batch_size: int | None) -> InputFn:
    """The same from `validation_data`: a pair `(x, y)`, a Dataset or a loader."""
    is_pair = isinstance(data, tuple) or (isinstance(data, list) and _holds_arrays(data))
    if is_pair and len(data) != 2:
        raise ConfigError(f"validation_data must be a pair (x, y), but has {len(data)} parts.")
    x, y = data if is_pair else (data, None)
    return make_input(x, y, batch_size if isinstance(x, Dataset) or _holds_arrays(x) else None)


def hold_out(x: Any, y: Any, share: float) -> tuple[Any, Any]:
    """Split `(x, y)` in two, the second part being the last `share` of the examples."""
    if not _holds_arrays(x):
        raise ConfigError("validation_split needs arrays. With a loader, give validation_data.")
    whole = array_input_fn(x, y)
    cut = int(whole.examples * (1 - share))
    if not 0 < cut < whole.examples:
        raise ConfigError(f"validation_split={share} leaves a part of {whole.examples} rows empty.")
    pair = split_batch(whole.data)
    return take_examples(pair, slice(cut)), take_examples(pair, slice(cut, None))


def batch_sizes(input_fn: InputFn, steps: int | None = None) -> set[int]:
    """The sizes of the batches in one epoch, or in its first `steps`, as far as they are known."""
    if isinstance(input_fn, ArrayInput):
        examples = input_fn.examples
    elif isinstance(input_fn, DataLoader) and isinstance(input_fn.dataset, Sized):
        examples = len(input_fn.dataset)
    else:
        return set()
    if not (size := input_fn.batch_size):
        return set()
    whole, rest = divmod(examples, size)
    has_short = rest and not input_fn.drop_last and (steps is None or steps > whole)
    return ({size} if whole else set()) | ({rest} if has_short else set())


def split_batch(batch: Any) -> tuple[Any, Any]:
    """The inputs and the targets. A batch that is not a pair is inputs alone."""
    if not isinstance(batch, tuple | list):
        return batch, None
    if len(batch) not in (1, 2):
        raise ConfigError(
            f"A batch must be x or (x, y), but this has {len(batch)} parts. Nest several inputs or "
            "targets: ((a, b), y). Sample weights are not supported."
        )
    return batch[0], batch[1] if len(batch) == 2 else None


def narrowed(batch: Any, model: torch.nn.Module) -> Any:
    """Cast doubles as Keras does, unless the model has some. A DataLoader passes NumPy's on."""
    if not _has_doubles(leaves(batch)) or _has_doubles(model.parameters()):
        return batch
    dtype = torch.get_default_dtype()
    return map_arrays(lambda a: a.to(dtype) if a.dtype is torch.float64 else a, batch)


def join_predictions(parts: list[Any]) -> Any:
    """Concatenate the batches' predictions. As in Keras, a tuple of outputs becomes a list."""
    return _with_lists(
        concatenate(parts, remedy="Predict one batch at a time.", stack_scalars=True)
    )


def _with_lists(outputs: Any) -> Any:
    if type(outputs) in (tuple, list):
        return list(map(_with_lists, outputs))
    return {k: _with_lists(v) for k, v in outputs.items()} if type(outputs) is dict else outputs


def required(found: T | None) -> T:
    if found is None:
        raise ConfigError("The data gave no batches. If it is an iterator, it may be used up.")
    return found


def _has_doubles(values: Iterable[Any]) -> bool:
    return any(getattr(value, "dtype", None) is torch.float64 for value in values)


def _holds_arrays(x: Any) -> bool:
    if not isinstance(x, tuple | list):
        return isinstance(x, Mapping) or hasattr(x, "__array__")
    # A list of batches has containers of arrays in it. Nested lists of numbers are one array.
    first = x[0] if x else None
    return not isinstance(first, Mapping | tuple | list) or not any(
        getattr(leaf, "ndim", 0) for leaf in leaves(first)
    )
