"""Ctrl-C, SIGHUP and SIGTERM. No other module installs a handler for them."""

import mmap
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NoReturn

STOP_SIGNALS = [getattr(signal, n) for n in ("SIGHUP", "SIGINT", "SIGTERM") if hasattr(signal, n)]

# What a process tells its workers, through one byte of shared memory.
_IDLE, _DEFERRING, _STOPPING = range(3)


def leave(number: int, *_: object) -> NoReturn:
    """End as the signal asks, by an exception, so that partial files are cleaned up."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def leaving_cleanly() -> Iterator[None]:
    """Have the signals that would kill the process raise SystemExit instead."""
    with _handling({n: leave for n in STOP_SIGNALS if signal.getsignal(n) == signal.SIG_DFL}):
        yield


def handlers_restorer() -> Callable[[], None]:
    """A function that puts back the handlers that are in place now."""
    present = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    return lambda: _install(present)


class StopRequest:
    """Notes a signal, so that the work can end at a point of its own choosing.

    Attributes:
        number: The first signal that came, or None.
    """

    def __init__(self) -> None:
        self.number: int | None = None
        self._is_interrupted = False

    @contextmanager
    def deferring(self, on_signal: Callable[[], object] = lambda: None) -> Iterator[None]:
        """Catch the signals during the block. A second Ctrl-C leaves at once."""
        state = _state(os.getpid())

        def note(number: int, _: object) -> None:
            if number == signal.SIGINT and self._is_interrupted:
                leave(number)
            self._is_interrupted |= number == signal.SIGINT
            self.number, state[0] = self.number or number, _STOPPING
            _mute_closed_terminal()
            on_signal()

        # nohup's choice stands, and so does a program's own use of SIGHUP or Ctrl-C.
        usual = (signal.SIG_DFL, signal.default_int_handler, leave)
        ours = [n for n in STOP_SIGNALS if n == signal.SIGTERM or signal.getsignal(n) in usual]
        state[0] = _DEFERRING
        try:
            with _handling(dict.fromkeys(ours, note)):
                yield
        finally:
            state[0] = _IDLE


@contextmanager
def sparing_workers() -> Iterator[None]:
    """Keep workers that are forked in the block alive while this process defers a signal.

    Terminals and schedulers signal a whole job, and a step cannot be finished without its input.
    """
    import multiprocessing.util

    parent, state, restore = os.getpid(), _state(os.getpid()), handlers_restorer()

    def in_child(_: object) -> None:
        if not (multiprocessing.current_process().daemon and hasattr(signal, "sigwaitinfo")):
            restore()
            return
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=_await_end, args=(parent, state), daemon=True).start()

    key = threading.Event()  # any object will do: the registration lasts as long as it does
    multiprocessing.util.register_after_fork(key, in_child)
    yield


def _await_end(parent: int, state: mmap.mmap) -> NoReturn:
    while True:
        is_from_parent = signal.sigwaitinfo(STOP_SIGNALS).si_pid == parent
        if is_from_parent:  # it is ending this worker, unless it has signalled itself too
            time.sleep(0.1)
        if state[0] < (_STOPPING if is_from_parent else _DEFERRING) or os.getppid() != parent:
            os._exit(0)


@cache
def _state(pid: int) -> mmap.mmap:
    return mmap.mmap(-1, 1)


@contextmanager
def _handling(handlers: Mapping[int, Any]) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in handlers}
    _install(handlers)
    try:
        yield
    finally:  # Lightning may have put back older ones by now
        _install({n: old for n, old in before.items() if signal.getsignal(n) is handlers[n]})


def _install(handlers: Mapping[int, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            if handler is not None:  # which stands for one that C code installed
                signal.signal(number, handler)


def _mute_closed_terminal() -> None:
    """After a hang-up, the next line of progress would raise before anything is saved."""
    for descriptor in (1, 2):
        try:
            os.write(descriptor, b"")
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
