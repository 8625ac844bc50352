"""Several CPU ranks for the length of one call, with the calling process as rank 0.

Forking needs no `if __name__ == "__main__"` guard and no pickling, works in notebooks, and leaves
the trained module and the hooks' state in the caller's hands.
"""

import ctypes
import gc
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import torch
import torch.distributed as dist

from torchport.runtime.distributed.links import linked, shared_memory
from torchport.runtime.xla import devices as xla
from torchport_compat.errors import TorchportError

_GRACE_SECONDS = 10
_OMP_PAUSE_HARD = 2


def can_fork() -> bool:
    """Whether this process can be copied: an accelerator's threads would not survive it."""
    has_accelerator = torch.cuda.is_available() or xla.has_started()
    return sys.platform == "linux" and not has_accelerator


@contextmanager
def forked_ranks(world: int, threads: int | None) -> Iterator[None]:
    """Run the block in `world` processes joined by gloo. Only the caller goes on after it."""
    own_threads, environment = torch.get_num_threads(), dict(os.environ)
    excepthook = sys.excepthook  # which joining a group wraps
    threads = (threads or max(1, own_threads // world)) if release_thread_pool() else 1
    sys.stdout.flush()
    sys.stderr.flush()
    rank, children, sockets = 0, list[int](), list[socket.socket]()
    memory = shared_memory()
    with tempfile.TemporaryDirectory(prefix="torchport-ranks-") as meeting_place, _frozen_heap():
        for next_rank in range(1, world):
            near, far = socket.socketpair()
            if pid := os.fork():
                children.append(pid)
                sockets.append(near)
                far.close()
            else:
                for link in (*sockets, near):
                    link.close()
                rank, sockets = next_rank, [far]
                warnings.simplefilter("ignore")  # rank 0 gives the same ones
                if multiprocessing.get_start_method() == "forkserver":  # which serves rank 0
                    multiprocessing.set_start_method("fork", force=True)
                break
        failure: BaseException | None = None
        try:
            with linked(rank, world, sockets, memory):
                _join(Path(meeting_place), rank, world, threads)
                yield
        except BaseException as error:
            failure = error
        if rank:
            _exit_child(Path(meeting_place), rank, failure)
        if dist.is_initialized():
            dist.destroy_process_group()
            gc.collect()  # ends the group's threads before anyone else forks
        statuses = _reap(children, patient=failure is None or isinstance(failure, SystemExit))
        torch.set_num_threads(own_threads)
        sys.excepthook = excepthook
        for name in os.environ.keys() - environment:
            del os.environ[name]
        os.environ.update(environment)
        _raise_first_cause(Path(meeting_place), failure, statuses)


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Keep what exists now from the garbage collector.

    A child that finalized an earlier call's gloo group would wait for threads that it lacks. And
    collecting the call's own garbage then takes milliseconds, where the whole heap takes 0.3 s.
    """
    was_frozen = gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()


def release_thread_pool() -> bool:
    """Stop OpenMP's threads. A forked copy of a live pool hangs in its first parallel region."""
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    return pause is not None and pause(_OMP_PAUSE_HARD) == 0


def _join(meeting_place: Path, rank: int, world: int, threads: int) -> None:
    torch.set_num_threads(threads)
    # LOCAL_RANK tells Lightning that the processes exist already.
    os.environ.update(LOCAL_RANK=str(rank), OMP_NUM_THREADS=str(threads))
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # torch 2.16's flight recorder warns in a child that its parent had another rank.
    os.environ.setdefault("TORCH_FR_BUFFER_SIZE", "0")
    store = dist.FileStore(str(meeting_place / "store"), world)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)


def _exit_child(meeting_place: Path, rank: int, failure: BaseException | None) -> NoReturn:
    try:
        if isinstance(failure, Exception) and not _is_lost_peer(failure):
            (meeting_place / f"{rank}.error").write_text(
                "".join(traceback.format_exception(failure))
            )
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(0 if failure is None else 1)


def _reap(children: list[int], *, patient: bool) -> list[int]:
    deadline = time.monotonic() + (_GRACE_SECONDS if patient else 0.5)
    statuses = []
    for pid in children:
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if time.monotonic() > deadline:
                os.kill(pid, signal.SIGKILL)
            time.sleep(0.005)
        statuses.append(os.waitstatus_to_exitcode(ended[1]))
    return statuses


def _raise_first_cause(
    meeting_place: Path, failure: BaseException | None, statuses: list[int]
) -> None:
    if failure is not None and not _is_lost_peer(failure):
        raise failure
    remedy = "Run again to resume from the last checkpoint."
    for report in sorted(meeting_place.glob("*.error")):
        raise TorchportError(f"Rank {report.stem} failed:\n{report.read_text()}{remedy}") from None
    for rank, status in sorted(enumerate(statuses, 1), key=lambda ended: ended[1]):
        if status:
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "exited early"
            raise TorchportError(f"Rank {rank} {how}. {remedy}") from failure
    if failure is not None:
        raise failure


def _is_lost_peer(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, RuntimeError) and ("by peer" in text or "Broken pipe" in text)
