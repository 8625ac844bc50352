"""Every way of naming a checkpoint."""

import pytest

from tests.compat.checkpoint.samples import RECORDED, copy_of, write_bundle
from torchport_compat import CheckpointError, open_checkpoint
from torchport_compat.checkpoint import holds_checkpoint

NAMES = {
    "training_state": [
        "checkpoint",
        "model.ckpt-10",
        "model.ckpt-10.index",
        "model.ckpt-10.meta",
        "model.ckpt-10.data-00000-of-00001",
    ],
    "partitioned_v2": ["model.ckpt-7.data-00003-of-00005"],
    "partitioned_v1": [
        "checkpoint",
        "model.ckpt-7",
        "model.ckpt-7-00002-of-00005",
        "model.ckpt-7-?????-of-00005",
    ],
    "saved_model": ["saved_model.pb", "variables", "variables/variables.index"],
}


@pytest.fixture
def run(tmp_path):
    return copy_of("training_state", tmp_path)


@pytest.mark.parametrize(("folder", "name"), [(f, n) for f in NAMES for n in NAMES[f]])
def test_each_name_opens_the_same_checkpoint(folder, name, monkeypatch):
    whole = open_checkpoint(RECORDED / folder)
    monkeypatch.chdir(RECORDED / folder)
    for path in (RECORDED / folder / name, name):
        found = open_checkpoint(path)
        assert (found.path.resolve(), found.format) == (whole.path.resolve(), whole.format)
        assert list(found) == list(whole)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "named",
    ["/home/a/run/", r"C:\\new\\run\\", "C:\\new\\", "../runs/", "./runs/a/", "gs://bucket/run/"],
)
def test_a_state_file_from_elsewhere_resolves_in_its_own_folder(run, named, encoding):
    text = f'model_checkpoint_path: "{named}model.ckpt-2"\r\n'
    (run / "checkpoint").write_bytes(text.encode(encoding))
    assert open_checkpoint(run).step == 2


def test_a_copied_run_is_not_read_from_where_it_was_written(run):
    original = RECORDED / "training_state/model.ckpt-2"
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{original}"')
    assert open_checkpoint(run).path == run / "model.ckpt-2"


def test_a_state_file_with_escapes_and_a_subfolder(tmp_path):
    (tmp_path / "best").mkdir()
    write_bundle(tmp_path / "best/modèle[1]", {"w": 1.0})
    (tmp_path / "checkpoint").write_text(r'model_checkpoint_path: "best/mod\303\250le[1]"')
    assert open_checkpoint(tmp_path)["w"] == 1


@pytest.mark.parametrize("state", ['model_checkpoint_path: "model.ckpt-99"', "", None])
def test_a_missing_step_or_an_ambiguity_lists_those_present(run, state):
    (run / "checkpoint").unlink() if state is None else (run / "checkpoint").write_text(state)
    for path in (run, run / "model.ckpt-99"):
        with pytest.raises(CheckpointError, match=r"model\.ckpt-2, model\.ckpt-10"):
            open_checkpoint(path)
    assert holds_checkpoint(run)


def test_one_checkpoint_opens_among_other_files(tmp_path):
    write_bundle(tmp_path / "checkpoint-1", {"w": 1.0})
    for name in ("._checkpoint-1.index", "search.index", "torchport-3.ckpt", "old.meta"):
        (tmp_path / name).write_bytes(b"PK\3\4 and more")
    assert open_checkpoint(tmp_path).path.name == "checkpoint-1"
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "checkpoint-1"')
    assert open_checkpoint(tmp_path / "checkpoint").path.name == "checkpoint-1"


def test_folders_without_a_run(tmp_path):
    for name in ("torchport-3.ckpt", "data.h5", "events.out.tfevents.1"):
        (tmp_path / name).write_bytes(b"PK\3\4")
    assert not holds_checkpoint(tmp_path)
    assert not holds_checkpoint(tmp_path / "absent")
    assert all(holds_checkpoint(RECORDED / name) for name in NAMES)


def test_a_folder_of_runs_lists_them(run):
    with pytest.raises(CheckpointError, match=r"one of these folders.*training_state"):
        open_checkpoint(run.parent)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent/model", "no checkpoint at"),
        ("x" * 5000, "no checkpoint at"),
        ("a\0b", "no checkpoint at"),
        ("notes.txt", "not a TensorFlow checkpoint"),
        ("frozen.pb", "is a graph"),
    ],
    ids=range(5),
)
def test_paths_that_are_no_checkpoint(tmp_path, name, cause):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "frozen.pb").write_bytes(b"\n\0")
    with pytest.raises(CheckpointError, match=cause):
        open_checkpoint(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        r'model_checkpoint_path: "C:\Users\new\x\model.ckpt-2"',
        "# model_checkpoint_path: \"model.ckpt-10\"\nmodel_checkpoint_path:'model.ckpt-2' # best",
        'model_checkpoint_path: "model.ckpt-2"\nall_model_checkpoint_paths: "model.ck',
        'all_model_checkpoint_paths: "model.ckpt-10"\nmodel_checkpoint_path: "é/model.ckpt-2"',
    ],
)
def test_a_state_file_that_was_edited_by_hand(run, text):
    (run / "checkpoint").write_text(text, encoding="utf-8")
    assert open_checkpoint(run).step == 2
