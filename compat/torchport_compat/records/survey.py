"""What some TFRecord files hold: their count, and each feature's type and lengths."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from torchport_compat.records.errors import ExampleError
from torchport_compat.records.framing import Offsets
from torchport_compat.records.wire import KIND_TAGS, Batch, Spans, decode

MAX_FEATURES = 100_000

_BATCH_RECORDS, _BATCH_BYTES = 4096, 2**22
_IMAGE_STARTS = {b"\x89PNG": "PNG", b"\xff\xd8\xff": "JPEG"}


@dataclass
class FeatureSurvey:
    """One feature, or one feature list, over all records.

    Attributes:
        dtypes: The types that it has; none if no record sets one, and several by mistake.
        records: How many records have it. A feature with no type counts as absent.
        lengths: The least and most values in such a record, or in a step of a feature list.
        steps: For a feature list, the least and most steps.
        image: "PNG" or "JPEG", if its first value is such an image.
    """

    dtypes: list[str] = field(default_factory=list)
    records: int = 0
    lengths: tuple[int, int] | None = None
    steps: tuple[int, int] | None = None
    image: str | None = None


@dataclass
class Survey:
    """The records' count, the least and most bytes in one, and their features by name.

    `are_examples` is false, and there are no features, if any record is something else.
    """

    count: int = 0
    sizes: tuple[int, int] | None = None
    are_examples: bool = True
    features: dict[str, FeatureSurvey] = field(default_factory=dict)
    feature_lists: dict[str, FeatureSurvey] = field(default_factory=dict)


def survey(records: Iterable[bytes]) -> Survey:
    """Read all the records, in bounded memory, and say what they hold."""
    found = Survey()
    for batch in _batches(iter(records)):
        found.count += len(batch)
        found.sizes = _widened(found.sizes, np.fromiter(map(len, batch), np.int64))
        try:
            part = decode(batch, _survey_batch) if found.are_examples else Survey()
        except ExampleError:
            found.are_examples, found.features, found.feature_lists = False, {}, {}
            continue
        _merge(found.features, part.features)
        _merge(found.feature_lists, part.feature_lists)
    # Other messages, such as lists of Examples, can pass for features that have no type.
    if not any(each.dtypes for each in [*found.features.values(), *found.feature_lists.values()]):
        found.are_examples, found.features, found.feature_lists = False, {}, {}
    return found


def _batches(records: Iterator[bytes]) -> Iterator[list[bytes]]:
    size = 1
    while batch := list(islice(records, size)):
        yield batch
        fitting = _BATCH_BYTES * len(batch) // (sum(map(len, batch)) + 1)
        size = max(1, min(fitting, _BATCH_RECORDS, 16 * size))


def _survey_batch(batch: Batch) -> Survey:
    found = Survey()
    for name, spans in _by_name(batch, batch.features):
        found.features[name] = _survey_feature(batch, spans)
    for name, spans in _by_name(batch, batch.feature_lists):
        steps, items = batch.items(spans)
        feature = found.feature_lists[name] = _survey_feature(batch, items)
        if feature.records < len(items.starts):  # a step with no type is an empty one
            feature.lengths = _widened(feature.lengths, np.zeros(1, np.int64))
        feature.records, feature.steps = len(steps), _widened(None, steps)
    return found


def _by_name(batch: Batch, maps: Spans) -> Iterator[tuple[str, Spans]]:
    records, keys, values = batch.entries(maps)
    entries: dict[bytes, dict[int, int]] = {}
    for index, (key, record) in enumerate(zip(batch.slices(keys), records.tolist(), strict=True)):
        entries.setdefault(key, {})[record] = index
    for key, own in entries.items():
        yield key.decode("utf-8", "backslashreplace"), values.take(list(own.values()))


def _survey_feature(batch: Batch, spans: Spans) -> FeatureSurvey:
    found = FeatureSurvey()
    tags, lists = batch.kinds(spans)
    for dtype, tag in KIND_TAGS.items():
        if (chosen := tags == tag).any():
            lengths, values = batch.values(lists.take(chosen), dtype)
            found.dtypes.append(dtype)
            found.records += len(lengths)
            found.lengths = _widened(found.lengths, lengths)
            if dtype == "string" and len(values):
                formats = (
                    name for start, name in _IMAGE_STARTS.items() if values[0].startswith(start)
                )
                found.image = next(formats, None)
    return found


def _merge(totals: dict[str, FeatureSurvey], parts: dict[str, FeatureSurvey]) -> None:
    for name, part in parts.items():
        total = totals.setdefault(name, FeatureSurvey(image=part.image))
        total.dtypes = sorted({*total.dtypes, *part.dtypes})
        total.records += part.records
        total.lengths = _widened(total.lengths, np.array(part.lengths or ()))
        total.steps = _widened(total.steps, np.array(part.steps or ()))
    if len(totals) > MAX_FEATURES:
        raise ExampleError(f"The records name over {MAX_FEATURES:,} features, too many to list.")


def _widened(bounds: tuple[int, int] | None, values: Offsets) -> tuple[int, int] | None:
    if not len(values):
        return bounds
    ends = [int(values.min()), int(values.max()), *(bounds or ())]
    return min(ends), max(ends)
