"""Categorical columns whose ids are positions in a list or a file."""

import codecs
import warnings
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, repeat
from typing import Any, Self

import numpy as np

from torchport.feature_column.base import ParseSpec, checked_key, stored_dtype
from torchport.feature_column.categorical import KeyedColumn
from torchport.feature_column.features import Features, read_present
from torchport.feature_column.hashing import hash_buckets
from torchport_compat.checks import count, optional_count
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path
from torchport_compat.records.features import Ragged, VarLenFeature, as_bytes


def categorical_column_with_vocabulary_list(
    key: str,
    vocabulary_list: Iterable[Any],
    dtype: Any = None,
    default_value: int = -1,
    num_oov_buckets: int = 0,
) -> "VocabularyColumn":
    """Strings or integers, whose ids are their positions in a list.

    Args:
        key: The feature's name.
        vocabulary_list: The values.
        dtype: "string" or "int64". By default the list tells.
        default_value: The id of any other value. With -1, it is left out.
        num_oov_buckets: Ids after the list's, into which other values are hashed instead.

    Returns:
        A categorical column.

    Example:
        >>> categorical_column_with_vocabulary_list("size", ["S", "M", "L"]).num_buckets
        3
    """
    is_list = isinstance(vocabulary_list, Iterable) and not isinstance(vocabulary_list, str | bytes)
    values = list(vocabulary_list) if is_list else []
    if values and all(isinstance(value, str | bytes) for value in values):
        values, found = as_bytes(values).tolist(), "string"
    elif values and all(isinstance(value, int | np.integer) for value in values):
        values, found = list(map(int, values)), "int64"
    else:
        raise ConfigError(
            f"The vocabulary of {key!r} must be a list of strings or of integers, at least one. "
            "Leave out missing values such as NaN and None."
        )
    if dtype is not None and stored_dtype(dtype, ("string", "int64")) != found:
        raise ConfigError(f"The vocabulary of {key!r} holds {found}, but dtype is {dtype!r}.")
    return _column(key, values, found, default_value, num_oov_buckets)


def categorical_column_with_vocabulary_file(
    key: str,
    vocabulary_file: StrPath,
    vocabulary_size: int | None = None,
    num_oov_buckets: int = 0,
    default_value: int | None = None,
    dtype: Any = "string",
) -> "VocabularyColumn":
    r"""Strings or integers, whose ids are the numbers of their lines in a file.

    Args:
        key: The feature's name.
        vocabulary_file: A path or URL. It is read now.
        vocabulary_size: How many of its first lines to use. By default, all.
        num_oov_buckets, default_value: As for `categorical_column_with_vocabulary_list`.
        dtype: "string" or "int64".

    Returns:
        A categorical column.

    Example:
        >>> _ = open("sizes.txt", "w").write("S\nM\nL\n")
        >>> categorical_column_with_vocabulary_file("size", "sizes.txt").num_buckets
        3
    """
    dtype = stored_dtype(dtype, ("string", "int64"))
    values: list[Any] = _lines(vocabulary_file, optional_count("vocabulary_size", vocabulary_size))
    if dtype == "int64":
        try:
            values = [int(line.removeprefix(codecs.BOM_UTF8)) for line in values]
        except ValueError as error:
            raise ConfigError(f"{vocabulary_file} must hold integers: {error}.") from error
    elif values[0].startswith(codecs.BOM_UTF8):
        warnings.warn(
            f"{vocabulary_file} starts with a byte order mark. As in TensorFlow, that is part of "
            "the first value, which therefore matches nothing. For a new model, save it without "
            "one.",
            TorchportWarning,
            stacklevel=2,
        )
    default = -1 if default_value is None else default_value
    return _column(key, values, dtype, default, num_oov_buckets or 0)


@dataclass(frozen=True)
class VocabularyColumn(KeyedColumn):
    vocabulary: tuple[Any, ...] = field(repr=False, hash=False)
    dtype: str
    default_value: int
    num_oov_buckets: int

    @property
    def parse_example_spec(self) -> ParseSpec:
        return {self.key: VarLenFeature(self.dtype)}

    @property
    def num_buckets(self) -> int:
        return len(self.vocabulary) + self.num_oov_buckets

    def ragged_ids(self, features: Features) -> Ragged:
        lengths, values = read_present(features, self.key, self.dtype)
        found = map(self._positions.get, values.tolist(), repeat(self.default_value))
        ids = np.fromiter(found, np.int64, len(values))
        if self.num_oov_buckets:
            others = ids < 0
            ids[others] = len(self.vocabulary) + hash_buckets(values[others], self.num_oov_buckets)
        return Ragged(lengths, ids)

    @cached_property
    def _positions(self) -> dict[Any, int]:
        return {value: position for position, value in enumerate(self.vocabulary)}

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes, and may be large


def _column(key: str, values: list[Any], dtype: str, default: int, oov: int) -> VocabularyColumn:
    if len(set(values)) < len(values):
        ((value, _),) = Counter(values).most_common(1)
        raise ConfigError(f"The vocabulary of {key!r} has {value!r} more than once.")
    default, oov = count("default_value", default, -(2**63)), count("num_oov_buckets", oov, 0)
    if oov and default != -1:
        raise ConfigError(f"Give the column {key!r} default_value or num_oov_buckets, not both.")
    return VocabularyColumn(checked_key(key), tuple(values), dtype, default, oov)


def _lines(path: StrPath, size: int | None) -> list[bytes]:
    try:
        with as_path(path).open("rb") as file:
            # TensorFlow drops carriage returns wherever they are, and nothing else.
            lines = [line.translate(None, b"\r\n") for line in islice(file, size)]
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from error
    if lines and lines[0].startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ConfigError(f"{path} is UTF-16, and strings are matched as UTF-8. Save it as that.")
    while lines and not lines[-1]:
        lines.pop()
    if len(lines) < (size or 1):
        raise ConfigError(f"{path} has {len(lines)} values, and needs at least {size or 1}.")
    if b"" in lines:
        raise ConfigError(f"Line {lines.index(b'') + 1} of {path} is empty. Give each a value.")
    return lines
