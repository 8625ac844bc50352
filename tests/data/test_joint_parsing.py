"""Batches that are parsed in one call come out as if each had been parsed alone."""

import pytest

from torchport import data

SPEC = {"id": data.FixedLenFeature([], "int64"), "tags": data.VarLenFeature("string")}
RECORDS = [data.serialize_example({"id": n, "tags": [b"%d" % n] * (n % 4)}) for n in range(1, 2500)]


def test_each_batch_gets_its_own_rows(tmp_path):
    data.write_tfrecords(tmp_path / "file", RECORDS)
    batches = list(data.tfrecord_input_fn(tmp_path / "file", SPEC, batch_size=300))
    for batch, start in zip(batches, range(0, len(RECORDS), 300), strict=True):
        alone = data.parse_example(RECORDS[start : start + 300], SPEC)
        assert batch["id"].tolist() == alone["id"].tolist()
        assert batch["tags"].tolist() == alone["tags"].tolist()


def test_a_batch_is_padded_to_its_own_longest(tmp_path):
    data.write_tfrecords(tmp_path / "file", RECORDS[:4])
    spec = {"tags": data.FixedLenSequenceFeature([], "string", allow_missing=True)}
    batches = data.tfrecord_input_fn(tmp_path / "file", spec, batch_size=2)
    assert [batch["tags"].shape for batch in batches] == [(2, 2), (2, 3)]


def test_the_batches_before_a_faulty_record_still_come(tmp_path):
    data.write_tfrecords(tmp_path / "file", [*RECORDS[:5], data.serialize_example({"id": 0.5})])
    batches = iter(data.tfrecord_input_fn(tmp_path / "file", SPEC, batch_size=2))
    assert [next(batches)["id"].tolist() for _ in range(2)] == [[1, 2], [3, 4]]
    with pytest.raises(data.ExampleError, match="Record 5 of"):
        next(batches)
