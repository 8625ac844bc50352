"""Two machines under torchrun, with one disk or with two."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch

import torchport
from tests.helpers.processes import run_in_child
from tests.runtime.torchrun_run import train
from tests.runtime.toy import Toy, data, numbered
from torchport.runtime.checkpointing.files import list_checkpoints
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport_compat.errors import CheckpointError


def run_nodes(folders, max_steps, dies_at=0):
    """Each node's exit status and standard error. A node trains in `run`, under its folder."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ["-m", "tests.runtime.torchrun_run"]
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={rank}", *script, str(max_steps), str(dies_at)],
            cwd=folder,
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, folder in enumerate(folders)
    ]
    try:
        errors = [node.communicate(timeout=400)[1] for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    return [node.returncode for node in nodes], errors


def assert_as_unbroken(folders, steps):
    expected = train(None, steps, devices=2).state_dict()
    for rank, folder in enumerate(folders):
        torch.testing.assert_close(torch.load(folder / f"{rank}.pt"), expected, rtol=0, atol=0)


@pytest.mark.slow
def test_with_a_shared_disk_a_killed_node_costs_nothing_but_steps(tmp_path):
    folders = [tmp_path] * 2
    statuses, _ = run_nodes(folders, 9, dies_at=5)
    assert all(statuses)
    assert max(list_checkpoints(tmp_path / "run")) == 4
    assert run_nodes(folders, 9)[0] == [0, 0]
    assert_as_unbroken(folders, 9)


@pytest.mark.slow
def test_with_separate_disks_a_restart_is_refused_until_the_checkpoint_is_copied(tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    train(folders[0] / "run", 4, devices=2)
    folders[1].mkdir()
    statuses, errors = run_nodes(folders, 9)
    assert all(statuses)
    assert all("Rank 0 starts from step 4, and rank 1 from step 0" in text for text in errors)
    shutil.copytree(*(folder / "run" for folder in folders))
    assert run_nodes(folders, 9)[0] == [0, 0]
    assert_as_unbroken(folders, 9)


def test_two_runs_at_the_same_step_are_told_apart(tmp_path):
    for rank in range(2):
        torchport.Estimator(Toy(), tmp_path / str(rank), {"seed": 0}).train(
            [data(seed=rank)], steps=2
        )
    with forked_ranks(2, threads=1):
        own = tmp_path / str(torch.distributed.get_rank())
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(own)
            with pytest.raises(CheckpointError, match="rank 1 from another run's step 2"):
                torchport.Estimator(Toy(), ".", {"devices": 2}).train(numbered)


@pytest.mark.slow
def test_forked_ranks_start_loader_workers_beside_a_fork_server():
    def work():
        multiprocessing.set_start_method("forkserver", force=True)
        loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(*data()), 4, num_workers=1
        )
        run = torchport.Estimator(Toy(), config={"devices": 2})
        for _ in range(2):
            run.train(loader, steps=1)
        assert run.module.global_step == 2

    if multiprocessing.get_start_method() == "forkserver":
        work()  # a child could not use this process's server
    else:
        run_in_child(work)
