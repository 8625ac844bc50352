"""The recorder finds a model however it is named. That part needs no TensorFlow."""

import shutil
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.migrate.recordings import recording
from torchport.migrate.record_outputs import as_keras_file, find_model, read_keras


@pytest.mark.parametrize("form", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_under_the_home_folder_stands_for_its_model(form, tmp_path, monkeypatch):
    for key in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(key, str(tmp_path))
    run = shutil.copytree(recording("regularized"), tmp_path / "a/b", copy_function=shutil.copyfile)
    archive = Path(shutil.make_archive(str(tmp_path / "run"), form, tmp_path, "a"))
    found = Path(find_model(f"~/{archive.name}", str(tmp_path)))
    assert found != run
    assert (found / "model.meta").read_bytes() == (run / "model.meta").read_bytes()


def test_one_of_several_models_is_named_as_in_a_folder(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "both.zip", "w") as archive:
        for name in ("a/model.h5", "b/export/9/saved_model.pb", "b/export/10/saved_model.pb"):
            archive.writestr(name, name)
    with pytest.raises(SystemExit, match=r"several models. Give one: .*both.zip.a.model.h5"):
        find_model(str(path), str(tmp_path))
    assert Path(find_model(f"{path}/b", str(tmp_path))).name == "10"


def test_what_cannot_be_read_says_what_to_do(tmp_path):
    with pytest.raises(SystemExit, match="Copy memory://run here"):
        find_model("memory://run", str(tmp_path))
    with zipfile.ZipFile(path := tmp_path / "odd.zip", "w") as archive:
        archive.writestr("../model.h5", "")
    with pytest.raises(SystemExit, match="outside the archive"):
        find_model(str(path), str(tmp_path))
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(SystemExit, match="Cannot unpack"):
        find_model(str(path), str(tmp_path))


def test_keras_gets_the_ending_that_it_needs(tmp_path):
    renamed = shutil.copyfile(recording("nested-2-h5") / "model.h5", tmp_path / "weights.001")
    assert as_keras_file(str(renamed), str(tmp_path)).endswith(".h5")
    shutil.unpack_archive(recording("nested-3-keras") / "model.keras", tmp_path / "open", "zip")
    packed = as_keras_file(find_model(str(tmp_path / "open"), str(tmp_path)), str(tmp_path))
    with zipfile.ZipFile(packed) as archive:
        assert archive.read("config.json") == (tmp_path / "open/config.json").read_bytes()


@pytest.mark.parametrize(
    ("file", "has_keras_2", "reader", "warns"),
    [
        ("nested-2-h5/model.h5", True, 2, False),
        ("nested-2-h5/model.h5", False, 3, True),
        ("nested-3-keras/model.keras", True, 3, False),
    ],
)
def test_a_file_is_read_by_the_keras_that_wrote_it(
    file, has_keras_2, reader, warns, monkeypatch, capsys
):
    def keras(major, **more):
        return SimpleNamespace(models=SimpleNamespace(load_model=lambda *_, **__: major), **more)

    monkeypatch.setitem(sys.modules, "tf_keras", keras(2) if has_keras_2 else None)
    folder, name = file.split("/")
    tensorflow = SimpleNamespace(keras=keras(3, ops=None))
    assert read_keras(tensorflow, str(recording(folder) / name)) == reader
    assert ("Install tf-keras" in capsys.readouterr().err) == warns
