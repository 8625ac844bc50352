"""From the data that a Model is given, to batches, and on to the arguments of `forward`."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from torchport.data.arrays import ArrayInput
from torchport.data.batches import leaves, map_arrays, take_examples
from torchport.data.replay import Replay
from torchport.data.sharding import InputFn
from torchport.runtime import array_input_fn
from torchport_compat.checks import count
from torchport_compat.errors import ConfigError, suggest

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
    """The sizes of the batches in one pass, or in its first `steps`, as far as they are known."""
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


def join_batches(parts: list[Any]) -> Any:
    """Concatenate each of the arrays in the batches' predictions. A tuple becomes a list."""
    first = parts[0]
    if isinstance(first, Mapping):
        return {key: join_batches([part[key] for part in parts]) for key in first}
    if isinstance(first, tuple | list):
        joined = [join_batches(list(column)) for column in zip(*parts, strict=True)]
        return type(first)(*joined) if hasattr(first, "_fields") else joined
    if first is None:
        return None
    if len(shapes := {np.shape(part)[1:] for part in parts}) > 1:
        raise ConfigError(
            f"An output's shape differs between batches ({sorted(shapes)}), so they cannot be "
            "joined. Predict one batch at a time."
        )
    return np.concatenate([np.atleast_1d(part) for part in parts])


def required(found: T | None) -> T:
    if found is None:
        raise ConfigError("The data gave no batches. If it is an iterator, it may be used up.")
    return found


class ForwardCall:
    """How inputs become the arguments of one `forward`.

    A list is spread over the parameters and a dictionary is matched to their names, unless there
    is only one parameter to take it whole.
    """

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._signature = inspect.signature(forward)
        parameters = self._signature.parameters
        inputs = [each for each in parameters.values() if each.name != "training"]
        self._names = [each.name for each in inputs]
        self._takes_any_name = any(each.kind is each.VAR_KEYWORD for each in inputs)
        positional = [each for each in inputs if each.kind <= each.VAR_POSITIONAL]
        self._positional = [each.name for each in positional]
        self._takes_one = len(positional) == 1 and positional[0].kind < positional[0].VAR_POSITIONAL
        flag = parameters.get("training")
        self._takes_flag = flag is not None
        is_positional = flag is not None and flag.kind is not flag.KEYWORD_ONLY
        self._flag_position = list(parameters).index("training") if is_positional else None

    def lacks_flag(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
        """Whether `forward` takes `training`, and this call leaves it out."""
        if not self._takes_flag or "training" in kwargs:
            return False
        return self._flag_position is None or len(args) <= self._flag_position

    def arguments(self, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if isinstance(x, tuple | list):
            return (x,) if self._takes_one and len(x) > 1 else tuple(x), {}
        if not isinstance(x, Mapping):
            return (x,), {}
        if all(key in self._names for key in x):
            return (), dict(x)
        numbered = [f"input_{number}" for number in range(1, len(x) + 1)]
        if x.keys() == set(numbered) and (len(x) == 1 or not self._takes_one):
            return tuple(x[key] for key in numbered), {}
        if self._takes_one:
            return (x,), {}
        if self._takes_any_name:
            return (), dict(x)
        # Versions of tensorlib went by the order given and by the sorted one.
        if list(x) == sorted(x) and x.keys().isdisjoint(self._names):
            return tuple(x.values()), {}
        unknown = next(key for key in x if key not in self._names)
        raise ConfigError(
            f"There is an input {unknown!r}, but forward takes {self._names}. Name the inputs "
            f"after its parameters, or give a list.{suggest(unknown, self._names)}"
        )

    def positional(self, x: Any) -> tuple[Any, ...]:
        """All the arguments in order, for prediction."""
        args, kwargs = self.arguments(x)
        flag = {"training": False} if self.lacks_flag(args, kwargs) else {}
        try:
            bound = self._signature.bind(*args, **kwargs, **flag)
        except TypeError as error:
            raise ConfigError(f"The inputs do not fit forward{self._signature}: {error}.") from None
        if not kwargs:
            return args
        bound.apply_defaults()
        return bound.args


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
