"""`torchport inspect` on TFRecord files."""

import json

from torchport import data

ODD = 'say "hi"\n'


def pasted(output):
    namespace = {}
    exec(output[output.index("from torchport") :], namespace)
    return namespace


def test_it_shows_the_features_and_a_spec_that_parses_them(cli, tmp_path):
    records = [
        data.serialize_example({"x": [1.0, 2.0], "tags": ["a"], ODD: 1}, {"steps": [[1], [2]]}),
        data.serialize_example({"x": [3.0, 4.0], "tags": ["b", "c"], "none": []}),
    ]
    data.write_tfrecords(tmp_path / "part-0", records, "ZLIB")
    status, out, _ = cli("inspect", tmp_path / "part-*")
    assert status == 0
    assert "compression: ZLIB, 2 records" in out
    assert "tags string 2 1 to 2" in " ".join(out.split())
    spec = pasted(out)
    assert spec["features"] == {
        ODD: data.VarLenFeature("int64"),
        "tags": data.VarLenFeature("string"),
        "x": data.FixedLenFeature([2], "float32"),
    }
    _, lists = data.parse_sequence_example(records, spec["features"], spec["sequence_features"])
    assert lists["steps"].tolist() == [[1, 2], [0, 0]]
    listing = json.loads(cli("inspect", tmp_path / "part-0", "--json", "--filter", "tag")[1])
    assert (listing["count"], list(listing["features"])) == (2, ["tags"])


def test_other_records_are_counted_and_a_cut_file_is_an_error(cli, tmp_path):
    path = tmp_path / "lines"
    data.write_tfrecords(path, [b"plain text"] * 3)
    assert "3 records of 10 bytes\n\nThey are not Examples" in cli("inspect", path)[1]
    path.write_bytes(path.read_bytes()[:-1])
    status, _, error = cli("inspect", path)
    assert status == 1
    assert f"{path} at offset 52" in error


def test_the_spec_of_each_public_file_parses_it(cli, shared):
    for path in sorted((shared / "records").glob("*/case.json")):
        case = json.loads(path.read_text())
        file = path.parent / case["file"]
        status, out, _ = cli("inspect", file)
        assert status == 0
        assert f" {case['count']:,} records" in out
        if case["kind"] != "raw":
            spec = pasted(out)
            specs = [spec.get("features"), spec.get("sequence_features")]
            parsed = data.parse_sequence_example(data.TFRecordDataset(file), *specs)
            assert set(parsed[0]) == {name for name, f in case["features"].items() if f["type"]}
