"""Running a C library on an untrusted file, where a crash or a hang cannot take us with it."""

import faulthandler
import gc
import os
import pickle
import signal
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn, TypeVar

from torchport_compat.checkpoint import limits
from torchport_compat.checkpoint.damage import Damage

Item = TypeVar("Item")

_STALLED_SECONDS = 300  # for a child that waits without computing


def isolated(items: Iterable[Item]) -> list[Item]:
    """Exhaust a generator in a child process, with bounded memory and bounded time for each item.

    Where there is no `fork`, as on Windows, it runs in this process.
    """
    if not hasattr(os, "fork"):
        return list(items)
    receiver, sender = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of threads; the child is timed
        child = os.fork()
    if not child:
        _serve(items, sender)
    os.close(sender)
    try:
        with open(receiver, "rb") as pipe:
            outcome: list[Item] | Exception = pickle.load(pipe)  # our child's words, not the file's
    except (EOFError, pickle.UnpicklingError):
        raise Damage("it is malformed, and made the HDF5 library crash or hang") from None
    finally:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _serve(items: Iterable[Item], sender: int) -> NoReturn:
    try:
        gc.freeze()  # the parent's objects are not ours to collect
        faulthandler.disable()
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        _limit_memory()
        outcome: list[Item] | Exception
        try:
            _restart_clocks()
            outcome = []
            for item in items:
                outcome.append(item)
                _restart_clocks()
        except Exception as error:
            outcome = error
        with open(sender, "wb") as pipe:
            pickle.dump(outcome, pipe)
    finally:
        os._exit(0)


def _restart_clocks() -> None:
    signal.setitimer(signal.ITIMER_PROF, limits.MAX_HDF5_SECONDS)
    signal.alarm(_STALLED_SECONDS)


def _limit_memory() -> None:
    import resource

    with suppress(OSError, ValueError):  # only Linux has this file, and enforces the limit
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limit = mapped + limits.MAX_HDF5_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
