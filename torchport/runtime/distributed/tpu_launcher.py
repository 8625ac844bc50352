"""One process per TPU chip for the length of a call, while the caller waits.

Lightning's launcher pickles the module, the input and the hooks, and brings back only weights.
Forked processes need no pickling. The caller is not one of them: a process that has opened the
TPU keeps it, and could start no others for the next call.
"""

import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from lightning.pytorch import Callback
from lightning.pytorch.utilities import rank_zero_only
from torch import multiprocessing

from torchport._tpu import count_chips
from torchport.runtime.distributed.fork_launcher import release_thread_pool
from torchport.runtime.xla import devices as xla
from torchport.runtime.xla.plugins import ReplicaStrategy
from torchport_compat.errors import ConfigError, TorchportError
from torchport_compat.signals import STOP_SIGNALS, StopRequest, leave
from torchport_compat.torch_utils.trees import leaves

T = TypeVar("T")


def call_in_processes(function: Callable[[], T]) -> T:
    """Call `function` on every chip, and return what this machine's first process returned."""
    xla.require_xla()
    if xla.has_started():
        raise ConfigError(
            "This process has used XLA itself, so it cannot start a process for each chip. Start "
            "a new one, and leave XLA tensors to the training run."
        )
    processes = count_chips() if xla.uses_tpu() else 1
    threads = max(1, torch.get_num_threads() // processes) if release_thread_pool() else 1
    with tempfile.TemporaryDirectory(prefix="torchport-xla-") as name:
        folder = Path(name)
        arguments = (processes, threads, function, folder)
        started = multiprocessing.start_processes(
            _run_replica, arguments, processes, join=False, start_method="fork"
        )
        request = StopRequest()
        try:
            with request.deferring(lambda: _ask_to_stop(started.pids())):
                while not started.join():  # which ends the others once one has failed
                    pass
        except multiprocessing.ProcessRaisedException as error:
            own = folder / f"{error.error_index}.error"
            if own.exists():
                kind, message = pickle.loads(own.read_bytes())
                raise kind.__new__(kind, message) from None  # __init__ may word it again
            raise TorchportError(f"Rank {error.error_index} failed:{error.msg}") from None
        except multiprocessing.ProcessExitedException as error:
            if request.number or error.exit_code - 128 in STOP_SIGNALS:  # it has saved
                leave(request.number or error.exit_code - 128)
            raise TorchportError(
                f"A TPU {error.msg}. Run again to resume from the last checkpoint."
            ) from None
        finally:
            for process in started.processes:
                process.kill()
        if request.number:
            leave(request.number)
        # On a pod, only the caller on the host of rank 0 may write files from now on.
        rank_zero_only.rank = min(int(file.stem) for file in folder.glob("*.rank"))  # type: ignore[attr-defined]
        result: T = pickle.loads((folder / "result").read_bytes())
    return result


def call_with_hooks(function: Callable[[], T], hooks: list[Callback]) -> T:
    """`call_in_processes`, bringing back what the hooks have noted, such as a history of losses."""
    result, notes = call_in_processes(lambda: (function(), [_notes_of(hook) for hook in hooks]))
    for hook, own in zip(hooks, notes, strict=True):
        vars(hook).update(own)
    return result


def _notes_of(hook: Callback) -> dict[str, Any]:
    """The attributes that are numbers, text and arrays, in any nesting that can be pickled."""
    notes = {}
    for name, value in vars(hook).items():
        if all(isinstance(leaf, int | float | str | np.ndarray | None) for leaf in leaves(value)):
            with suppress(pickle.PicklingError, AttributeError):
                notes[name] = pickle.loads(pickle.dumps(value))
    return notes


def _run_replica(
    local_rank: int, processes: int, threads: int, function: Callable[[], object], folder: Path
) -> None:
    torch.set_num_threads(threads)
    rank = xla.join_replicas(local_rank, processes)
    ReplicaStrategy.is_inside_replica = True
    rank_zero_only.rank = rank  # type: ignore[attr-defined]
    (folder / f"{rank}.rank").touch()
    try:
        result = function()
    except TorchportError as error:
        (folder / f"{local_rank}.error").write_bytes(pickle.dumps((type(error), str(error))))
        raise
    if local_rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))
    xla.gather_replicas(None)  # a process that left early would take its chip from the others


def _ask_to_stop(pids: list[int]) -> None:
    """Always by SIGTERM: a Ctrl-C may have reached them already, and a second would not save."""
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
