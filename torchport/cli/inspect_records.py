"""`torchport inspect` on TFRecord files: their count, their features and a spec to parse them."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict

from torchport_compat.errors import printable
from torchport_compat.printing import counted, listed, table
from torchport_compat.records import TFRecordDataset
from torchport_compat.records.survey import FeatureSurvey, survey

_JSON_VERSION = 1


def describe_records(pattern: str, is_shown: Callable[[str], bool], *, as_json: bool) -> str:
    """Read every record, and describe the features whose names `is_shown` accepts."""
    dataset = TFRecordDataset(pattern)
    found = survey(dataset)
    features, lists = (
        {name: group[name] for name in sorted(group) if is_shown(name)}
        for group in (found.features, found.feature_lists)
    )
    paths = [file.path for file in dataset.files]
    compression = ", ".join(sorted({file.compression or "none" for file in dataset.files}))
    if as_json:
        listing = {"version": _JSON_VERSION, "format": "tfrecord", "files": paths}
        shown = {"features": features, "feature_lists": lists}
        return json.dumps(
            {**listing, "compression": compression, **vars(found), **shown}, default=asdict
        )
    size = f" of {_span(found.sizes)} bytes" if found.sizes else ""
    parts = [
        f"{printable(listed(paths, 2))}\n"
        f"format: TFRecord, compression: {compression}, {counted(found.count, 'record')}{size}"
    ]
    if not found.are_examples:
        note = ["They are not Examples. Read them as bytes, with torchport.data.TFRecordDataset."]
        return "\n\n".join(parts + (note if found.count else []))
    groups = [("feature", "features", features), ("feature list", "sequence_features", lists)]
    parts += [_table(title, group) for title, _, group in groups if group]
    parts.append("from torchport import data")
    parts += [_spec(variable, group, found.count) for _, variable, group in groups if group]
    return "\n\n".join(parts)


def _table(title: str, features: Mapping[str, FeatureSurvey]) -> str:
    rows = [[title, "type", "records", "length", "steps" if title == "feature list" else ""]]
    for name, feature in features.items():
        kind = " or ".join(feature.dtypes) or "none"
        kind += f" ({feature.image})" if feature.image else ""
        rows.append(
            [name, kind, f"{feature.records:,}", *map(_span, (feature.lengths, feature.steps))]
        )
    return table(rows, right=(2, 3, 4))


def _spec(variable: str, features: Mapping[str, FeatureSurvey], count: int) -> str:
    lines = [f"{variable} = {{"]
    for name, feature in features.items():
        if len(feature.dtypes) == 1:
            lines.append(f"    {_literal(name)}: data.{_feature(feature, count)},")
        else:
            lines.append(f"    # {_literal(name)} has {len(feature.dtypes) or 'no'} types")
    return "\n".join([*lines, "}"])


def _feature(feature: FeatureSurvey, count: int) -> str:
    (dtype,), (least, most) = feature.dtypes, feature.lengths or (0, 0)
    is_everywhere, shape = feature.records == count, [most] if most > 1 else []
    if least != most or not most or not (is_everywhere or feature.steps):
        return f'VarLenFeature("{dtype}")'
    if feature.steps is None:
        return f'FixedLenFeature({shape}, "{dtype}")'
    optional = "" if is_everywhere else ", allow_missing=True"
    return f'FixedLenSequenceFeature({shape}, "{dtype}"{optional})'


def _literal(name: str) -> str:
    return f'"{name}"' if name.isprintable() and not {'"', "\\"} & set(name) else repr(name)


def _span(bounds: tuple[int, int] | None) -> str:
    return " to ".join(f"{bound:,}" for bound in sorted(set(bounds or ())))
