"""Reading text as people save it, and writing files atomically."""

import codecs
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchport_compat.errors import ConfigError, TorchportError

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 4 * 2**20
PARTIAL_SUFFIX = ".partial"


def read_text(path: StrPath, *, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, with no byte order mark and "\\n" line ends."""
    try:
        with open(path, "rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if len(data) > max_bytes:
        raise ConfigError(f"{path} is over the limit of {max_bytes:,} bytes. Is it the right file?")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if is_utf16 else ["utf-8-sig", "cp1252"]:
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.replace("\r\n", "\n").replace("\r", "\n")
    raise ConfigError(f"{path} is not a text file. Check the path, or save it as UTF-8.")


@contextmanager
def atomic_path(path: StrPath, *, overwrite: bool = True, sync: bool = True) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` only if the block succeeds.

    Args:
        path: The file to write. Missing folders are made.
        overwrite: Whether a file that is already there may be replaced.
        sync: Whether to wait for the disk, so that the file also survives a power cut.
    """
    target = Path(path)
    if target.is_dir():
        raise TorchportError(f"{target} is a folder. Give the name of a file to write.")
    if not overwrite and target.exists():
        raise TorchportError(f"{target} exists. Choose another name, or replace it with --force.")
    partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    with room_to_write(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if sync:
                _sync(partial, os.O_RDWR)
            os.replace(partial, target)
            if sync and os.name == "posix":
                _sync(target.parent, os.O_RDONLY)
        finally:
            partial.unlink(missing_ok=True)


def refuse_filled_folder(path: StrPath, *, overwrite: bool) -> None:
    """Raise unless `path` is absent, an empty folder, or a folder that may be written over."""
    target = Path(path)
    if os.path.lexists(target) and not target.is_dir():
        raise TorchportError(f"{target} is a file. Give the name of a folder to write.")
    if not overwrite and target.is_dir() and any(target.iterdir()):
        raise TorchportError(
            f"{target} is not empty. Choose another folder, or replace its files with --force "
            "(overwrite=True)."
        )


@contextmanager
def atomic_folder(path: StrPath, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary folder whose files come to `path` only if the block succeeds.

    A new folder appears whole. In one that is there already, files of other names stay.
    """
    target = Path(path)
    refuse_filled_folder(target, overwrite=overwrite)
    home = target if target.is_dir() else target.parent
    partial = home / f".{target.name[:100]}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
    with room_to_write(target):
        partial.mkdir(parents=True)
        try:
            yield partial
            files = sorted(file for file in partial.iterdir() if file.is_file())
            for file in files:
                _sync(file, os.O_RDWR)
            if home is not target:
                partial.rename(target)
            else:
                for file in files:
                    os.replace(file, target / file.name)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def room_to_write(path: StrPath) -> Iterator[None]:
    """Turn a full disk into an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise TorchportError(
            f"No room to write {path}: {error.strerror}. Earlier files are safe. "
            "Free some disk space and run again."
        ) from error


def write_text(path: StrPath, text: str, *, overwrite: bool = True) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path, overwrite=overwrite) as partial:
        partial.write_text(text, encoding="utf-8")


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
