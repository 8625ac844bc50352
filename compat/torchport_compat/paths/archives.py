"""Zip and tar downloads, unpacked once into a scratch folder and named as the user named them."""

import os
import re
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, Any, Self, cast

from torchport_compat.errors import CheckpointError, ConfigError, StoreError, printable, readable
from torchport_compat.expansion import FREE_BYTES, expands_too_far
from torchport_compat.paths.remote import RemotePath
from torchport_compat.printing import listed

if TYPE_CHECKING:
    from tempfile import TemporaryDirectory

SUFFIX = r"\.(?:zip|tar|tgz|tar\.gz|tar\.bz2|tar\.xz)(?:\.\d+)?"  # wget numbers a second copy

MAX_MEMBERS = 100_000

_ZIP_MAGIC = b"PK\x03\x04"
_COMPRESSION_MAGICS = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
_MODEL_FOLDER_SIGN = re.compile(
    r"checkpoint|saved_model\.pb(txt)?|.+\.index|.+ckpt.*-00000-of-\d{5}|.+-\d+\.ckpt"
)
_MODEL_FILE = re.compile(r".+\.(h5|hdf5|keras|pb|pbtxt|meta|ckpt(-\d+)?|safetensors)")


class ArchivePath(RemotePath):
    """A member of an archive, such as `model.tar.gz/run/checkpoint`. It cannot be written."""

    def __init__(self, archive: Path, member: str = "") -> None:
        self.archive, self._version = archive, archive.stat().st_mtime_ns
        self.start, self.end = f"{archive}/", ""
        self.inner = PurePosixPath(member.replace("\\", "/").lstrip("/"))
        if ".." in self.inner.parts:
            raise ConfigError(f"{self} leads out of its archive. Give it without '..'.")

    def resolve(self) -> Self:
        return type(self)(self.archive.resolve(), str(self.inner))

    def open(self, mode: str = "rb", buffering: int = -1) -> IO[bytes]:
        assert mode == "rb"
        with self._asking() as (_, name):
            return open(name, "rb", buffering)

    def upload(self, source: Path) -> None:
        raise StoreError(f"Cannot write {self}, which is inside an archive. Unpack it first.")

    def _locate(self) -> tuple[Any, str]:
        from fsspec.implementations.local import LocalFileSystem

        scratch = _unpacked(self.archive.resolve(), self._version)
        return LocalFileSystem(), Path(scratch.name, self.inner).as_posix()


def is_archive(path: Path) -> bool:
    """Whether `path` is a zip or tar file, and not one of PyTorch's or Keras's by such a name."""
    if not re.search(f"{SUFFIX}$", path.name, re.IGNORECASE):
        return False
    with readable(path):
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(512)
    if head.startswith(_ZIP_MAGIC):
        first_member = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        return not first_member.endswith(b"/data.pkl") and not _is_keras_archive(path)
    return head.startswith(_COMPRESSION_MAGICS) or head[257:262] == b"ustar"


def only_model(archive: Path, *, may_nest: bool = True) -> ArchivePath:
    """The folder or file of the one model in an archive, or else its top folder."""
    top = ArchivePath(archive)
    while len(members := _members(top)) == 1 and members[0].is_dir():
        top = members[0]
    models = list(_models_in(top))
    if len(models) > 1:
        choices = listed(map(str, models), 20)
        raise CheckpointError(printable(f"{archive} holds several models. Give one: {choices}."))
    if not models and len(members) == 1 and may_nest and is_archive(cast(Path, members[0])):
        return only_model(cast(Path, members[0]), may_nest=False)
    return models[0] if models else top


def _members(folder: ArchivePath) -> list[ArchivePath]:
    return [path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))]


def _models_in(folder: ArchivePath) -> Iterator[ArchivePath]:
    members = _members(folder)
    if any(_MODEL_FOLDER_SIGN.fullmatch(path.name) and path.is_file() for path in members):
        yield folder
        return
    for path in members:
        if path.is_dir():
            yield from _models_in(path)
        elif _MODEL_FILE.fullmatch(path.name) and not _is_companion(path, members):
            yield path


def _is_companion(path: ArchivePath, members: list[ArchivePath]) -> bool:
    return path.suffix == ".meta" and path.with_suffix("") in members


def _is_keras_archive(path: Path) -> bool:
    import zipfile

    with path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            return False
        return {"config.json", "model.weights.h5"} <= set(zipfile.ZipFile(file).namelist())


@cache  # which keeps the folder until the process ends
def _unpacked(archive: Path, version: int) -> "TemporaryDirectory[str]":
    import lzma
    import tarfile
    import tempfile
    import zipfile
    import zlib

    scratch = tempfile.TemporaryDirectory(prefix="torchport-")
    try:
        with archive.open("rb") as file:
            is_zip = file.read(4) == _ZIP_MAGIC
            file.seek(0)
            stored, total = archive.stat().st_size, 0
            for count, (name, size, content) in enumerate(_zip(file) if is_zip else _tar(file), 1):
                total += size
                if expands_too_far(stored, total) or count > MAX_MEMBERS:
                    raise ValueError(f"{count:,} files with {total:,} bytes are over the limit")
                _write_member(Path(scratch.name), name, content)
    except (
        *(OSError, EOFError, ValueError, RuntimeError, KeyError),
        *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    ) as error:
        scratch.cleanup()
        cause = getattr(error, "strerror", None) or error
        raise CheckpointError(
            printable(
                f"Cannot unpack {archive}: {cause}. Download it again if it is cut short, or "
                "unpack it yourself and give the folder."
            )
        ) from error
    return scratch


def _zip(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        for member in archive.infolist():
            if not member.filename.endswith(("/", "\\")):
                with archive.open(member) as content:
                    yield member.filename, member.file_size, content


def _tar(file: IO[bytes]) -> Iterator[tuple[str, int, IO[bytes]]]:
    """A link comes as a copy of the member that it names, and is left out if there is none."""
    import tarfile

    with tarfile.open(fileobj=file) as archive:
        for member in archive:
            try:
                content = archive.extractfile(member)
            except KeyError:
                continue
            if content is not None:
                yield member.name, content.raw.size, content  # type: ignore[attr-defined]
        archive.fileobj.read(FREE_BYTES)  # a compressed stream's checksum is at its very end


def _write_member(folder: Path, name: str, content: IO[bytes]) -> None:
    parts = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
    if ".." in parts or not parts or os.path.splitdrive(parts[0])[0]:
        raise ValueError(f"its member {name!r} would lie outside the archive's folder")
    target = folder.joinpath(*parts)
    target.parent.mkdir(parents=True, exist_ok=True)
    with target.open("wb") as copy:
        shutil.copyfileobj(content, copy, 2**20)
