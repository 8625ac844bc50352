"""The parser against TensorFlow's recorded results, and against protobuf on random records."""

import json
from collections import Counter

import numpy as np
import pytest

from tools.fuzz import records as fuzz
from torchport import data
from torchport_compat.errors import ConfigError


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


def test_random_and_mutated_records_parse_as_protobuf_parses_them():
    outcomes = Counter(map(fuzz.check_parsing, range(1000)))
    assert min(outcomes["equal"], outcomes["refused"]) > 200


def test_a_damaged_file_gives_only_true_records(tmp_path):
    outcomes = Counter(fuzz.check_file(seed, tmp_path / "records") for seed in range(200))
    assert outcomes["refused"] > 100
