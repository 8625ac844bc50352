"""The parser against TensorFlow's recorded results, and against protobuf on random records."""

import json
import random

import numpy as np
import pytest
from google.protobuf.message import DecodeError

from torchport import data
from torchport_compat.errors import ConfigError
from torchport_compat.records.messages import SequenceExample
from torchport_compat.records.survey import survey

FIELDS = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}
NAMES = ["", "a", "b", "ab", "a\0", "é" * 70]


@pytest.fixture(scope="module")
def recorded(fixtures):
    return json.loads((fixtures / "records/expected.json").read_text())


def plain(value):
    if isinstance(value, np.ndarray):
        text = np.frompyfunc(lambda item: item.decode("latin-1"), 1, 1)
        return (text(value) if value.dtype == object else value).tolist()
    places = [[row] for row in range(len(value.lengths))]
    if isinstance(value, data.RaggedSequence):
        places = [[row, step] for row, steps in enumerate(value.steps) for step in range(steps)]
    rows = [place for place, n in zip(places, value.lengths, strict=True) for _ in range(n)]
    return {"values": plain(value.values), "rows": rows}


@pytest.mark.parametrize("kind", ["examples", "sequences"])
def test_results_and_refusals_are_tensorflows(recorded, kind):
    differences = []
    for name, size, feature, arguments, expected in recorded[f"parsed_{kind}"]:
        batch = [recorded[kind][name].encode("latin-1"), b""][:size]
        spec = {"x": getattr(data, feature)(*arguments)}
        try:
            if kind == "examples":
                result = plain(data.parse_example(batch, spec)["x"])
            else:
                result = plain(data.parse_sequence_example(batch, None, spec)[1]["x"])
        except data.ExampleError:
            result = None
        if result != expected:
            differences.append((name, feature, arguments, result, expected))
    assert not differences, "\n".join(map(str, differences))


def test_images_have_tensorflows_pixels(recorded):
    for name, contents, channels, pixels in recorded["images"]:
        png, expected = contents.encode("latin-1"), np.array(pixels)
        if channels == 4 and name in ("PNG 1", "PNG P") and b"tRNS" not in png:
            expected[..., 3] = 255  # TensorFlow's opaque is 2**bits - 1, which is nearly clear
        allowed = 1 if (name, channels) == ("PNG 16 bits x 3", 1) else 0
        decoded = data.decode_image(png, channels)
        assert decoded.shape == expected.shape
        assert np.abs(decoded - expected).max() <= allowed, (name, channels)


@pytest.mark.parametrize(
    ("name", "feature", "message"),
    [
        ("size", data.VarLenFeature("float32"), "Record 0.*Key: size.*Data types don't match"),
        ("size", data.FixedLenFeature([], "int64"), r"Record 1.*Values size: 2 but .*shape: \[\]"),
        ("sise", data.FixedLenFeature([], "int64"), "is required but .*Did you mean 'size'"),
    ],
)
def test_errors_name_the_record_and_the_feature(name, feature, message):
    records = [data.serialize_example({"size": size}) for size in (1, [2, 3])]
    with pytest.raises(data.ExampleError, match=message):
        data.parse_example(records, {name: feature})


@pytest.mark.parametrize(
    "call",
    [
        lambda: data.FixedLenFeature([None], "int64"),
        lambda: data.FixedLenFeature([2], "int64", default_value=0),
        lambda: data.VarLenFeature("float64"),
        lambda: data.parse_example(b"one", {"x": data.VarLenFeature("int64")}),
        lambda: data.parse_example([], {"x": "int64"}),
    ],
)
def test_a_spec_that_cannot_work_is_refused(call):
    with pytest.raises(ConfigError):
        call()


def test_raw_bytes_decode_in_either_order_and_bad_ones_are_named():
    assert data.decode_raw(b"\1\2", "uint16", little_endian=False).tolist() == [258]
    with pytest.raises(data.ExampleError, match=r"Record 1.*not a multiple of 4"):
        data.decode_raw([bytes(4), bytes(3)], np.float32)
    with pytest.raises(data.ExampleError, match="PNG or JPEG"):
        data.decode_image(b"\x89PNG but no more")


def random_record(rng, dtypes):
    def values(dtype):
        make = {
            "int64": lambda: rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
            "float32": lambda: rng.gauss(0, 1e3),
            "string": lambda: rng.randbytes(rng.choice([0, 1, 5, 130])),
        }[dtype]
        return [make() for _ in range(rng.choice([0, 1, 1, 2, 40]))]

    context = {n: values(d) for n, d in dtypes.items() if rng.random() < 0.7}
    lists = {
        n: [values(d) for _ in range(rng.randrange(3))]
        for n, d in dtypes.items()
        if rng.random() < 0.3
    }
    return data.serialize_example(context, lists)


def mutated(rng, record):
    at = rng.randrange(min(len(record), rng.choice([30, 10**6])) + 1)
    inserted = rng.choice([b"", rng.randbytes(1), b"\x80", b"\x0a", b"\x12", b"\xff" * 11, record])
    return record[:at] + inserted + record[at + rng.choice([0, 1, 1, 1, 10**6]) :]


def by_protobuf(records, dtypes):
    def values(feature, dtype):
        if feature.WhichOneof("kind") not in (None, FIELDS[dtype]):
            raise DecodeError
        return list(getattr(feature, FIELDS[dtype]).value)

    messages = [SequenceExample.FromString(record) for record in records]
    return [
        {n: [values(m.context.feature[n], d) for m in messages] for n, d in dtypes.items()},
        {
            n: [[values(f, d) for f in m.feature_lists.feature_list[n].feature] for m in messages]
            for n, d in dtypes.items()
        },
    ]


def test_random_and_mutated_records_parse_as_protobuf_parses_them():
    rng, outcomes = random.Random(0), {"equal": 0, "refused": 0}
    for _ in range(1500):
        dtypes = {name: rng.choice(list(FIELDS)) for name in rng.sample(NAMES, 3)}
        records = [random_record(rng, dtypes) for _ in range(rng.randrange(4))]
        if records and rng.random() < 0.8:
            records[-1] = mutated(rng, records[-1])
            rng.shuffle(records)
        spec = {name: data.VarLenFeature(dtype) for name, dtype in dtypes.items()}
        assert survey(records).count == len(records)
        try:
            parts = data.parse_sequence_example(records, spec, spec)
            parsed = [{name: value.tolist() for name, value in part.items()} for part in parts]
        except data.ExampleError:
            parsed = None
        try:
            expected = by_protobuf(records, dtypes)
        except DecodeError:
            # Like TensorFlow's, the parser does not look into a feature that is not asked for.
            outcomes["refused"] += parsed is None
            continue
        assert repr(parsed) == repr(expected), records  # as text, since a value may be NaN
        outcomes["equal"] += 1
    assert min(outcomes.values()) > 300
