"""TFRecord files: those that TensorFlow wrote, public ones, and damaged ones."""

import gzip
import hashlib
import json
import struct
import tracemalloc

import fsspec
import google_crc32c
import numpy as np
import pytest

from torchport import data
from torchport_compat.checkpoint.table import masked
from torchport_compat.errors import TorchportWarning
from torchport_compat.records import RecordFile, frame
from torchport_compat.records.index import RecordIndex

RECORDS = [b"first", b"", b"x" * 20_000, b"last"]
OFFSETS = np.cumsum([0, *(len(record) + 16 for record in RECORDS)])


def written(path, compression=""):
    data.write_tfrecords(path, RECORDS, compression)
    return path


@pytest.mark.parametrize("name", ["plain", "gzip", "zlib"])
def test_tensorflows_files_are_read_whatever_their_name(fixtures, tmp_path, name):
    expected = json.loads((fixtures / "records/expected.json").read_text())["examples"].values()
    path = tmp_path / "misleading.gz"
    path.write_bytes((fixtures / f"records/{name}.tfrecord").read_bytes())
    assert list(data.TFRecordDataset(path)) == [text.encode("latin-1") for text in expected]


def test_the_writer_gives_tensorflows_bytes(fixtures, tmp_path):
    theirs = fixtures / "records/plain.tfrecord"
    data.write_tfrecords(tmp_path / "plain", data.TFRecordDataset(theirs))
    data.write_tfrecords(tmp_path / "packed", data.TFRecordDataset(theirs), "GZIP")
    assert (tmp_path / "plain").read_bytes() == theirs.read_bytes()
    assert gzip.decompress((tmp_path / "packed").read_bytes()) == theirs.read_bytes()


def test_shards_come_in_sorted_order_with_empty_and_joined_ones(tmp_path):
    for number, compression in enumerate(["", "ZLIB", "GZIP"]):
        data.write_tfrecords(tmp_path / f"part-{number}", [bytes([number])], compression)
    (tmp_path / "part-2").write_bytes((tmp_path / "part-2").read_bytes() * 2)
    (tmp_path / "part-3").touch()
    assert list(data.TFRecordDataset(tmp_path / "part-*")) == [b"\0", b"\1", b"\2", b"\2"]


@pytest.mark.parametrize("length", [0x8B1F, 0x9C78])
def test_a_length_that_looks_like_compression_is_not_taken_for_it(tmp_path, length):
    data.write_tfrecords(tmp_path / "f", [bytes(length)])
    assert list(data.TFRecordDataset(tmp_path / "f")) == [bytes(length)]


def test_urls_are_read(tmp_path):
    fsspec.filesystem("memory").pipe("records/a", written(tmp_path / "a", "GZIP").read_bytes())
    assert list(data.TFRecordDataset("memory://records/*")) == RECORDS


def test_a_path_that_leads_nowhere_is_explained(tmp_path):
    with pytest.raises(data.RecordError, match="No file matches"):
        data.TFRecordDataset(tmp_path / "train-*")
    with pytest.raises(data.RecordError, match="is a folder"):
        data.TFRecordDataset(tmp_path)


def test_every_flipped_byte_and_cut_names_the_file_and_the_offset(tmp_path):
    path = written(tmp_path / "f")
    sound = path.read_bytes()
    for at in [*range(60), *range(len(sound) - 30, len(sound))]:
        record = OFFSETS.searchsorted(at, "right") - 1
        flipped = sound[:at] + bytes([sound[at] ^ 0x10]) + sound[at + 1 :]
        for damaged in [flipped] if at in OFFSETS else [flipped, sound[:at]]:
            path.write_bytes(damaged)
            read, message = [], f"{path} at offset {OFFSETS[record]}\\b"
            with pytest.raises(data.RecordError, match=message):
                read.extend(data.TFRecordDataset(path))
            assert read == RECORDS[:record]
            with pytest.raises(data.RecordError, match=message):
                RecordIndex([RecordFile(path, "")]).read(np.arange(len(RECORDS)))


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_a_cut_compressed_file_is_never_taken_as_whole(tmp_path, compression):
    path = written(tmp_path / "f", compression)
    sound = path.read_bytes()
    for size in range(1, len(sound)):
        path.write_bytes(sound[:size])
        with pytest.raises(data.RecordError, match=f"{path} at offset"):
            list(data.TFRecordDataset(path))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("length", [2**30, 2**40, 2**64 - 1])
def test_a_wild_length_with_a_true_checksum_allocates_nothing(tmp_path, compress, length):
    size = struct.pack("<Q", length)
    header = size + struct.pack("<I", masked(google_crc32c.value(size)))
    (tmp_path / "f").write_bytes(compress(frame(b"a") + header + b"rest"))
    tracemalloc.start()
    try:
        with pytest.raises(data.RecordError, match="offset 17"):
            list(data.TFRecordDataset(tmp_path / "f"))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_the_index_of_large_files_is_cached_and_follows_them(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path, cache = tmp_path / "f", tmp_path / "cache/torchport/records"
    for count in (5, 6):
        data.write_tfrecords(path, [bytes([number]) * 2**20 for number in range(count)])
        assert RecordIndex([RecordFile(path)]).count == count
        (stored,) = cache.iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(RecordFile, "record_ends")
        index = RecordIndex([RecordFile(path)])
    stored.unlink()
    assert [record[0] for record in index.read(np.array([5, 0, 1]))] == [5, 0, 1]
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    with pytest.warns(TorchportWarning, match="XDG_CACHE_HOME"):
        assert RecordIndex([RecordFile(path)]).count == 6


def sha256(chunks):
    return hashlib.sha256(b"".join(chunks)).hexdigest()


def test_public_files_give_tensorflows_hashes(shared):
    cases = sorted((shared / "records").glob("*/case.json"))
    assert cases
    for path in cases:
        case = json.loads(path.read_text())
        records = list(data.TFRecordDataset(path.parent / case["file"]))
        assert (len(records), sha256(records)) == (case["count"], case["records_sha256"])
        groups = [case.get("features", {}), case.get("feature_lists", {})]
        specs = [
            {n: data.VarLenFeature(f["type"] or "int64") for n, f in g.items()} for g in groups
        ]
        if case["kind"] == "raw":
            continue
        if case["kind"] == "example":
            results = [data.parse_example(records, specs[0]), {}]
        else:
            results = data.parse_sequence_example(records, *specs)
        for group, parsed in zip(groups, results, strict=True):
            for name, expected in group.items():
                check_feature(parsed[name], expected)


def check_feature(parsed, expected):
    values = parsed.values
    assert sha256(values if values.dtype == object else [values.tobytes()]) == expected["sha256"]
    if expected["type"]:
        assert sha256([parsed.lengths.tobytes()]) == expected["lengths_sha256"]
    if image := expected.get("image"):
        pixels = sha256(data.decode_image(value).tobytes() for value in values)
        assert pixels == image.get("pixels_sha256_integer_accurate", image["pixels_sha256"])
