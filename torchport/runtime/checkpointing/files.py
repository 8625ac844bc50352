"""Native checkpoint files: Lightning's format, with a version, written and read safely."""

import errno
import glob
import pickle
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NoReturn, TypeVar

import torch

from torchport.runtime.checkpointing.checksums import add_checksum, verify
from torchport.runtime.checkpointing.lock import confirm_sole_writer
from torchport_compat.checkpoint.damage import head
from torchport_compat.errors import CheckpointError, TorchportWarning, readable
from torchport_compat.files import PARTIAL_SUFFIX, StrPath, atomic_path, writing
from torchport_compat.paths import as_path, is_folder, local_file, model_path

FORMAT_VERSION = 1

Checkpoint = dict[str, Any]
T = TypeVar("T")

# Not "model.ckpt-<step>", which TensorFlow's tools would take for one of theirs.
PREFIX = "torchport"

_ZIP_MAGIC = b"PK\3\4"


class _DamagedError(CheckpointError):
    pass


class _MissingError(CheckpointError):
    pass


def checkpoint_path(folder: StrPath, step: int, prefix: str = PREFIX) -> Path:
    """Name the checkpoint file of a step.

    Args:
        folder: The model directory.
        step: The global step.
        prefix: How the files' names begin.

    Returns:
        `<folder>/<prefix>-<step>.ckpt`, whether or not that file exists.

    Example:
        >>> checkpoint_path("run", 120).name
        'torchport-120.ckpt'
    """
    return as_path(folder) / f"{prefix}-{step}.ckpt"


def list_checkpoints(folder: StrPath, prefix: str = PREFIX) -> dict[int, Path]:
    """List torchport's checkpoints in a folder.

    Args:
        folder: The model directory.
        prefix: How the files' names begin.

    Returns:
        The path for each step, oldest first. It is empty if the folder does not exist.

    Example:
        >>> write_checkpoint({"state_dict": {}}, checkpoint_path("run", 120))
        >>> list(list_checkpoints("run"))
        [120]
    """
    name, folder = re.compile(rf"{re.escape(prefix)}-(\d+)\.ckpt"), as_path(folder)
    paths = []
    # `glob`, and `is_dir` in Python 3.14, take a folder that may not be read for an empty one.
    with readable(folder), suppress(FileNotFoundError, NotADirectoryError):
        paths = list(folder.iterdir())
    return dict(sorted((int(m[1]), path) for path in paths if (m := name.fullmatch(path.name))))


def is_native(path: StrPath) -> bool:
    """Tell torchport's and torch's checkpoints from TensorFlow's.

    Args:
        path: A file or a folder.

    Returns:
        Whether it is a file that torch saved, or a folder with torchport's checkpoints in it.

    Example:
        >>> torch.save({}, "weights.pt")
        >>> is_native("weights.pt")
        True
    """
    path = model_path(path)
    if is_folder(path):
        return bool(list_checkpoints(path))
    if path.match(f"{PREFIX}-*.ckpt"):
        return True
    return path.suffix != ".keras" and head(path, 4) == _ZIP_MAGIC


def read_checkpoint(path: StrPath, *, bare: bool = False) -> Checkpoint:
    """Read a checkpoint safely, with `weights_only=True`.

    Args:
        path: A file, or a folder whose newest undamaged checkpoint is read.
        bare: Whether to accept a file that holds only a state dictionary.

    Returns:
        The Lightning checkpoint, with its tensors on the CPU.

    Example:
        >>> torch.save(nn.Linear(1, 1).state_dict(), "weights.pt")
        >>> list(read_checkpoint("weights.pt", bare=True)["state_dict"])
        ['weight', 'bias']
    """
    path = model_path(path)
    if is_folder(path):
        return (read_newest(path) or _refuse_empty(path))[1]
    with open_sound(path) as file, _reading(path):
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    if bare and isinstance(checkpoint, dict) and all(map(torch.is_tensor, checkpoint.values())):
        checkpoint = {"state_dict": checkpoint}
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise CheckpointError(f"{path} is not a Lightning checkpoint: it has no 'state_dict'.")
    check_format(checkpoint, path)
    return checkpoint


def read_newest(folder: StrPath, prefix: str = PREFIX) -> tuple[Path, Checkpoint] | None:
    """Read the newest undamaged checkpoint in a folder, and warn about each damaged one.

    Args:
        folder: The model directory.
        prefix: How the files' names begin.

    Returns:
        Its path and its content, or None if the folder has no checkpoints.

    Example:
        >>> write_checkpoint({"state_dict": {}}, checkpoint_path("run", 120))
        >>> read_newest("run")[0].name
        'torchport-120.ckpt'
    """
    return _from_newest(folder, prefix, lambda path: (path, read_checkpoint(path)))


def find_newest(folder: StrPath, prefix: str = PREFIX) -> Path | None:
    """The file that `read_newest` would read."""

    def verified(path: Path) -> Path:
        with open_sound(path):
            return path

    return _from_newest(folder, prefix, verified)


def _from_newest(folder: StrPath, prefix: str, read: Callable[[Path], T]) -> T | None:
    faults: dict[Path, CheckpointError] = {}
    # Listed anew each time, since a trainer beside us may have replaced the file that we chose.
    while paths := [p for p in list_checkpoints(folder, prefix).values() if p not in faults]:
        try:
            result = read(paths[-1])
        except (_DamagedError, _MissingError) as error:
            faults[paths[-1]] = error
            continue
        for fault in faults.values():
            if isinstance(fault, _DamagedError):
                warnings.warn(f"{fault} Using {paths[-1].name} instead.", TorchportWarning, 3)
        return result
    if faults:
        raise CheckpointError(
            f"{' '.join(map(str, faults.values()))} Restore a copy, or move the damaged files "
            "away to start again."
        )
    return None


@contextmanager
def open_sound(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a file that passes its checksum, or the newest such file of a folder.

    It is opened once, so that it may be deleted meanwhile.
    """
    path = model_path(path)
    if is_folder(path):
        path = find_newest(path) or _refuse_empty(path)
    with ExitStack() as stack:
        with _reading(path):
            file = stack.enter_context(stack.enter_context(local_file(path)).open("rb"))
            verify(file)
            file.seek(0)
        yield file


def refuse_damaged(path: StrPath) -> None:
    """Check a file that Lightning has read. A plugin's own formats are let through."""
    if head(as_path(path), 4) == _ZIP_MAGIC:
        with open_sound(path):
            pass


def _refuse_empty(folder: Path) -> NoReturn:
    raise CheckpointError(f"{folder} holds no torchport-<step>.ckpt file. Check the folder.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            f"{path} holds Python objects besides tensors and plain data, and unpickling them "
            "could run code. Save it again with only its state dictionaries."
        ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError) as error:
        if not isinstance(error, OSError) or error.errno in (None, errno.EINVAL):
            raise _DamagedError(f"{path} is damaged, or is not a checkpoint ({error}).") from error
        if error.errno in (errno.ENOENT, errno.ESTALE):
            raise _MissingError(f"{path} does not exist. Check the path.") from error
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from error


def check_format(checkpoint: Checkpoint, source: object) -> None:
    version = checkpoint.get("torchport", {}).get("format_version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise CheckpointError(
            f"{source} has format version {version!r}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade torchport."
        )


def write_checkpoint(checkpoint: Checkpoint, path: StrPath) -> None:
    """Write a checkpoint atomically, with a checksum.

    Args:
        checkpoint: A Lightning checkpoint. It may hold only what `read_checkpoint` can load safely.
        path: The file to write.

    Example:
        >>> write_checkpoint({"state_dict": {}, "global_step": 3}, "last.ckpt")
        >>> read_checkpoint("last.ckpt")["global_step"]
        3
    """
    with atomic_path(path) as partial:
        try:
            with partial.open("wb") as file:
                torch.save(checkpoint, file)
        except RuntimeError as error:  # torch hides a failed write behind an error of its own
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
            raise CheckpointError(
                f"{path} was not written: it would hold {', '.join(sorted(unsafe))}, and could not "
                "be read back safely. Keep the state of modules and callbacks to tensors, "
                "numbers, text, lists and dictionaries."
            )
        add_checksum(partial)


def write_step(
    checkpoint: Checkpoint, folder: Path, step: int, keep: int | None, prefix: str = PREFIX
) -> Path:
    """Add a checkpoint to a run, and only then remove the old ones."""
    confirm_sole_writer(folder, prefix)
    write_checkpoint(checkpoint, path := checkpoint_path(folder, step, prefix))
    with writing(folder):
        remove_old(folder, step, keep, prefix)
    return path


def remove_old(folder: StrPath, newest_step: int, keep: int | None, prefix: str = PREFIX) -> None:
    """Keep the last `keep` checkpoints up to the one just written, and drop unfinished files."""
    # Later steps are files that were passed over as damaged; they must not displace sound ones.
    older = [path for step, path in list_checkpoints(folder, prefix).items() if step <= newest_step]
    unfinished = as_path(folder).glob(f".{glob.escape(prefix)}-*.ckpt.*{PARTIAL_SUFFIX}")
    for path in [*(older[:-keep] if keep else []), *unfinished]:
        with suppress(PermissionError):  # Windows keeps a file that is being read
            path.unlink(missing_ok=True)
