"""Seeded orders of records that take little memory, however many records there are."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchport_compat.torch_utils.rng import derive_seed

Numbers = NDArray[np.int64]

_FEISTEL_ROUNDS = 6


def generator(*parts: object) -> np.random.RandomState:
    """The legacy generator, whose numbers NumPy never changes, so a resumed order stays."""
    return np.random.RandomState(derive_seed(*parts))


def permute(numbers: Numbers, size: int, seed: int) -> Numbers:
    """Where a permutation of `range(size)` sends `numbers`, without making all of it.

    A Feistel network permutes the next power of four, and is applied again to whatever it sends
    past `size`.
    """
    bits = max(((size - 1).bit_length() + 1) // 2, 2)
    shift, mask = np.uint64(bits), np.uint64(2**bits - 1)
    keys = [np.uint64(derive_seed(seed, turn)) for turn in range(_FEISTEL_ROUNDS)]
    result, pending = numbers.astype(np.uint64), np.arange(len(numbers))
    while len(pending):
        left, right = result[pending] >> shift, result[pending] & mask
        for key in keys:
            left, right = right, left ^ (_scramble(right ^ key) & mask)
        result[pending] = left << shift | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)


def shuffled_window(number: int, count: int, window: int, block: int, seed: int) -> Numbers:
    """The records in one window of a shuffled epoch of `count` records.

    Blocks of `block` neighbours, which are quick to read, are permuted over the whole epoch. Then
    the records of each `window`, a multiple of `block`, are permuted among themselves.
    """
    start, end, whole_blocks = number * window, min((number + 1) * window, count), count // block
    blocks = np.arange(start // block, -(-end // block))
    is_whole = blocks < whole_blocks
    blocks[is_whole] = permute(blocks[is_whole], whole_blocks, seed)
    records = (blocks[:, None] * block + np.arange(block)).ravel()[: end - start]
    # The shift gives each epoch other blocks, and other records in the short one at the end.
    records = (records + derive_seed(seed, "shift")) % count
    return generator(seed, number).permutation(records)


def shuffled_stream(
    pieces: Iterable[NDArray[Any]], most_records: int, most_bytes: float, seed: int
) -> Iterator[NDArray[Any]]:
    """Mix arrays that have the field "record", through a buffer that gives up half when full."""
    random, held, records, size = generator(seed), [], 0, 0
    for piece in pieces:
        held.append(piece)
        records, size = records + len(piece), size + sum(map(len, piece["record"]))
        if records >= most_records or size >= most_bytes:
            mixed = np.concatenate(held)[random.permutation(records)]
            yield mixed[records // 2 :]
            held = [mixed[: records // 2].copy()]
            records, size = records // 2, sum(map(len, held[0]["record"]))
    if held:
        yield np.concatenate(held)[random.permutation(records)]


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    return (values ^ values >> np.uint64(32)) * np.uint64(0xBF58476D1CE4E5B9) >> np.uint64(32)
