"""A signal to stop finishes the step and saves, whoever else gets it."""

import multiprocessing
import os
import pty
import signal
import sys
import time

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

import torchport
from tests.helpers.callbacks import AtStep
from tests.helpers.processes import in_child
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Toy, data
from torchport.cli import main
from torchport.demo import copy_run
from torchport.runtime import Checkpointer
from torchport.runtime.checkpointing.files import list_checkpoints

SIGNALS = [signal.SIGINT, signal.SIGHUP, signal.SIGTERM]


def during(step, action):
    return AtStep(step, lambda *_: action(), before=True, rank=0)


def train(folder, hooks=(), max_steps=12, workers=0, **settings):
    loader = DataLoader(
        TensorDataset(*data(64)),
        2,
        shuffle=True,
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )
    run = torchport.Estimator(Toy(dropout=0.2), folder, {"seed": 0, **settings})
    return run.train(loader, hooks, max_steps=max_steps).module


def job(work):
    """Run `work` as a shell would: in a process group of its own, with the usual handlers."""

    def run():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        try:
            work()
        except KeyboardInterrupt:
            sys.exit(130)

    return in_child(run)


def status_of(process):
    process.join()
    return process.exitcode


@pytest.mark.parametrize(("workers", "devices"), [(2, 1), (1, 2)])
@pytest.mark.parametrize("number", SIGNALS)
def test_the_whole_group_is_signalled(number, workers, devices, tmp_path):
    events = multiprocessing.get_context("fork")
    has_arrived, is_sent = events.Event(), events.Event()
    wait = during(3, lambda: (has_arrived.set(), is_sent.wait(), time.sleep(0.3)))
    settings = {"workers": workers, "devices": devices, "accumulate_grad_batches": 6 // devices}
    process = job(lambda: train(tmp_path, [wait], 5, **settings))
    assert has_arrived.wait(60)
    os.killpg(process.pid, number)
    is_sent.set()

    assert status_of(process) == 128 + number
    assert list(list_checkpoints(tmp_path)) == [3]
    assert_same_weights(train(tmp_path, (), 5, **settings), train(None, (), 5, **settings))


def test_a_job_that_signals_its_own_group_under_a_stock_trainer(tmp_path):
    stop = during(2, lambda: (os.killpg(0, signal.SIGTERM), time.sleep(0.3)))
    loader = DataLoader(TensorDataset(*data(64)), 2, num_workers=1, multiprocessing_context="fork")
    trainer = make_trainer(stop, Checkpointer(tmp_path), max_steps=9, accumulate_grad_batches=5)
    assert status_of(job(lambda: trainer.fit(Toy(), loader))) == 143
    assert list(list_checkpoints(tmp_path)) == [2]


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_during_a_save(number, tmp_path):
    hook = LambdaCallback(on_save_checkpoint=lambda *_: signal.raise_signal(number))
    process = job(lambda: train(tmp_path, [hook], max_steps=4, save_checkpoints_steps=4))
    assert status_of(process) == 128 + number
    assert list(list_checkpoints(tmp_path)) == [4]
    assert not list(tmp_path.glob(".*"))


def test_a_second_ctrl_c_leaves_at_once(tmp_path):
    twice = during(6, lambda: [signal.raise_signal(signal.SIGINT) for _ in range(2)])
    assert status_of(job(lambda: train(tmp_path, [twice], save_checkpoints_steps=4))) == 130
    assert list(list_checkpoints(tmp_path)) == [4]


def test_without_a_folder_ctrl_c_leaves_a_whole_step_in_the_module():
    def work():
        run = torchport.Estimator(Toy())
        with pytest.raises(KeyboardInterrupt):
            run.train([data()], [during(3, lambda: signal.raise_signal(signal.SIGINT))], steps=9)
        assert_same_weights(run.module, torchport.Estimator(Toy()).train([data()], steps=3).module)

    assert status_of(job(work)) == 0


def test_nohup_is_respected(tmp_path):
    def work():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        train(tmp_path, [during(3, lambda: signal.raise_signal(signal.SIGHUP))])

    assert status_of(job(work)) == 0


def test_a_terminal_that_closes_under_the_progress_bar(tmp_path):
    def work():
        master, slave = pty.openpty()
        os.dup2(os.open(os.ttyname(slave), os.O_RDWR), 2)  # which makes it the job's terminal
        with open(2, "w") as sys.stderr:
            train(tmp_path, [during(3, lambda: (os.close(master), time.sleep(0.3)))])

    status_of(job(work))
    assert list(list_checkpoints(tmp_path)) == [3]


def test_a_pool_that_a_hook_starts_can_still_be_ended(tmp_path):
    def use_pool():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(abs, [-1]) == 1

    assert train(tmp_path, [during(2, use_pool)]).global_step == 12


@pytest.mark.parametrize("number", [*SIGNALS, signal.SIGKILL])
def test_a_command_leaves_no_partial_file(number, tmp_path):
    command = ["convert", str(copy_run(tmp_path / "run")), "-o", str(tmp_path / "a.safetensors")]

    def interrupted():
        os.posix_fallocate = lambda *_: signal.raise_signal(number)
        sys.exit(main(command))

    assert status_of(job(interrupted)) in (128 + number, -signal.SIGKILL)
    assert len(list(tmp_path.glob(".*"))) == (number == signal.SIGKILL)
    assert main(command) == 0
    assert not list(tmp_path.glob(".*"))
