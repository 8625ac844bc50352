"""Downloads open as they are."""

import io
import shutil
import tarfile
import zipfile

import fsspec
import numpy as np
import pytest

from tests.contract.entry import all_entries
from torchport import data
from torchport.demo import copy_run
from torchport_compat import expansion, open_checkpoint
from torchport_compat.errors import CheckpointError, ConfigError, TorchportWarning
from torchport_compat.paths import as_path

MODEL = ["--model", "torchport.demo:DigitsNet", "--input-shape", "1,1,8,8"]


@pytest.fixture
def download(tmp_path):
    """A folder as people pack it: the run lies deep, among other things."""
    copy_run(tmp_path / "download" / "release" / "run")
    for name in ("release/README.md", "__MACOSX/release/run/._model.ckpt-120.index"):
        (file := tmp_path / "download" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("words")
    return tmp_path / "download"


def pack(folder, kind="gztar"):
    return shutil.make_archive(str(folder), kind, folder)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_stands_for_its_model(download, kind):
    archive, expected = pack(download, kind), dict(open_checkpoint(download / "release" / "run"))
    for name in (archive, f"{archive}/release/run", f"{archive}/release/run/model.ckpt-120"):
        checkpoint = open_checkpoint(name)
        np.testing.assert_equal(dict(checkpoint), expected)
        assert str(checkpoint.path) == f"{archive}/release/run/model.ckpt-120"


def test_an_archive_in_an_archive_and_a_second_download(download, tmp_path):
    (tmp_path / "outer").mkdir()
    shutil.move(pack(download), tmp_path / "outer" / "a.tgz")
    outer = shutil.move(pack(tmp_path / "outer", "zip"), tmp_path / "outer.zip.1")
    for name in (outer, f"{outer}/a.tgz", f"{outer}/a.tgz/release/run"):
        assert str(open_checkpoint(name).path) == f"{outer}/a.tgz/release/run/model.ckpt-120"


def test_every_command_takes_one(download, cli, tmp_path):
    archive = pack(download, "zip")
    for command in [
        ["inspect", archive],
        ["inspect", archive, "--graph"],
        ["convert", archive, "-o", tmp_path / "a.safetensors"],
        ["export", archive, "-o", tmp_path / "a.onnx", *MODEL],
        ["translate", archive, "-o", tmp_path / "port"],
        ["recipe", "convert", f"{archive}/release/run/recipe.yaml"],
    ]:
        status, _, errors = cli(*command)
        assert status == 0, errors


def test_one_in_a_bucket_opens_too(download, bucket):
    fsspec.filesystem("s3").put(pack(download), f"{bucket}/model.tar.gz")
    assert open_checkpoint(f"{bucket}/model.tar.gz").step == 120


def test_a_native_run_evaluates_from_one_and_does_not_train_there(tmp_path):
    entry = all_entries()[-1]
    trained = entry.open(tmp_path / "run").train(entry.loader(), max_steps=3)
    archived = entry.open(pack(tmp_path / "run", "zip"))
    with pytest.warns(TorchportWarning, match="No summaries"):
        assert archived.evaluate(entry.loader()) == trained.evaluate(entry.loader())
    with pytest.raises(ConfigError, match="Unpack it"):
        archived.train(entry.loader(), steps=1)


def test_records_read_from_one(tmp_path, cli):
    for shard in range(2):
        data.write_tfrecords(tmp_path / "set" / f"train-{shard}", [b"%d" % shard])
    archive = pack(tmp_path / "set")
    assert list(data.TFRecordDataset(f"{archive}/train-*")) == [b"0", b"1"]
    assert "2 records" in cli("inspect", archive)[1]


def test_several_models_are_listed(download):
    copy_run(download / "release" / "other")
    archive = pack(download)
    with pytest.raises(CheckpointError, match=f"{archive}/release/other, {archive}/release/run"):
        open_checkpoint(archive)


def test_errors_name_the_archive_and_not_its_scratch_folder(download):
    next(download.rglob("*.data-*")).write_bytes(b"")
    archive = pack(download)
    with pytest.raises(CheckpointError, match=f"from {archive}/release/run/model.ckpt-120.data"):
        dict(open_checkpoint(archive))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_a_cut_download_says_so(download, kind):
    archive = as_path(pack(download, kind))
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2 + 1])
    with pytest.raises(CheckpointError, match="Download it again"):
        open_checkpoint(archive)


def write_tar(path, *members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
            else:
                member.type, member.linkname = tarfile.SYMTYPE, str(content)
                archive.addfile(member)
    return path


def test_no_member_leaves_the_scratch_folder(tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "private").write_bytes(b"private")
    climbing = write_tar(tmp_path / "a.tar", ("../" * 9 + f"{outside}/new", b"x"))
    with pytest.raises(CheckpointError, match="outside the archive"):
        open_checkpoint(climbing)
    members = [(f"{outside}/new", b"x"), ("out", outside), ("out/new", b"y"), ("same", "out/new")]
    linking = write_tar(tmp_path / "b.tar", *members, ("private", outside / "private"))
    assert as_path(f"{linking}/same").read_bytes() == b"y"
    assert not as_path(f"{linking}/private").exists()
    assert [path.name for path in outside.iterdir()] == ["private"]


def test_unpacked_size_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(expansion, "FREE_BYTES", 2**20)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.index", bytes(2**22))
    with pytest.raises(CheckpointError, match="over the limit"):
        open_checkpoint(tmp_path / "a.zip")
