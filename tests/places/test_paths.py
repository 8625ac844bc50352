"""Every kind of file is read and written under `~` and behind URLs."""

import ast
import os
import sys
from pathlib import Path

import fsspec
import numpy as np
import onnxruntime
import pytest
import safetensors.numpy
import torch

import torchport
from tests.compat.checkpoint.samples import write_bundle
from tests.contract.entry import STEPS, all_entries
from tests.helpers.processes import run_in_child
from tests.helpers.weights import assert_same_weights, weights
from torchport import data
from torchport.demo import DigitsNet, copy_run, load_digits
from torchport_compat import open_checkpoint
from torchport_compat.errors import ConfigError, StoreError, TorchportError
from torchport_compat.files import atomic_path, read_text, write_text
from torchport_compat.paths import as_path, local_file, matching_files
from torchport_compat.recipes import load_recipe

MODEL = ["--model", "torchport.demo:DigitsNet", "--input-shape", "1,1,8,8"]


def digits_estimator(model_dir):
    module = torchport.ClassificationEstimatorModule(
        DigitsNet(),
        optimizer="MomentumOptimizer",
        optimizer_params={"learning_rate": 0.05, "momentum": 0.9},
    )
    return torchport.Estimator(module, model_dir, {"save_summary_steps": 1, "seed": 0})


def digits():
    x, y = load_digits()
    return torchport.array_input_fn(x[:100, None], y[:100], batch_size=50)


def test_a_tensorflow_run_carries_on_there(place, tmp_path):
    expected = digits_estimator(copy_run(tmp_path / "local")).train(digits(), steps=4)
    copy_run(f"{place}/run")
    digits_estimator(f"{place}/run").train(digits(), steps=2)
    resumed = digits_estimator(f"{place}/run").train(digits(), steps=2)

    assert_same_weights(weights(resumed.module), weights(expected.module))
    assert resumed.latest_checkpoint() == as_path(f"{place}/run/torchport-124.ckpt")
    assert digits_estimator(f"{place}/run").evaluate(digits()) == expected.evaluate(digits())
    for events, count in [("events.*", 2), ("eval/events.*", 1)]:
        files = matching_files(f"{place}/run/{events}.{os.getpid()}.*")
        assert len(files) == count
        assert all(len(list(data.TFRecordDataset(file))) > 1 for file in files)
    assert not matching_files(f"{place}/run/.*")


@pytest.mark.parametrize("entry", all_entries(), ids=lambda entry: entry.name)
def test_every_front_end_resumes_in_a_bucket(entry, bucket):
    def train(folder, step):
        run = entry.open(folder, dropout=0.2, keep_checkpoint_max=1)
        run.train(entry.loader(shuffle=True), max_steps=step)
        return weights(run.module)

    train(f"{bucket}/run", 6)
    assert_same_weights(train(f"{bucket}/run", STEPS), train(None, STEPS))


def test_two_processes_train_into_a_bucket(bucket):
    entry = all_entries()[-1]
    for step in (3, 6):
        entry.open(f"{bucket}/run", devices=2).train(entry.loader(), max_steps=step)
    whole = entry.open(devices=2).train(entry.loader(), max_steps=6)
    resumed = entry.open(f"{bucket}/run")
    assert resumed.evaluate(entry.loader())["global_step"] == 6
    assert_same_weights(weights(resumed.module), weights(whole.module))


def test_the_commands_read_and_write_there(place, cli, tmp_path):
    run = f"{place}/run"
    copy_run(run)
    write_text(f"{place}/map.yaml", "ignore: []\n")
    commands = [
        ["inspect", f"{run}/model.ckpt-120", "--stats"],
        ["convert", run, "-o", f"{place}/stored.safetensors"],
        ["convert", run, "-o", f"{place}/a.safetensors", "--map", f"{place}/map.yaml", *MODEL],
        ["export", f"{place}/a.safetensors", "-o", f"{place}/a.onnx", *MODEL],
        ["recipe", "convert", f"{run}/recipe.yaml", "-o", f"{place}/native.yaml"],
        ["translate", run, "-o", f"{place}/port"],
    ]
    for command in commands:
        status, _, errors = cli(*command)
        assert status == 0, errors

    stored = safetensors.numpy.load(as_path(f"{place}/stored.safetensors").read_bytes())
    np.testing.assert_equal(stored, dict(open_checkpoint(copy_run(tmp_path / "local"))))
    onnxruntime.InferenceSession(as_path(f"{place}/a.onnx").read_bytes())
    assert load_recipe(f"{place}/native.yaml").pruners
    assert "nn.Module" in read_text(f"{place}/port/model.py")
    assert "exists" in cli(*commands[1])[2]


def test_records_are_written_and_matched_there(place):
    for shard in range(2):
        data.write_tfrecords(f"{place}/sets/a/train-{shard}", [b"%d" % shard] * 3)
    for pattern in ("sets/a/train-*", "sets/*/train-?", "**/train-*"):
        assert list(data.TFRecordDataset(f"{place}/{pattern}")) == [b"0"] * 3 + [b"1"] * 3


def test_every_recorded_format_reads_the_same_from_a_bucket(bucket, fixtures):
    fsspec.filesystem("s3").put(str(fixtures / "checkpoints"), f"{bucket}/all", recursive=True)
    formats = set()
    for path in sorted((fixtures / "checkpoints").iterdir()):
        try:
            local = open_checkpoint(path)
        except TorchportError:
            continue
        if local.format not in formats:
            formats.add(local.format)
            remote = open_checkpoint(f"{bucket}/all/{path.name}")
            names = [name for name in local if local.info(name).readable]
            np.testing.assert_equal([remote[n] for n in names], [local[n] for n in names])
    assert formats == {"bundle", "v1", "savedmodel", "hdf5", "keras"}


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of the pieces that the S3 client has fetched."""
    import s3fs.core

    sizes, fetch = [], s3fs.core._fetch_range

    def counting(*args, **kwargs):
        sizes.append(len(piece := fetch(*args, **kwargs)))
        return piece

    monkeypatch.setattr(s3fs.core, "_fetch_range", counting)
    return sizes


def test_listing_leaves_the_data_in_the_bucket_and_converting_takes_it_in_pieces(
    bucket, cli, fetched, tmp_path
):
    big = np.arange(20 * 2**20, dtype=np.float32)
    write_bundle(tmp_path / "model", {"big": big, "global_step": np.array(7)})
    fsspec.filesystem("s3").put(f"{tmp_path}/model*", f"{bucket}/run/")

    assert "big" in cli("inspect", f"{bucket}/run")[1]
    assert 0 < sum(fetched) < 2**15
    assert cli("convert", f"{bucket}/run", "-o", tmp_path / "a.safetensors")[0] == 0
    assert max(fetched) <= 32 * 2**20 < big.nbytes <= sum(fetched) < 1.01 * big.nbytes
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "a.safetensors")["big"], big)


def test_a_failed_write_leaves_what_was_there(place):
    write_text(f"{place}/a", "before")

    def fail():
        with atomic_path(f"{place}/a") as partial:
            partial.write_text("half")
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert read_text(f"{place}/a") == "before"
    assert [path.name for path in as_path(place).iterdir()] == ["a"]


@pytest.mark.slow
def test_a_store_that_drops_out_loses_no_checkpoint(bucket, minio):
    class CutOff(torchport.runtime.StepCallback):
        def on_step_end(self, trainer, module, step):
            if step == 5:
                minio.stop()

    entry, folder = all_entries()[-1], f"{bucket}/run"
    try:
        with pytest.raises(StoreError, match=f"{folder}.*run again"):
            entry.open(folder, save_checkpoints_steps=2).train(entry.loader(), [CutOff()], 20)
        with pytest.raises(StoreError):  # and is not taken for an empty folder
            entry.open(folder).evaluate(entry.loader())
    finally:
        minio.start()
    assert entry.open(folder).latest_checkpoint().name == "torchport-4.ckpt"
    resumed = entry.open(folder).train(entry.loader(), max_steps=8)
    whole = entry.open().train(entry.loader(), max_steps=8)
    assert_same_weights(weights(resumed.module), weights(whole.module))


def test_a_wrong_bucket_stops_training_at_once_and_is_not_made(bucket):
    estimator = digits_estimator(f"{bucket}-typo/run")
    with pytest.raises(StoreError, match="bucket does not exist"):
        estimator.train(digits(), steps=1)
    assert estimator.module.global_step == 0
    assert not as_path(f"{bucket}-typo").exists()


@pytest.mark.parametrize("name", ["model.ckpt-120", "model.ckpt", "torchport-121"])
def test_a_prefix_is_no_model_dir(name, place):
    copy_run(f"{place}/run")
    digits_estimator(f"{place}/run").train(digits(), steps=1)
    with pytest.raises(ConfigError, match="a checkpoint's prefix"):
        digits_estimator(f"{place}/run/{name}")


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)  # so that no request is ever made
    with pytest.raises(ConfigError, match=r"pip install 'torchport\[gcs\]'"):
        digits_estimator("gs://bucket/run")
    with pytest.raises(ConfigError, match="Check the URL"):
        open_checkpoint("s33://bucket/run")


def test_a_url_is_never_taken_for_a_local_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert str(as_path(Path("memory://a/b"))) == "memory://a/b"
    assert as_path(Path(tmp_path.as_uri())) == tmp_path
    assert as_path(as_path("./~/run")) == tmp_path / "~" / "run"
    with pytest.raises(TorchportError, match="not a local file"):
        torch.save({}, as_path("memory://a/b"))
    write_text("memory://copied/b", "text")
    with local_file("memory://copied/b") as copy:
        assert copy.read_text() == "text"


def test_no_other_module_makes_a_path_of_a_users_text():
    root = Path(torchport.__file__).parents[1]
    found = []
    for file in [*root.glob("torchport/**/*.py"), *root.glob("compat/**/*.py")]:
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "Path":
                used = {each.id for each in ast.walk(node.args[0]) if isinstance(each, ast.Name)}
                if used & {"path", "output", "args", "model_dir", "root"}:
                    found.append(f"{file.name}:{node.lineno}")
            elif isinstance(node, ast.keyword) and ast.unparse(node) == "type=Path":
                found.append(f"{file.name}:{node.lineno}")
    assert not found, "use as_path"


def test_errors_name_the_users_path(tmp_path):
    (tmp_path / "file").touch()
    for target in (tmp_path / "file" / "a", tmp_path / ("long" * 100), Path("/proc/a")):
        with pytest.raises(StoreError) as error:
            write_text(target, "")
        assert str(error.value).startswith(f"Cannot write {target}: ")
        assert "partial" not in str(error.value)


def test_an_upload_that_is_interrupted_leaves_no_partial_file(monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(fsspec.get_filesystem_class("memory"), "mv", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_text(f"memory://{tmp_path.name}/a", "words")
    assert not list(as_path(f"memory://{tmp_path.name}").iterdir())


def test_what_may_not_be_read_is_named_and_not_taken_for_empty(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    Path("run").mkdir(0)
    Path("run.zip").touch(0)
    estimator = digits_estimator("run")

    def as_a_stranger():
        if not os.geteuid():
            os.seteuid(65534)
        for call in [
            estimator.latest_checkpoint,
            lambda: estimator.module.load_from_checkpoint("run"),
            lambda: torchport.Estimator(estimator.module, "run/inner").latest_checkpoint(),
            lambda: open_checkpoint("run.zip"),
        ]:
            with pytest.raises(TorchportError, match=r"Cannot read run.*: Permission denied"):
                call()

    run_in_child(as_a_stranger)
