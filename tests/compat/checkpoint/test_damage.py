"""Damage raises CheckpointError with the file, the tensor and the cause, and never misleads."""

import zipfile

import h5py
import numpy as np
import pytest

from tests.compat.checkpoint.samples import RECORDED, copy_of, entry, write_index
from tools.fuzz import tables
from tools.fuzz.checkpoints import SEEDS, read_everything, run_case
from torchport_compat import CheckpointError, expansion, open_checkpoint
from torchport_compat.checkpoint import limits
from torchport_compat.checkpoint.slices import slice_key

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
SHARD = "model.data-00000-of-00001"


def flip(file, position, bit=0):
    data = bytearray(file.read_bytes())
    data[position] ^= 1 << bit
    file.write_bytes(data)


def refuses(path, pattern):
    with pytest.raises(CheckpointError, match=pattern), open_checkpoint(path) as checkpoint:
        dict(checkpoint)


@pytest.mark.parametrize("name", SEEDS)
def test_random_damage_is_refused_or_harmless(name, tmp_path):
    assert "refused" in {run_case(name, seed, tmp_path) for seed in range(10)}


def test_no_flipped_byte_of_a_bundle_changes_a_value(tmp_path):
    folder = copy_of("grid", tmp_path)
    original, refused = read_everything(folder / "model"), 0
    for file in (folder / "model.index", folder / SHARD):
        for position in range(file.stat().st_size):
            flip(file, position, position % 8)
            try:
                assert read_everything(folder / "model") == original
            except CheckpointError:
                refused += 1
            flip(file, position, position % 8)
    assert refused > 200


def test_a_flipped_bit_spoils_only_its_own_tensor(tmp_path):
    folder = copy_of("types_v2", tmp_path)
    flip(folder / SHARD, 0)
    refuses(folder, rf"'float16' from .*{SHARD}.*checksum")
    assert open_checkpoint(folder)["scalar"] == 2.5


@pytest.mark.parametrize(
    ("name", "file", "tensor"),
    [
        ("types_v2", SHARD, "'.+' from "),
        ("types_v2", "model.index", ""),
        ("types_v1", "model", ""),
        ("partitioned_v2", "model.ckpt-7.data-00002-of-00005", "'.+' from "),
        ("partitioned_v1", "model.ckpt-7-00002-of-00005", ""),
        ("keras2_model", "model.h5", ""),
        ("keras3_archive", "model.keras", ""),
    ],
)
def test_cut_missing_and_unfetched_files(tmp_path, name, file, tensor):
    target = copy_of(name, tmp_path) / file
    target.write_bytes(target.read_bytes()[: target.stat().st_size // 2])
    refuses(target, f"{tensor}.*{file}.*cut short")
    target.write_bytes(b"")
    refuses(target, f"{tensor}.*{file}.*cut short")
    target.write_text(LFS_POINTER)
    refuses(target, f"{tensor}.*{file}.*git lfs pull")
    target.unlink()
    refuses(target, f"{tensor}.*{file}.*missing|no checkpoint at .*{file}")


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        (entry([2**40], size=2**42), "cut short"),
        (entry([2], size=2**62), "cannot hold"),
        (entry([2], size=8, offset=-8), "cannot hold"),
        (entry([2], size=8, shard_id=3), "cannot hold"),
        (entry([2**40], size=8, dtype=7), "cannot hold"),
        (entry([1], size=8, dtype=7), "do not add up"),
        (entry([-1, -2], size=8), "impossible"),
        (entry([0, 2**62, 2**62]), "impossible"),
        (entry([1] * 100, size=4), "rank of 100"),
        (entry([2], size=8, dtype=99), "type 99"),
        (entry([2**40], slices=[{"extent": [{}]}]), "parts is missing"),
        (b"\xff", "malformed"),
    ],
    ids=range(12),
)
def test_absurd_entries(tmp_path, stored, cause):
    refuses(write_index(tmp_path / "model", {b"w": stored}, bytes(8)), f"'w' from .*model.*{cause}")


@pytest.mark.parametrize(
    ("parts", "cause"),
    [([(0, 2)], "hold 2 of its 4"), ([(0, 2), (1, 2)], "overlap"), ([(0, 2), (3, 2)], "outside")],
)
def test_parts_that_do_not_tile_the_whole(tmp_path, parts, cause):
    listed = [{"extent": [{"start": start, "length": length}]} for start, length in parts]
    stored = entry([2], size=8, crc32c=tables.checksum(bytes(8)))
    entries = {slice_key(b"w", (part,)): stored for part in parts}
    entries[b"w"] = entry([4], slices=listed)
    refuses(write_index(tmp_path / "model", entries, bytes(16)), f"'w'.*{cause}")


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        (tables.table(tables.varint(2**27) + b"\0", tables.SNAPPY), "claims to hold"),
        (tables.table(tables.varint(2**31) + b"\0", tables.SNAPPY), "over the limit"),
        (tables.table(tables.block([]), claimed_size=2**60), "past the file's end"),
        (tables.table(tables.block([]), 7), "compression method 7"),
        (tables.table(tables.block([(b"", b""), (b"w" * 2**15, b"")])), "name is over the limit"),
        (tables.table(tables.block([(b"", b""), (b"w", b""), (b"w", b"")])), "repeated"),
        (tables.table(tables.block([(b"w", b"")])), "header is missing"),
    ],
    ids=range(7),
)
def test_absurd_tables(tmp_path, index, cause):
    (tmp_path / "model.index").write_bytes(index)
    refuses(tmp_path, rf"model\.index.*{cause}")


@pytest.mark.parametrize(("limit", "value"), [("MAX_TENSORS", 100), ("MAX_INDEX_BYTES", 270_000)])
def test_limits_on_the_index(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    refuses(RECORDED / "many_blocks", f"over the limit of {value:,}")


def test_a_newer_format_is_refused(tmp_path):
    refuses(write_index(tmp_path / "model", {}, version={"min_consumer": 2}), "Upgrade")


def test_a_name_cannot_drive_the_terminal_through_an_error(tmp_path):
    with pytest.raises(CheckpointError) as caught:
        dict(open_checkpoint(write_index(tmp_path / "m", {b"\x1b[2J\xff": entry([1], size=4)})))
    assert str(caught.value).isprintable()


def test_hdf5_never_reads_another_file(tmp_path):
    other, raw = str(tmp_path / "other.h5"), tmp_path / "raw"
    raw.write_bytes(bytes(8))
    with h5py.File(other, "w") as file:
        file["group/private"] = [1.0]
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file["w"] = [2.0]
        file["link"] = h5py.ExternalLink(other, "group")
        file["soft"] = h5py.SoftLink("/link/private")
        file.create_group("loop")["back"] = file["/"]
        file.create_dataset("storage", (1,), "f8", external=[(str(raw), 0, 8)])
        layout = h5py.VirtualLayout((1,), "f8")
        layout[:] = h5py.VirtualSource(other, "group/private", (1,))
        file.create_virtual_dataset("virtual", layout)
    with open_checkpoint(tmp_path / "model.h5") as checkpoint:
        assert list(checkpoint) == ["link", "storage", "virtual", "w"]
        assert checkpoint["w"] == 2
        for name in ("link", "storage", "virtual"):
            with pytest.raises(CheckpointError, match=f"'{name}'.*external"):
                checkpoint[name]


@pytest.mark.parametrize("chunks", [None, (1024,)])
def test_an_hdf5_dataset_that_was_never_written(tmp_path, chunks):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("w", (2**40,), "f4", chunks=chunks)
    refuses(tmp_path, "'w'.*do not fill")


def test_an_hdf5_weight_that_is_listed_but_gone(tmp_path):
    folder = copy_of("keras2_model", tmp_path)
    with h5py.File(folder / "model.h5", "a") as file:
        del file["model_weights/head/head/bias:0"]
    refuses(folder, "head/bias:0.*not there")


@pytest.mark.parametrize(
    ("offset", "patch"),
    [(-101, b"\xff"), (16, bytes(16))],
    ids=["a text claims to be 4 GB long", "a heap object of no size"],
)
def test_hdf5_that_would_make_the_library_swell_or_loop(tmp_path, monkeypatch, offset, patch):
    monkeypatch.setattr(limits, "MAX_HDF5_SECONDS", 0.5)
    file = copy_of("keras2_model", tmp_path) / "model.h5"
    data = file.read_bytes()
    at = data.index(b"GCOL") + offset  # the heap that holds attributes' texts
    file.write_bytes(data[:at] + patch + data[at + len(patch) :])
    refuses(file, r"model\.h5.*(not valid HDF5|crash or hang)")


def test_decompression_bombs(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "FREE_BYTES", 2**20)
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("w", data=np.zeros(2**19), chunks=(2**19,), compression="gzip")
    refuses(tmp_path / "model.h5", "'w'.*would expand")
    with zipfile.ZipFile(tmp_path / "model.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.weights.h5", bytes(2**22))
    refuses(tmp_path / "model.keras", "would expand")


def test_a_flipped_bit_in_a_keras_archive(tmp_path):
    file = copy_of("keras3_archive", tmp_path) / "model.keras"
    flip(file, file.stat().st_size - 1000)
    refuses(file, r"model\.keras.*CRC")
