"""TensorFlow's hashes of strings and of crosses, which are the same on every machine."""

from typing import Any

import farmhash
import numpy as np
from numpy.typing import NDArray

DEFAULT_HASH_KEY = 0xDECAFCAFFE

_MULTIPLIER, _SHIFT = np.uint64(0xC6A4A7935BD1E995), np.uint64(47)


def fingerprints(values: NDArray[Any]) -> NDArray[np.uint64]:
    """`Fingerprint64` of each of some `bytes`, or of each integer written in decimal."""
    texts = values.tolist() if values.dtype == object else map(str, values.tolist())
    return np.fromiter(map(farmhash.fingerprint64, texts), np.uint64, len(values))


def hash_buckets(values: NDArray[Any], buckets: int) -> NDArray[np.int64]:
    """`tf.strings.to_hash_bucket_fast`."""
    return (fingerprints(values) % np.uint64(buckets)).astype(np.int64)


def fingerprint_cat(first: NDArray[np.uint64], second: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """`FingerprintCat64`, which makes one fingerprint of two."""
    joined = (first ^ _MULTIPLIER ^ _mix(second * _MULTIPLIER) * _MULTIPLIER) * _MULTIPLIER
    return _mix(_mix(joined) * _MULTIPLIER)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return values ^ values >> _SHIFT
