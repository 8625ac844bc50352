"""One run writes to a model directory, and any number read."""

import multiprocessing
import os
import shutil
import time

import pytest
import torch

import torchport
from tests.helpers.callbacks import AtStep
from tests.helpers.processes import in_child, run_in_child
from tests.helpers.trainers import make_trainer
from tests.runtime.toy import Toy, numbered
from torchport.runtime import Checkpointer
from torchport.runtime.checkpointing import lock
from torchport.runtime.checkpointing.files import list_checkpoints
from torchport_compat.files import write_text
from torchport_compat.paths import as_path


@pytest.fixture(params=["disk", "bucket"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.2)
    return tmp_path if request.param == "disk" else request.getfixturevalue("bucket") + "/run"


def estimator(folder, **settings):
    return torchport.Estimator(Toy(), folder, settings)


def test_a_second_is_refused_until_the_first_is_killed(folder):
    is_training = multiprocessing.get_context("fork").Event()
    pause = AtStep(3, lambda *_: (is_training.set(), time.sleep(120)))
    first = in_child(lambda: estimator(folder, save_checkpoints_steps=2).train(numbered, [pause]))
    try:
        assert is_training.wait(60)
        with pytest.raises(lock.FolderInUseError, match=f"process {first.pid} on"):
            estimator(folder).train(numbered)
        assert estimator(folder).evaluate(numbered)["global_step"] == 2
    finally:
        first.kill()
        first.join()
    assert estimator(folder).train(numbered, steps=1).module.global_step == 3


def test_a_second_in_the_same_process_is_refused_too(tmp_path):
    def start_second(*_):
        with pytest.raises(lock.FolderInUseError):
            estimator(tmp_path).train(numbered)
        with pytest.raises(lock.FolderInUseError):
            make_trainer(Checkpointer(tmp_path), max_steps=1).fit(Toy(), numbered())

    estimator(tmp_path).train(numbered, [AtStep(2, start_second)], steps=3)
    assert list(list_checkpoints(tmp_path)) == [3]
    assert not list(tmp_path.glob(".*"))


def test_a_hook_that_copies_the_folder_keeps_the_lock(tmp_path):
    def start_second():
        with pytest.raises(lock.FolderInUseError), lock.sole_writer(tmp_path / "run", "torchport"):
            pass

    with lock.sole_writer(tmp_path / "run", "torchport"):
        shutil.copytree(tmp_path / "run", tmp_path / "best")
        run_in_child(start_second)


def test_a_worker_that_outlives_its_run_holds_no_lock(tmp_path):
    context = multiprocessing.get_context("fork")
    is_forked, may_end = context.Event(), context.Event()

    def die_with_a_worker():
        with lock.sole_writer(tmp_path, "torchport"):
            if not os.fork():
                is_forked.set()
                may_end.wait(60)
            os._exit(0)

    run_in_child(die_with_a_worker)
    assert is_forked.wait(60)
    with lock.sole_writer(tmp_path, "torchport"):
        may_end.set()


def lease_of_another_machine(folder):
    write_text(f"{folder}/.torchport.lock", f"process 1 on other\n0-1\nx\n{int(time.time())}")


def test_a_lease_that_is_not_renewed_expires(bucket, monkeypatch):
    monkeypatch.setattr(lock, "EXPIRY_SECONDS", 1.5)
    lease_of_another_machine(bucket)
    assert estimator(bucket).train(numbered, steps=1).latest_checkpoint()


def test_a_run_that_has_lost_its_lease_saves_no_more(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 600)
    taken = AtStep(3, lambda *_: lease_of_another_machine(bucket))
    with pytest.raises(lock.FolderInUseError, match="on other"):
        estimator(bucket, save_checkpoints_steps=2).train(numbered, [taken])
    assert list(list_checkpoints(bucket)) == [2]


def test_nor_does_it_once_the_other_run_has_ended(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 600)
    ended = AtStep(3, lambda *_: as_path(f"{bucket}/.torchport.lock").unlink())
    with pytest.raises(lock.FolderInUseError, match="ended since"):
        estimator(bucket, save_checkpoints_steps=2).train(numbered, [ended])
    assert list(list_checkpoints(bucket)) == [2]


def test_an_evaluator_keeps_up_with_a_trainer_that_deletes_each_checkpoint(folder):
    settings = {"save_checkpoints_steps": 1, "keep_checkpoint_max": 1}
    estimator(folder, **settings).train(numbered, steps=1)
    trainer = in_child(lambda: estimator(folder, **settings).train(numbered, steps=10**6))
    try:
        steps, evaluator = set(), estimator(folder)
        while len(steps) < 12 and trainer.is_alive():
            steps.add(evaluator.evaluate(numbered)["global_step"])
        assert trainer.is_alive()
    finally:
        trainer.kill()
        trainer.join()


def test_a_checkpoint_that_goes_as_it_is_chosen_gives_way_to_its_successor(tmp_path, monkeypatch):
    from torchport.runtime.checkpointing import files

    trainer = estimator(tmp_path, keep_checkpoint_max=1).train(numbered, steps=1)
    opening = files.local_file

    def replaced_first(path):
        monkeypatch.setattr(files, "local_file", opening)
        trainer.train(numbered, steps=1)
        return opening(path)

    monkeypatch.setattr(files, "local_file", replaced_first)
    assert torch.equal(
        files.read_checkpoint(tmp_path)["state_dict"]["net.0.bias"], trainer.module.net[0].bias
    )
