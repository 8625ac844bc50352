"""The values that each key of a modifier may take. Both forms of recipe share these."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.patterns import TimedRegex
from torchport_compat.recipes.document import Entry, abridged
from torchport_compat.recipes.modifiers import (
    AFTER_BACKWARD,
    ALL,
    ALL_PRUNABLE,
    BEFORE_FORWARD,
    EXACT_ZEROS,
    ONE_EXTRA_ZERO,
    REGEX_PREFIX,
    Extent,
    Group,
    Pattern,
)
from torchport_compat.recipes.quantization import Override, Precision, Scheme

MAX_EPOCHS = 1e9
MAX_PATTERNS = 20_000
MAX_PATTERN_LENGTH = 2_000

Reader = Callable[[Any], Any]


class ExpectedError(Exception):
    """Raised by a reader, with a description of the values that it takes."""


def read_fields(
    entry: Entry,
    name: str,
    required: Collection[str],
    optional: Collection[str] = (),
    readers: Mapping[str, Reader] | None = None,
) -> dict[str, Any]:
    """Check the keys of `entry`, which is called `name`, and read each by its entry in READERS."""
    keys = [*required, *optional]
    for key in entry:
        if key not in keys:
            hint = suggest(key, keys) or f" Its keys are {', '.join(keys)}."
            raise ConfigError(f"{entry.places[key]}: {name} has no key {key!r}.{hint}")
    if missing := [key for key in required if key not in entry]:
        raise ConfigError(f"{entry.where}: {name} lacks {', '.join(missing)}. Add it.")
    readers = {**READERS, **(readers or {})}
    return {key: read_field(entry, key, readers[key]) for key in entry}


def read_field(entry: Entry, key: Any, reader: Reader) -> Any:
    """Read one value. An error names the key's line."""
    try:
        return reader(entry[key])
    except ExpectedError as expected:
        shown = abridged(entry[key])
        raise ConfigError(f"{entry.places[key]}: {key} must be {expected}, not {shown}.") from None


def number(description: str, accepts: Callable[[float], bool]) -> Callable[[Any], float]:
    """A reader of numbers, quoted or not."""

    def read(value: Any) -> float:
        if isinstance(value, int | float | str) and not isinstance(value, bool):
            with suppress(ValueError, OverflowError):
                if accepts(float(value)):
                    return float(value)
        raise ExpectedError(description)

    return read


def choice(*choices: str) -> Callable[[Any], str]:
    """A reader of one word out of `choices`."""

    def read(value: Any) -> str:
        if value not in choices:
            raise ExpectedError(" or ".join(map(repr, choices)))
        return str(value)

    return read


def flag(value: Any) -> bool:
    """Read true or false, quoted or not."""
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return value.lower() == "true"
    if value not in (0, 1):
        raise ExpectedError("true or false")
    return bool(value)


def whole(least: int, most: float = 1e9) -> Callable[[Any], int]:
    """A reader of whole numbers."""
    limits = f"from {least} to {most:g}" if most < 1e9 else f"of at least {least}"
    read = number(f"a whole number {limits}", lambda x: least <= x <= most and x % 1 == 0)
    return lambda value: int(read(value))


def is_null(value: Any) -> bool:
    """Whether `value` is nothing, in any of the spellings that SparseML wrote."""
    return value is None or (isinstance(value, str) and value.lower() in ("none", "null"))


def nullable(reader: Reader) -> Reader:
    """`reader`, for a key that may also be null."""
    return lambda value: None if is_null(value) else reader(value)


def mapping(value: Any) -> Entry:
    """Read keys and values."""
    if not isinstance(value, Entry):
        raise ExpectedError("keys and values")
    return value


def extent(value: Any) -> Extent:
    """Read the size of a group along one axis."""
    if value in ("all", -1):
        return "all"
    return int(number("a whole number or 'all'", lambda x: 1 <= x <= 1e9 and x % 1 == 0)(value))


def patterns(value: Any) -> tuple[Pattern, ...]:
    """Read one name or a list of names, which may hold further lists."""
    found, pending = [], [value]
    for _ in range(MAX_PATTERNS):
        item = pending.pop()
        if isinstance(item, list | tuple):
            pending.extend(reversed(item))
        elif isinstance(item, str):
            found.append(_pattern(item))
        else:
            break
        if not pending:
            if found:
                return tuple(found)
            break
    raise ExpectedError(f"{ALL}, {ALL_PRUNABLE} or a list of 1 to {MAX_PATTERNS:,} names")


def _pattern(text: str) -> Pattern:
    where = getattr(text, "where", "an overriding variable")
    if len(text) > MAX_PATTERN_LENGTH:
        raise ConfigError(f"{where}: a name is over the limit of {MAX_PATTERN_LENGTH} characters.")
    if text.startswith(REGEX_PREFIX):
        TimedRegex(text.removeprefix(REGEX_PREFIX), f"{where}: {text!r}")
    return Pattern(text.upper() if text.upper() in (ALL, ALL_PRUNABLE) else str(text), where)


def layer_names(value: Any) -> tuple[Pattern, ...]:
    """Read the names of layers or of classes. A layer in a Sequential is named by a number."""
    items = value if isinstance(value, list | tuple) else [value]
    if len(items) > MAX_PATTERNS or not all(type(x) is int or isinstance(x, str) for x in items):
        raise ExpectedError("a list of names (in quotes, if one looks like a fraction)")
    return tuple(Pattern(str(item), getattr(item, "where", "recipe")) for item in items)


def words(value: Any) -> tuple[str, ...]:
    """Read one name or a list of names."""
    return tuple(name.text for name in layer_names(value))


def _epoch(value: Any) -> float | None:
    epoch = number("0 or more, or -1", lambda x: -1 <= x <= MAX_EPOCHS)(value)
    return None if epoch < 0 else epoch


def _list_of(reader: Reader) -> Callable[[Any], tuple[Any, ...]]:
    def read(value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple):
            raise ExpectedError("a list")
        return tuple(map(reader, value))

    return read


def _param_groups(value: Any) -> tuple[int, ...] | None:
    index = number("a list of group numbers", lambda x: 0 <= x <= 1e9 and x % 1 == 0)
    return None if value is None else tuple(map(int, _list_of(index)(value))) or None


def _group(value: Any) -> Group:
    return Group(**read_fields(mapping(value), "group", (), Group.__dataclass_fields__))


def _precision(value: Any, *, is_weight: bool = False) -> Precision:
    keys = [key for key in Precision.__dataclass_fields__ if is_weight or key != "per_channel"]
    return Precision(**read_fields(mapping(value), "this precision", (), keys))


def _scheme(value: Any) -> Scheme:
    return Scheme(**read_fields(mapping(value), "a scheme", (), Scheme.__dataclass_fields__))


def _override(value: Any) -> Override:
    return Override(**read_fields(mapping(value), "an override", ("name", "scheme")))


def _gradient_counts(value: Any) -> int | tuple[tuple[float, int], ...]:
    if not isinstance(value, dict | list):
        return whole(1)(value)
    pairs = list(value.items()) if isinstance(value, dict) else value
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise ExpectedError("a number, or a table from sparsities to numbers")
    return tuple(sorted((fraction(sparsity), whole(1)(count)) for sparsity, count in pairs))


def _keys(value: Any) -> tuple[str, ...] | None:
    return None if is_null(value) else words(value) or None


def _layer_name(value: Any) -> Pattern:
    return layer_names([value])[0]


def _kernel(value: Any) -> Extent:
    if value not in (1, "all"):
        raise ExpectedError("1 or 'all'")
    return extent(value)


fraction = number("between 0 and 1", lambda x: 0 <= x <= 1)
bits = whole(2, 8)
_weight_precision = partial(_precision, is_weight=True)
_moment = number("an epoch, 0 or more", lambda x: 0 <= x <= MAX_EPOCHS)
_rate = number("above 0 and at most 1", lambda x: 0 < x <= 1)
_period = number("a number of epochs above 0", lambda x: 1e-9 <= x <= MAX_EPOCHS)
_frequency = number("a number of epochs, or -1", lambda x: -1 <= x <= MAX_EPOCHS)

READERS: dict[str, Reader] = {
    "covers_earlier_steps": flag,
    "cycle_epochs": _period,
    "end_epoch": _epoch,
    "final_lr": fraction,
    "final_sparsity": fraction,
    "first_update": choice("at_start", "after_one_step"),
    "gamma": number("above 0", lambda x: 0 < x <= 1e9),
    "global_sparsity": flag,
    "group": _group,
    "init_lr": _rate,
    "init_sparsity": fraction,
    "inputs": extent,
    "inter_func": choice("linear", "cubic", "inverse_cubic"),
    "kernel": _kernel,
    "layout": choice("tensorflow", "pytorch"),
    "learning_rate": _rate,
    "leave_enabled": flag,
    "lr_func": choice("linear", "cosine", "cyclic_linear"),
    "lr_min": fraction,
    "milestones": _list_of(number("a list of epochs", lambda x: 0 <= x <= MAX_EPOCHS)),
    "outputs": extent,
    "param_groups": _param_groups,
    "params": patterns,
    "params_strict": flag,
    "partial": flag,
    "regrow": flag,
    "start_epoch": _epoch,
    "step_size": _period,
    "trainable": flag,
    "update_frequency": lambda value: max(0.0, round(_frequency(value), 12)),
    "weight_decay": number("0 or more", lambda x: 0 <= x <= 1e9),
    "zeros": choice(EXACT_ZEROS, ONE_EXTRA_ZERO),
    # Pruners of format 2
    "batch_size": whole(1),
    "damp": number("above 0", lambda x: 1e-30 <= x <= 1e9),
    "fisher_block_size": extent,
    "keep": whole(1),
    "num_grads": _gradient_counts,
    "num_recomputations": whole(1),
    "resets_momentum": flag,
    "reuses_gradients": flag,
    "timing": choice(BEFORE_FORWARD, AFTER_BACKWARD),
    # Distillation
    "hardness": fraction,
    "output_keys": _keys,
    "teacher_input_keys": _keys,
    "temperature": number("above 0", lambda x: 0 < x <= 1e9),
    # Quantization
    "activations": _precision,
    "averaging": _rate,
    "bits": whole(1, 8),
    "conv_outputs": flag,
    "embedding_outputs": flag,
    "embeddings": nullable(_weight_precision),
    "excluded_types": words,
    "freeze_norms_epoch": _moment,
    "freeze_ranges_epoch": _moment,
    "fuse": flag,
    "ignore": layer_names,
    "input": nullable(_precision),
    "input_types": words,
    "linear_outputs": flag,
    "name": _layer_name,
    "observer": choice("moving_average", "min_max", "sigmoid", "tanh"),
    "output": nullable(_precision),
    "overrides": _list_of(_override),
    "per_channel": flag,
    "scheme": _scheme,
    "strict": flag,
    "submodules": layer_names,
    "symmetric": flag,
    "weight": nullable(_weight_precision),
    "weights": _weight_precision,
}
CURVE_READERS: dict[str, Reader] = {"init_lr": fraction}  # a warm-up may start from 0
