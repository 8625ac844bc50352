"""`parse_example` and `parse_sequence_example`, with TensorFlow's rules and error messages."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from torchport_compat.errors import ConfigError, suggest
from torchport_compat.records.errors import ExampleError
from torchport_compat.records.features import (
    DTYPES,
    FeatureSpec,
    FixedLenFeature,
    FixedLenSequenceFeature,
    Ragged,
    RaggedSequence,
    VarLenFeature,
)
from torchport_compat.records.framing import Offsets
from torchport_compat.records.wire import KIND_TAGS, Batch, Spans, decode

_DTYPE_OF_TAG = {tag: dtype for dtype, tag in KIND_TAGS.items()}
_INSPECT = "`torchport inspect FILE` shows what the records hold."


class _Column(NamedTuple):
    """One feature, in each record or in each step."""

    name: str
    tags: NDArray[np.uint8]  # 0 where it is absent or has no type
    lengths: Offsets
    values: NDArray[Any]


def parse_example(serialized: Iterable[bytes], features: FeatureSpec) -> dict[str, Any]:
    """Parse a batch of `tf.train.Example` records.

    Args:
        serialized: The records.
        features: By name, a `FixedLenFeature`, `VarLenFeature` or `FixedLenSequenceFeature`.

    Returns:
        By name, a NumPy array `[batch, ...]`, or a `Ragged` for a `VarLenFeature`. Strings are
        `bytes` in arrays of objects.

    Raises:
        ExampleError: If a feature has another type or length, or is missing with no default.

    Example:
        >>> from torchport_compat.records import serialize_example
        >>> records = [serialize_example({"n": 3}), serialize_example({})]
        >>> parse_example(records, {"n": FixedLenFeature([], "int64", default_value=-1)})
        {'n': array([ 3, -1])}
    """
    check_spec(features, "features")
    return decode(_as_list(serialized), lambda batch: _features(batch, features))


def parse_sequence_example(
    serialized: Iterable[bytes],
    context_features: FeatureSpec | None = None,
    sequence_features: FeatureSpec | None = None,
    *,
    lengths_suffix: str | None = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Parse a batch of `tf.train.SequenceExample` records.

    Args:
        serialized: The records.
        context_features: As for `parse_example`.
        sequence_features: By name, a `FixedLenSequenceFeature` or `VarLenFeature`.
        lengths_suffix: If given, each padded sequence's numbers of steps are returned beside it,
            under its name and this suffix.

    Returns:
        The context as from `parse_example`, and the sequences: padded arrays
        `[batch, steps, ...]`, or a `RaggedSequence` for a `VarLenFeature`.

    Example:
        >>> from torchport.data import serialize_example
        >>> record = serialize_example({}, feature_lists={"clicks": [[1, 2], [3]]})
        >>> _, sequences = parse_sequence_example([record], {}, {"clicks": VarLenFeature("int64")})
        >>> sequences["clicks"].tolist()
        [[[1, 2], [3]]]
    """
    context, sequences = context_features or {}, sequence_features or {}
    if context or not sequences:
        check_spec(context, "context_features")
    if sequences:
        check_spec(sequences, "sequence_features")

    def read(batch: Batch) -> tuple[dict[str, Any], dict[str, Any]]:
        return _features(batch, context), _sequences(batch, sequences, lengths_suffix)

    return decode(_as_list(serialized), read)


def check_spec(features: FeatureSpec | None, argument: str) -> None:
    """Raise ConfigError unless `features` can be the argument of that name."""
    if not isinstance(features, Mapping) or not features:
        raise ConfigError(f"{argument} must be a dictionary of at least one feature. {_INSPECT}")
    is_list = argument == "sequence_features"
    allowed = (VarLenFeature, FixedLenSequenceFeature, *([] if is_list else [FixedLenFeature]))
    for name, feature in features.items():
        if not isinstance(name, str) or not isinstance(feature, allowed):
            kinds = ", ".join(kind.__name__ for kind in allowed)
            raise ConfigError(f"{argument}[{name!r}] is {feature!r}. It must be one of {kinds}.")
        if isinstance(feature, FixedLenSequenceFeature) and not (is_list or feature.allow_missing):
            raise ConfigError(
                f"{argument}[{name!r}] is a FixedLenSequenceFeature, which needs "
                "allow_missing=True there. For a feature list, use sequence_features."
            )


def _as_list(serialized: Iterable[bytes]) -> list[bytes]:
    if isinstance(serialized, bytes | str):
        raise ConfigError("Parsing takes a list of records. For a single one, pass [record].")
    return serialized if isinstance(serialized, list) else list(serialized)


def _features(batch: Batch, features: FeatureSpec) -> dict[str, Any]:
    if not features:
        return {}
    names = sorted(features, key=lambda name: features[name].dtype)
    table = batch.look_up(batch.features, names)
    parsed: dict[str, Any] = dict.fromkeys(features)
    first = 0
    for dtype in sorted(DTYPES):  # all features of one type are decoded together
        if group := [name for name in names if features[name].dtype == dtype]:
            rows = table.take(slice(first, first := first + len(group)))
            for column in _columns(batch, group, dtype, rows):
                parsed[column.name] = _shaped(batch, column, features[column.name])
    return parsed


def _columns(
    batch: Batch, names: list[str], dtype: str, table: Spans, steps: Offsets | None = None
) -> list[_Column]:
    """Decode a table of `Feature` messages with one row for each name."""
    tags, lists = batch.kinds(Spans(table.starts.ravel(), table.ends.ravel()))
    if (wrong := (tags != KIND_TAGS[dtype]) & (tags != 0)).any():
        row, index = divmod(int(wrong.argmax()), table.starts.shape[1])
        raise ExampleError(
            f"Key: {names[row]}. Data types don't match. Data type: "
            f"{_DTYPE_OF_TAG[tags[wrong][0]]} but expected type: {dtype}. {_INSPECT}",
            _record_of(index, steps),
        )
    lengths, values = batch.values(lists, dtype)
    tags, lengths = tags.reshape(table.starts.shape), lengths.reshape(table.starts.shape)
    ends = lengths.sum(1).cumsum().tolist()
    return [
        _Column(name, tags[row], lengths[row], values[start:end])
        for row, (name, start, end) in enumerate(zip(names, [0, *ends], ends, strict=False))
    ]


def _shaped(batch: Batch, column: _Column, feature: Any) -> Any:
    if isinstance(feature, VarLenFeature):
        return Ragged(column.lengths, column.values)
    size = math.prod(feature.shape)
    if isinstance(feature, FixedLenSequenceFeature):
        steps = column.lengths // max(size, 1)
        if (wrong := steps * size != column.lengths).any():
            raise _length_error(column, wrong, feature, "is not a multiple of stride length")
        return _padded(column.values, steps, feature)
    if size and (column.lengths == size).all():
        return column.values.reshape(batch.size, *feature.shape)
    present = column.tags != 0
    if (wrong := present & (column.lengths != size)).any():
        raise _length_error(column, wrong, feature)
    values = np.empty((batch.size, size), DTYPES[feature.dtype])
    values[present] = column.values.reshape(present.sum(), size)
    if not present.all():
        if feature.default is None:
            raise ExampleError(
                f"Feature: {column.name} (data type: {feature.dtype}) is required but could not "
                f"be found.{_similar(batch, batch.features, column.name)} If some records lack "
                "it, give it a default_value.",
                int(present.argmin()),
            )
        values[~present] = feature.default
    return values.reshape(batch.size, *feature.shape)


def _sequences(batch: Batch, features: FeatureSpec, lengths_suffix: str | None) -> dict[str, Any]:
    table = batch.look_up(batch.feature_lists, list(features))
    parsed: dict[str, Any] = {}
    for row, (name, feature) in enumerate(features.items()):
        steps, items = batch.items(table.take(row))
        (column,) = _columns(batch, [name], feature.dtype, items.take(np.newaxis), steps)
        if not isinstance(feature, FixedLenSequenceFeature):
            parsed[name] = RaggedSequence(steps, column.lengths, column.values)
            continue
        if not feature.allow_missing and not table.ends[row].all():
            raise ExampleError(
                f"Feature list '{name}' is required but could not be found."
                f"{_similar(batch, batch.feature_lists, name)} If some records lack it, set "
                "allow_missing=True.",
                int(table.ends[row].argmin()),
            )
        if (wrong := column.lengths != math.prod(feature.shape)).any():
            raise _length_error(column, wrong, feature, steps=steps)
        parsed[name] = _padded(column.values, steps, feature)
        if lengths_suffix:
            parsed[name + lengths_suffix] = steps
    return parsed


def _padded(values: NDArray[Any], steps: Offsets, feature: FixedLenSequenceFeature) -> NDArray[Any]:
    longest = int(steps.max(initial=0))
    padded = np.empty((len(steps), longest, *feature.shape), values.dtype)
    blank = b"" if feature.dtype == "string" else 0
    padded.fill(blank if feature.default is None else feature.default[0])
    padded[np.arange(longest) < steps[:, None]] = values.reshape(steps.sum(), *feature.shape)
    return padded


def _length_error(
    column: _Column,
    wrong: NDArray[np.bool_],
    feature: Any,
    problem: str = "!= expected",
    steps: Offsets | None = None,
) -> ExampleError:
    index = int(wrong.argmax())
    return ExampleError(
        f"Key: {column.name}. Number of {feature.dtype} values {problem}. Values size: "
        f"{column.lengths[index]} but output shape: {list(feature.shape)}. {_INSPECT}",
        _record_of(index, steps),
    )


def _record_of(index: int, steps: Offsets | None) -> int:
    return index if steps is None else int(steps.cumsum().searchsorted(index, "right"))


def _similar(batch: Batch, maps: Spans, name: str) -> str:
    keys = {key.decode(errors="replace") for key in batch.slices(batch.entries(maps).keys)}
    return "" if name in keys else suggest(name, keys)
