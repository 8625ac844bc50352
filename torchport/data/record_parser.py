"""From a batch of records to what a step takes: parsing, the user's function, and the labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchport.data.record_readers import RecordBatch
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.records import (
    ExampleError,
    FeatureSpec,
    FixedLenSequenceFeature,
    parse_example,
    parse_sequence_example,
)
from torchport_compat.records.parsing import check_spec
from torchport_compat.torch_utils.rng import PrivateRng

_LENGTHS_SUFFIX = "_length"


@dataclass(frozen=True)
class RecordParser:
    """It holds no open file, so that it can be sent to workers. See `tfrecord_input_fn`."""

    paths: Sequence[str]
    features: FeatureSpec | None
    sequence_features: FeatureSpec | None
    label: str | Sequence[str] | None
    map_fn: Callable[[Any], Any] | None

    def __post_init__(self) -> None:
        if self.map_fn is not None and not callable(self.map_fn):
            raise ConfigError(f"map_fn must be a function of a batch, not {self.map_fn!r}.")
        if self.sequence_features is not None:
            check_spec(self.sequence_features, "sequence_features")
        if self.features or not (self.sequence_features or self.map_fn):
            check_spec(self.features, "features")
        context, lists = self.features or {}, self.sequence_features or {}
        list_names = [*lists, *(name + _LENGTHS_SUFFIX for name in lists)]
        if both := sorted(context.keys() & lists.keys()):
            raise ConfigError(
                f"{both[0]!r} is in both features and sequence_features. Give neither, and call "
                "parse_sequence_example in map_fn."
            )
        if self.map_fn is None:
            self._with_labels(dict.fromkeys([*context, *list_names]))

    @property
    def pads(self) -> bool:
        """Whether a record's parsed shape depends on the others of its batch."""
        features = (self.features or {}).values()
        is_padded = any(isinstance(each, FixedLenSequenceFeature) for each in features)
        return is_padded or bool(self.sequence_features)

    def parse(self, batch: RecordBatch, seed: int, parsed: Any = None) -> Any:
        """Whatever `map_fn` draws follows from `seed`, in any process and after any resume."""
        try:
            parsed = parsed or self._parsed(batch.records)
            if self.map_fn is not None:
                with PrivateRng(seed):
                    parsed = self.map_fn(parsed)
        except ExampleError as error:
            if error.index is None or error.index >= len(batch.records):
                raise
            path, number = self.paths[batch.files[error.index]], batch.numbers[error.index]
            raise ExampleError(f"Record {number} of {path}: {error.problem}") from error
        return self._with_labels(parsed)

    def _parsed(self, records: list[bytes]) -> Any:
        if self.sequence_features:
            context, lists = parse_sequence_example(
                records, self.features, self.sequence_features, lengths_suffix=_LENGTHS_SUFFIX
            )
            return lists | context  # the records' own lengths, if they have some, come first
        if self.features:
            return parse_example(records, self.features)
        return np.fromiter(records, object, len(records))

    def _with_labels(self, parsed: Any) -> Any:
        if self.label is None:
            return parsed
        if not isinstance(parsed, Mapping):
            raise ConfigError(
                f"With a label, map_fn must return a dictionary, not a {type(parsed).__name__}. "
                "To return (features, labels) yourself, leave label out."
            )
        names = [self.label] if isinstance(self.label, str) else self.label
        for name in names:
            if name not in parsed:
                raise ConfigError(
                    f"The label {name!r} is not among the features.{suggest(name, parsed)} "
                    "Add it to them, so that it is parsed."
                )
        features = {name: value for name, value in parsed.items() if name not in names}
        if isinstance(self.label, str):
            return features, parsed[self.label]
        return features, {name: parsed[name] for name in names}
