"""How a parser reports a fault, and how that becomes a message for the user."""

from pathlib import Path
from types import TracebackType

from torchport_compat.errors import CheckpointError, printable

_LFS_POINTER = b"version https://git-lfs"


class Damage(Exception):
    """What is wrong with some bytes. `reading` adds the file and the tensor."""

    remedy = "Copy or download the checkpoint again."


class Unsupported(Damage):
    """The bytes may be sound, but they are of a kind or a size that is not read."""

    remedy = ""


class reading:
    """Turn a fault inside the block into a CheckpointError that names the file and the tensor.

    A class rather than a generator, because it wraps every read and costs a fifth as much.
    """

    def __init__(self, file: Path, tensor: str | None = None) -> None:
        self.file = file
        self.tensor = tensor

    def __enter__(self) -> None:
        return None

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, Damage | OSError | MemoryError):
            subject = self.file if self.tensor is None else f"{self.tensor!r} from {self.file}"
            message = f"Cannot read {subject}: {_explain(error, self.file)}"
            raise CheckpointError(printable(message.rstrip())) from error


def head(file: Path, size: int = 64) -> bytes:
    """The first bytes of a file, or none if it cannot be read."""
    try:
        if not file.is_file():  # opening a pipe would wait for ever
            return b""
        with file.open("rb") as stream:
            return stream.read(size)
    except OSError:
        return b""


def is_lfs_pointer(file: Path) -> bool:
    """Whether `file` is the few lines of text that Git LFS leaves in place of a large file."""
    return head(file).startswith(_LFS_POINTER)


def _explain(error: Damage | OSError | MemoryError, file: Path) -> str:
    if is_lfs_pointer(file):
        return "it is a Git LFS pointer, not the data. Run `git lfs pull` in its repository."
    if isinstance(error, Damage):
        return f"{error}. {error.remedy}"
    if isinstance(error, FileNotFoundError):
        return "the file is missing. Copy every file of the checkpoint into one folder."
    if isinstance(error, MemoryError):
        return "it does not fit in memory."
    return f"{error.strerror or error}."
