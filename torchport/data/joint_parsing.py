"""Parsing several batches in one call, since NumPy's overhead is half the cost of a small one."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

from torchport.data.sharding import Shard
from torchport_compat.errors import TorchportError
from torchport_compat.records import ExampleError, FeatureSpec, parse_example
from torchport_compat.records.features import Ragged

_GROUP_RECORDS, _GROUP_BYTES = 2**10, 2**20


def parsed_together(
    shards: Iterable[Shard], features: FeatureSpec
) -> Iterator[tuple[Shard, dict[str, Any] | None]]:
    """Each shard with its features, or with None where it must be parsed by itself.

    No feature may be padded, since its shape would depend on the other batches.
    """
    for group in _groups(shards):
        batches = [shard.batch.records for shard in group]
        try:
            joined = parse_example(chain.from_iterable(batches), features)
        except ExampleError:  # the batches before the faulty one are still good
            yield from ((shard, None) for shard in group)
            continue
        limits = [0, *accumulate(map(len, batches))]
        parts = zip(*(_split(values, limits) for values in joined.values()), strict=True)
        for shard, part in zip(group, parts, strict=True):
            yield shard, dict(zip(joined, part, strict=True))


def _groups(shards: Iterable[Shard]) -> Iterator[list[Shard]]:
    group: list[Shard] = []
    records = size = 0
    try:
        for shard in shards:
            group.append(shard)
            records += len(shard.batch.records)
            size += sum(map(len, shard.batch.records))
            if records >= _GROUP_RECORDS or size >= _GROUP_BYTES:
                yield group
                group, records, size = [], 0, 0
    except TorchportError:  # what was read before a damaged record comes before the error
        if group:
            yield group
        raise
    if group:
        yield group


def _split(values: Any, limits: Sequence[int]) -> list[Any]:
    if not isinstance(values, Ragged):
        return [values[start:end] for start, end in pairwise(limits)]
    lengths = _split(values.lengths, limits)
    items = _split(values.values, [0, *accumulate(int(part.sum()) for part in lengths)])
    return list(map(Ragged, lengths, items))
