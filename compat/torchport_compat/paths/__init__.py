"""Every path that a user gives: local, under `~`, behind a URL, or inside an archive.

Pass it through `as_path`, and then use the methods of the result, and not `open` or `os.path`.
"""

import glob
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import unquote

from torchport_compat.paths.archives import SUFFIX, ArchivePath, is_archive, only_model
from torchport_compat.paths.remote import RemotePath

StrPath = str | os.PathLike[str]

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_FILE_URL = re.compile(r"(?:file|local)://(?:localhost(?=/))?(?:/(?=[A-Za-z]:))?(.*)", re.DOTALL)
_COLLAPSED_URL = re.compile(r"([a-z][a-z0-9]+):/(?!/)(.*)", re.DOTALL)
_ARCHIVE = re.compile(rf"{SUFFIX}(?=[/\\].)", re.IGNORECASE)
_COPY_BYTES = 2**20


def as_path(path: StrPath) -> Path:
    """The path that a user means.

    What is not a local file comes as a `RemotePath`. That has the methods of `Path` which we use,
    and raises wherever it is taken for a local name.

    Example:
        >>> print(as_path("s3://bucket/run") / "checkpoint")
        s3://bucket/run/checkpoint
    """
    if isinstance(path, RemotePath):
        return cast(Path, path)
    text = _restore_url(os.fspath(path))
    within: Callable[[str], Any] = _outside_archives
    start = 0
    for found in () if "::" in text else _ARCHIVE.finditer(text):
        if is_archive(archive := within(text[start : found.end()])):
            within, start = partial(ArchivePath, archive), found.end() + 1
    return cast(Path, within(text[start:]))


def model_path(path: StrPath) -> Path:
    """As `as_path`, except that an archive stands for the one model in it."""
    given = as_path(path)
    return cast(Path, only_model(given)) if is_archive(given) else given


def with_ending(path: Path, ending: str) -> Path:
    """The path with `ending` appended to its name, as `.index` is to a checkpoint's prefix."""
    return path.with_name(path.name + ending) if path.name else path / ending


def is_local(path: StrPath) -> bool:
    """Whether the result of `as_path` is a name that the operating system knows."""
    return not isinstance(path, RemotePath)


def is_file(path: Path) -> bool:
    """As `Path.is_file`, but False for a name that the system finds impossible."""
    return os.path.isfile(path) if is_local(path) else path.is_file()


def is_folder(path: Path) -> bool:
    """As `Path.is_dir`, but False for a name that the system finds impossible."""
    return os.path.isdir(path) if is_local(path) else path.is_dir()


def version(path: Path) -> str:
    """A text that changes whenever the file does."""
    if isinstance(path, ArchivePath):
        return version(path.archive)
    if isinstance(path, RemotePath):
        return path.version()
    status = path.stat()
    return f"{status.st_mtime_ns} {status.st_ctime_ns}"


def matching_files(pattern: StrPath) -> list[Path]:
    """The files that a glob pattern matches, in sorted order, or else those in an archive.

    A file's own name is no pattern.
    """
    path = as_path(pattern)
    if is_file(path):
        return matching_files(f"{path}/**/*") if is_archive(path) else [path]
    if is_local(path):
        found = [Path(name) for name in glob.glob(os.fspath(path), recursive=True)]
    else:
        base, parts = path, list[str]()
        while glob.has_magic(cast(RemotePath, base).inner.as_posix()):
            base, parts = base.parent, [base.name, *parts]
        found = list(base.glob("/".join(parts))) if parts else []
    return sorted(set(filter(is_file, found)), key=str)


@contextmanager
def local_file(path: StrPath) -> Iterator[Path]:
    """A file's own name, or else a temporary copy, for code that reads only local files."""
    source = as_path(path)
    if is_local(source):
        yield source
        return
    import tempfile

    with tempfile.TemporaryDirectory(prefix="torchport-") as folder:
        copy = Path(folder, source.name)
        copy_file(source, copy)
        yield copy


def copy_file(source: Path, target: Path) -> None:
    """Copy any file to a local one, in bounded memory."""
    with source.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, _COPY_BYTES)


def _outside_archives(text: str) -> Path:
    if local := _FILE_URL.fullmatch(text):
        text = unquote(local[1])
    elif _URL.match(text):
        return cast(Path, RemotePath(text))
    path = Path(os.path.expanduser(text))
    # pathlib drops the "./" of "./~" and "./s3:", and the name would then mean something else.
    return path.absolute() if text.startswith(".") and re.match(r"~|\w+:/", str(path)) else path


def _restore_url(text: str) -> str:
    """Undo what `Path("s3://bucket")` does to a URL."""
    if found := _COLLAPSED_URL.fullmatch(text):
        import fsspec

        if found[1] in fsspec.available_protocols():
            return f"{found[1]}://{'/' * (found[1] == 'file')}{found[2]}"
    return text
