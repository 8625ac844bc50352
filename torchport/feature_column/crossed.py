"""The column of every combination of some features' values."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from torchport.feature_column.base import CategoricalColumn, ParseSpec, checked_column
from torchport.feature_column.categorical import HashedColumn, WeightedColumn
from torchport.feature_column.features import Features, get_feature, is_sparse, read_rows
from torchport.feature_column.hashing import DEFAULT_HASH_KEY, fingerprint_cat, fingerprints
from torchport_compat.checks import count, optional_count
from torchport_compat.errors import ConfigError
from torchport_compat.records.features import Ragged, VarLenFeature

Key = str | CategoricalColumn


def crossed_column(
    keys: Iterable[Key], hash_bucket_size: int, hash_key: int | None = None
) -> "CrossedColumn":
    """Every combination of one value from each key, hashed to an id.

    Args:
        keys: Two or more names of features, or categorical columns that are not hashed or weighted.
        hash_bucket_size: The number of ids.
        hash_key: The hash's first value.

    Returns:
        A categorical column.

    Example:
        >>> crossed_column(["language", "country"], 1000).name
        'country_X_language'
    """
    parts = (keys,) if isinstance(keys, str) else tuple(keys)
    if len(parts) < 2:
        raise ConfigError(f"A cross needs at least two keys, not {keys!r}.")
    for part in parts:
        if isinstance(part, HashedColumn | WeightedColumn):
            raise ConfigError(
                f"{part.name!r} is hashed or weighted, and cannot be crossed. Give its feature's "
                "name as the key."
            )
        if not isinstance(part, str):
            checked_column("crossed_column", part, CategoricalColumn)
    size = count("hash_bucket_size", hash_bucket_size)
    return CrossedColumn(parts, size, optional_count("hash_key", hash_key, 0) or DEFAULT_HASH_KEY)


@dataclass(frozen=True)
class CrossedColumn(CategoricalColumn):
    keys: tuple[Key, ...]
    hash_bucket_size: int
    hash_key: int

    @property
    def name(self) -> str:
        return "_X_".join(sorted(k if isinstance(k, str) else k.name for k in self.leaves()))

    @property
    def parse_example_spec(self) -> ParseSpec:
        spec: ParseSpec = {}
        for key in self.keys:
            spec |= (
                {key: VarLenFeature("string")} if isinstance(key, str) else key.parse_example_spec
            )
        return spec

    @property
    def num_buckets(self) -> int:
        return self.hash_bucket_size

    def leaves(self) -> Iterator[Key]:
        """A cross within a cross gives its keys, and not its ids."""
        for key in self.keys:
            yield from key.leaves() if isinstance(key, CrossedColumn) else [key]

    def ragged_ids(self, features: Features) -> Ragged:
        def is_dense(key: Key) -> bool:
            return isinstance(key, str) and not is_sparse(get_feature(features, key))

        # TensorFlow's op takes the sparse inputs first, and a column's ids are sparse.
        parts = [_values(key, features) for key in sorted(self.leaves(), key=is_dense)]
        if len(sizes := {len(part.lengths) for part in parts}) > 1:
            raise ConfigError(f"The features of {self.name!r} have {sorted(sizes)} examples.")
        lengths, hashes = _cross(parts, self.hash_key)
        return Ragged(lengths, (hashes % np.uint64(self.hash_bucket_size)).astype(np.int64))


def _values(key: Key, features: Features) -> Ragged:
    """Strings enter as their fingerprints and integers as they are, even "" and -1."""
    lengths, values = read_rows(features, key) if isinstance(key, str) else key.ragged_ids(features)
    if values.dtype.kind == "f" and len(values):
        raise ConfigError(f"The feature {key!r} holds floats. Cross its bucketized_column.")
    is_text = values.dtype == object
    return Ragged(lengths, fingerprints(values) if is_text else values.astype(np.uint64))


def _cross(parts: Sequence[Ragged], hash_key: int) -> Ragged:
    size = len(parts[0].lengths)
    owners, hashes = np.arange(size), np.full(size, hash_key, np.uint64)
    for lengths, values in parts:
        repeats = lengths[owners]
        shifts = (lengths.cumsum() - lengths)[owners] - (repeats.cumsum() - repeats)
        owners = owners.repeat(repeats)
        partners = values[np.arange(len(owners)) + shifts.repeat(repeats)]
        hashes = fingerprint_cat(hashes.repeat(repeats), partners)
    return Ragged(np.bincount(owners, minlength=size), hashes)
