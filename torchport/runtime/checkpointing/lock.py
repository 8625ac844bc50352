"""One writer to a run's checkpoints.

A local folder takes the system's lock, which ends with its process. A bucket has no locks, so there
the writer keeps renewing a lease, and one that is no longer renewed may be taken over.
"""

import errno
import os
import platform
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from torchport_compat.errors import StoreError, TorchportError
from torchport_compat.files import write_text, writing
from torchport_compat.paths import is_local
from torchport_compat.processes import has_ended, process_tag

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_GONE = "it has ended since, or the lock file was deleted"

_held: dict[tuple[int, Path], Callable[[], None] | None] = {}
_held_guard = threading.Lock()
_locked_files: set[IO[str]] = set()


class FolderInUseError(TorchportError):
    """Another run is writing the same checkpoints."""

    def __init__(self, folder: Path, holder: str) -> None:
        super().__init__(
            f"Another run is writing to {folder} ({holder or 'just started'}), and their "
            "checkpoints would mix. Stop it, or choose another model_dir."
        )


class WriterLock:
    """Held from `acquire`, which only rank 0 calls, until the outermost `with` block ends."""

    def __init__(self, folder: Path | None, prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._depth = 0
        self._held: ExitStack | None = None

    def acquire(self) -> None:
        if self._folder is not None and self._held is None:
            held = ExitStack()
            held.enter_context(sole_writer(self._folder, self._prefix))
            self._held = held

    def __enter__(self) -> None:
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0 and self._held is not None:
            held, self._held = self._held, None
            held.close()

    def __reduce__(self) -> tuple[object, ...]:
        return WriterLock, (self._folder, self._prefix)  # a copy holds nothing


@contextmanager
def sole_writer(folder: Path, prefix: str) -> Iterator[None]:
    """Hold the right to write `<prefix>-<step>.ckpt` in `folder`, or raise FolderInUseError."""
    key = _key(folder, prefix)
    with _held_guard:
        if key in _held:
            raise FolderInUseError(folder, "in this process")
        _held[key] = None
    with ExitStack() as stack:
        stack.callback(_held.pop, key)
        file = folder / key[1].name
        with writing(folder):
            if not _take_system_lock(file, stack):
                _held[key] = stack.enter_context(_lease(file))
        yield


def confirm_sole_writer(folder: Path, prefix: str) -> None:
    """Raise if the lease has gone to another run, as it may while this one is cut off."""
    if confirm := _held.get(_key(folder, prefix)):
        confirm()


def _key(folder: Path, prefix: str) -> tuple[int, Path]:
    return os.getpid(), folder.resolve() / f".{prefix}.lock"


def _holder() -> str:
    return f"process {os.getpid()} on {platform.node()}"


def _take_system_lock(file: Path, stack: ExitStack) -> bool:
    """False where there are none. `lockf` would end as soon as a hook copied the folder."""
    if not is_local(file) or os.name != "posix":
        return False
    import fcntl

    file.parent.mkdir(parents=True, exist_ok=True)
    while True:
        stream = stack.enter_context(file.open("a+"))
        _locked_files.add(stream)
        stack.callback(_locked_files.discard, stream)
        stream.seek(0)
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _NO_LOCKS:
                return False
            raise FolderInUseError(file.parent, stream.readline().strip()) from None
        if os.fstat(stream.fileno()).st_nlink:  # or the last holder has just removed it
            stack.callback(file.unlink, missing_ok=True)
            stream.truncate()
            print(_holder(), file=stream, flush=True)
            return True


def _drop_inherited_locks() -> None:
    """A loader worker may outlive a run that was killed, and must not keep its lock."""
    while _locked_files:
        _locked_files.pop().close()


if os.name == "posix":
    os.register_at_fork(after_in_child=_drop_inherited_locks)


@contextmanager
def _lease(file: Path) -> Iterator[Callable[[], None]]:
    """Yields a function that raises if the lease is no longer ours."""
    own = [_holder(), process_tag(), secrets.token_hex(8)]
    ended = threading.Event()
    renewing = threading.Lock()  # where a rename is not atomic, the file is gone for a moment

    def confirm() -> None:
        with renewing:
            lines = _read(file)
        if lines[:3] != own:
            raise FolderInUseError(file.parent, lines[0] if lines else _GONE)

    def renew() -> None:
        with renewing:
            write_text(file, "\n".join([*own, str(int(time.time()))]))

    def keep() -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(StoreError, FolderInUseError):  # the next save reports either
                confirm()
                renew()

    _await_expiry(file)
    renew()
    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield confirm
    finally:
        ended.set()
        keeper.join(RENEW_SECONDS)
        with suppress(StoreError, FolderInUseError):
            confirm()
            file.unlink(missing_ok=True)


def _await_expiry(file: Path) -> None:
    first = _read(file)
    if len(first) != 4 or not first[3].isdecimal() or has_ended(first[1]):
        return
    age = max(time.time() - int(first[3]), 0)
    deadline = time.monotonic() + EXPIRY_SECONDS - age
    while time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 10)
        if not (now := _read(file)):
            return
        if now != first:
            raise FolderInUseError(file.parent, now[0])


def _read(file: Path) -> list[str]:
    try:
        return file.read_bytes().decode(errors="replace").splitlines()
    except FileNotFoundError:
        return []
