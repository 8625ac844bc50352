"""Reading text as people save it, and writing files atomically."""

import codecs
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from torchport_compat.errors import ConfigError, StoreError, TorchportError
from torchport_compat.paths import StrPath as StrPath
from torchport_compat.paths import as_path, is_local
from torchport_compat.paths.remote import RemotePath
from torchport_compat.processes import has_ended, process_tag

MAX_TEXT_BYTES = 4 * 2**20
PARTIAL_SUFFIX = ".partial"


def read_text(path: StrPath, *, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read UTF-8, UTF-16 or Windows-1252 text, with no byte order mark and "\\n" line ends."""
    try:
        with as_path(path).open("rb") as file:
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
    """Yield a temporary local path that takes the place of `path` only if the block succeeds.

    Args:
        path: The file to write, which may be behind a URL. Missing folders are made.
        overwrite: Whether a file that is already there may be replaced.
        sync: Whether to wait for the disk, so that the file also survives a power cut.
    """
    target = as_path(path)
    with writing(target):
        if target.is_dir():
            raise TorchportError(f"{target} is a folder. Give the name of a file to write.")
        if not overwrite and target.exists():
            raise TorchportError(
                f"{target} exists. Choose another name, or replace it with --force."
            )
        with _partial(target, target.parent) as partial:
            yield partial
            _publish(partial, target, sync=sync)


def refuse_filled_folder(path: StrPath, *, overwrite: bool) -> None:
    """Raise unless `path` is absent, an empty folder, or a folder that may be written over."""
    target = as_path(path)
    is_there = os.path.lexists(target) if is_local(target) else target.exists()
    if is_there and not target.is_dir():
        raise TorchportError(f"{target} is a file. Give the name of a folder to write.")
    if is_there and not overwrite and any(not _is_abandoned(p.name) for p in target.iterdir()):
        raise TorchportError(
            f"{target} is not empty. Choose another folder, or replace its files with --force "
            "(overwrite=True)."
        )


@contextmanager
def atomic_folder(path: StrPath, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary local folder whose files come to `path` only if the block succeeds.

    A new local folder appears whole. In one that is there already, files of other names stay.
    """
    target = as_path(path)
    with writing(target):
        refuse_filled_folder(target, overwrite=overwrite)
        is_new = is_local(target) and not target.is_dir()
        with _partial(target, target.parent if is_new else target) as partial:
            partial.mkdir()
            yield partial
            for file in sorted(file for file in partial.iterdir() if file.is_file()):
                if is_new:
                    _sync(file, os.O_RDWR)
                else:
                    _publish(file, target / file.name, sync=True)
            if is_new:
                partial.rename(target)


@contextmanager
def writing(path: StrPath) -> Iterator[None]:
    """Turn the system's errors into one that names `path`, and not some temporary file."""
    try:
        yield
    except BrokenPipeError:  # of standard output, which the command deals with
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise StoreError(
                f"No room to write {path}: {error.strerror}. Earlier files are safe. "
                "Free some disk space and run again."
            ) from error
        cause = "a file stands where a folder should" if error.errno == errno.EEXIST else None
        raise StoreError(
            f"Cannot write {path}: {cause or error.strerror or error}. Check the path and its "
            "permissions."
        ) from error


def write_text(path: StrPath, text: str, *, overwrite: bool = True) -> None:
    """Write UTF-8 text atomically."""
    with atomic_path(path, overwrite=overwrite) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def _partial(target: Path, folder: Path) -> Iterator[Path]:
    """A hidden name in `folder`, which says who is writing, so that a later writer can clean up."""
    if is_local(folder):
        folder.mkdir(parents=True, exist_ok=True)
    else:
        import tempfile

        folder = Path(tempfile.gettempdir())
    with suppress(OSError):  # a folder may allow writing but not listing
        for name in filter(_is_abandoned, os.listdir(folder)):
            _remove(folder / name)
    name = f".{target.name[:50]}.{secrets.token_hex(4)}.{process_tag()}{PARTIAL_SUFFIX}"
    try:
        yield folder / name
    finally:
        _remove(folder / name)


def _is_abandoned(name: str) -> bool:
    found = name.endswith(PARTIAL_SUFFIX) and re.search(r"\.(\w{8}-\d+)\.\w+$", name)
    return bool(found and has_ended(found[1]))


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _publish(partial: Path, target: Path, *, sync: bool) -> None:
    if not is_local(target):
        cast(RemotePath, target).upload(partial)
        return
    if sync:
        _sync(partial, os.O_RDWR)
    os.replace(partial, target)
    if sync and os.name == "posix":
        with suppress(OSError):  # some file systems cannot sync a folder, and the file is in place
            _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
