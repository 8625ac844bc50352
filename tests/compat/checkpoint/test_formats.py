"""Every format gives TensorFlow's values, bit for bit."""

import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import ml_dtypes
import numpy as np
import pytest

from tests.compat.checkpoint.samples import (
    RECORDED,
    described,
    expectation,
    sha256,
    write_bundle,
)
from tools.fuzz import tables
from tools.fuzz.checkpoints import SEEDS
from torchport_compat import CheckpointError, open_checkpoint
from torchport_compat.checkpoint.table import TableFile


@pytest.mark.parametrize("name", SEEDS)
def test_recorded_checkpoints_match_tensorflow(name):
    expected = expectation(name)
    with open_checkpoint(RECORDED / name / expected["open"]) as checkpoint:
        assert described(checkpoint) == expected["tensors"]
        assert checkpoint.format == expected["format"]
        assert checkpoint.step == expected.get("step", checkpoint.step)
        checkpoint.check_files()


def test_public_checkpoints_match_tensorflow(shared):
    files = sorted(shared.glob("checkpoints/*/expected.json"))
    assert len(files) >= 26
    for file in files:
        expected = json.loads(file.read_text())
        with open_checkpoint(file.parent / "files" / expected["open"]) as checkpoint:
            assert described(checkpoint) == expected["tensors"], file
            assert checkpoint.format == expected["format"], file
            path = checkpoint.path
        with open_checkpoint(file.parent / "files") as checkpoint:
            assert checkpoint.path == path


def test_an_index_of_several_blocks():
    assert len(TableFile(RECORDED / "many_blocks/model.index")._blocks) > 1
    checkpoint = open_checkpoint(RECORDED / "many_blocks")
    expected = {f"{number:03d}{'x' * 2000}": number for number in range(140)}
    assert {name: value.item() for name, value in checkpoint.items()} == expected


def test_a_snappy_index(tmp_path):
    records = TableFile(RECORDED / "types_v2/model.index").items()
    compressed = tables.table(tables.snappy(tables.block(records)), tables.SNAPPY)
    (tmp_path / "model.index").write_bytes(compressed)
    shard = "model.data-00000-of-00001"
    (tmp_path / shard).write_bytes((RECORDED / "types_v2" / shard).read_bytes())
    assert described(open_checkpoint(tmp_path)) == expectation("types_v2")["tensors"]


def test_a_big_endian_bundle(tmp_path):
    write_bundle(tmp_path / "model", {"w": np.array([1.5, -2], ">f4")}, endianness=1)
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint["w"].tolist() == [1.5, -2]
    assert b"".join(checkpoint.stream(["w"])) == np.array([1.5, -2], "<f4").tobytes()


def test_types_come_as_numpy_knows_them():
    checkpoint = open_checkpoint(RECORDED / "types_v2")
    assert checkpoint["bfloat16"].dtype == ml_dtypes.bfloat16
    assert checkpoint["qint8"].dtype == np.int8
    assert checkpoint["strings"][0].tolist() == [b"", b"a\0"]


def test_a_variant_is_listed_and_refused_only_when_read():
    checkpoint = open_checkpoint(RECORDED / "variant")
    name = "iterator/.ATTRIBUTES/ITERATOR_STATE"
    assert name in checkpoint
    assert checkpoint.info(name).dtype == "variant"
    with pytest.raises(CheckpointError, match=r"ITERATOR_STATE.*variant"):
        checkpoint[name]


@pytest.mark.parametrize("name", ["types_v1", "types_v2", "keras2_model"])
def test_it_is_a_mapping_of_independent_arrays_that_threads_can_share(name):
    with open_checkpoint(RECORDED / name) as checkpoint, ThreadPoolExecutor(4) as pool:
        assert checkpoint.get("absent") is None
        for array in checkpoint.values():
            array[...] = 0
        names = list(checkpoint) * 4
        hashes = pool.map(lambda key: sha256(checkpoint[key]), names)
        assert list(hashes) == [expectation(name)["tensors"][key]["sha256"] for key in names]


def test_graphs_are_found():
    assert open_checkpoint(RECORDED / "training_state").graph_path.name == "model.ckpt-10.meta"
    assert open_checkpoint(RECORDED / "saved_model").graph_path.name == "saved_model.pb"
    assert open_checkpoint(RECORDED / "types_v2").object_graph() is None
    root = open_checkpoint(RECORDED / "objects_legacy").object_graph().nodes[0]
    assert {child.local_name for child in root.children} == {"model", "optimizer"}


@pytest.mark.parametrize("name", ["keras2_model", "keras3_archive", "keras3_weights"])
def test_keras_layers_come_in_the_models_order(name):
    with open_checkpoint(RECORDED / name) as checkpoint:
        names = [name for layer in checkpoint.keras_layers().values() for name in layer]
        assert [sha256(checkpoint[key]) for key in names] == expectation(name)["weights"]
        config = checkpoint.keras_config()
    assert config is None if name == "keras3_weights" else config["class_name"] == "Sequential"


def test_an_archive_leaves_no_temporary_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with open_checkpoint(RECORDED / "keras3_archive") as checkpoint:
        assert list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())
    with pytest.raises(CheckpointError, match="closed"):
        checkpoint["layers/dense/vars/0"]


def test_the_oldest_keras_layout_with_compressed_and_big_endian_datasets(tmp_path):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file["layer_10/param_0"] = np.array([1, 2], ">f4")
        file.create_dataset("layer_2/param_0", data=np.arange(7.0), chunks=(3,), compression="gzip")
        file["notes"] = "text"
    with open_checkpoint(tmp_path) as checkpoint:
        assert list(checkpoint.keras_layers())[:2] == ["layer_2", "layer_10"]
        assert checkpoint["layer_10/param_0"].tobytes() == np.array([1, 2], "<f4").tobytes()
        assert checkpoint["layer_2/param_0"].tolist() == list(range(7))
        assert checkpoint["notes"].item() == b"text"


@pytest.mark.parametrize(
    ("prefix", "variables", "step"),
    [
        ("model-5", {"global_step": np.int32(7)}, 7),
        ("model", {"train/global_step": np.float32(7)}, 7),
        ("model-120", {"Variable": np.int32(119)}, 120),
        ("model", {"training/Adam/iter": 3}, 3),
        ("ckpt-3", {"save_counter/.ATTRIBUTES/VARIABLE_VALUE": 3}, None),
        ("ckpt-900", {"save_counter/.ATTRIBUTES/VARIABLE_VALUE": 3}, 900),
        ("model", {"w": 1.0}, None),
    ],
)
def test_step(tmp_path, prefix, variables, step):
    assert open_checkpoint(write_bundle(tmp_path / prefix, variables)).step == step


def test_listing_and_converting_a_bundle_import_nothing_heavy(tmp_path):
    path, output = str(RECORDED / "training_state"), str(tmp_path / "out.safetensors")
    script = f"""
import sys
from torchport.cli import main
assert main(["inspect", {path!r}]) == main(["convert", {path!r}, "-o", {output!r}]) == 0
assert not sys.modules.keys() & {{"numpy", "torch", "h5py", "rich", "tensorflow"}}
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
