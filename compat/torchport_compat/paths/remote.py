"""Paths on fsspec's file systems.

fsspec's own `exists` and `isfile`, and the path libraries built on them, answer False when a store
cannot be reached. A run would then start again from step 0. Here only a missing file is absent, and
every other failure is a StoreError.
"""

import copy
import errno
import io
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Self

from torchport_compat.errors import ConfigError, StoreError, TorchportError

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# An upload to one of these appears whole or not at all, and folders need not be made.
_OBJECT_STORES = {*_EXTRAS, "abfs", "az", "oss"}
_MOST_READ_AHEAD = 32 * 2**20


class Status(NamedTuple):
    st_size: int
    st_mtime_ns: int


class RemotePath(os.PathLike[str]):
    """A URL with `pathlib.Path`'s methods. It holds no client, so it survives a fork.

    Attributes:
        start: The URL up to its path, such as "s3://".
        inner: The path on that file system.
        end: The rest of a chained URL, as in "zip://a::s3://bucket/b.zip".
    """

    def __init__(self, url: str) -> None:
        protocol, _, rest = url.partition("://")
        inner, chain, end = rest.partition("::")
        self.start, self.inner, self.end = f"{protocol}://", PurePosixPath(inner), chain + end

    def __str__(self) -> str:
        return f"{self.start}{self.inner if self.inner.parts else ''}{self.end}"

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __fspath__(self) -> str:
        raise TorchportError(f"{self} is not a local file, and one is needed here. Copy it first.")

    def __truediv__(self, name: str) -> Self:
        return self.joinpath(name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemotePath) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __lt__(self, other: object) -> bool:
        return str(self) < str(other)

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def stem(self) -> str:
        return self.inner.stem

    @property
    def suffix(self) -> str:
        return self.inner.suffix

    @property
    def parent(self) -> Self:
        return self._moved(self.inner.parent)

    def joinpath(self, *names: str) -> Self:
        return self._moved(self.inner.joinpath(*names))

    def with_name(self, name: str) -> Self:
        return self.parent / name

    def with_suffix(self, suffix: str) -> Self:
        return self.with_name(self.stem + suffix)

    def match(self, pattern: str) -> bool:
        return self.inner.match(pattern)

    def resolve(self) -> Self:
        return self

    def exists(self) -> bool:
        return self._kind() is not None

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def is_file(self) -> bool:
        return self._kind() not in (None, "directory")

    def stat(self) -> Status:
        with self._asking() as (system, name):
            size, seconds = system.size(name), 0.0
            with suppress(NotImplementedError):
                seconds = system.modified(name).timestamp()
            return Status(size, int(seconds * 1e9))

    def version(self) -> str:
        with self._asking() as (system, name):
            return str(system.ukey(name))

    def iterdir(self) -> Iterator[Self]:
        with self._asking() as (system, name):
            # A store may list the folder itself, as the empty object that marks it.
            entries = {entry.strip("/") for entry in system.ls(name, detail=False)}
            return (
                self / entry.rpartition("/")[2] for entry in sorted(entries - {name.strip("/")})
            )

    def glob(self, pattern: str) -> Iterator[Self]:
        first, _, rest = pattern.partition("/")
        if not self.is_dir():
            return
        if first == "**":
            yield from self.glob(rest or "*")
            first, rest = "*", pattern
        for child in self.iterdir():
            if fnmatchcase(child.name, first) and (child.name[0] != "." or first[0] == "."):
                yield from child.glob(rest) if rest else [child]

    def open(self, mode: str = "rb", buffering: int = -1) -> IO[bytes]:
        """Open for reading. Writing goes through `upload`, so that it is atomic."""
        assert mode == "rb"
        with self._asking() as (system, name):
            return io.BufferedReader(_Reader(self, system.open(name, "rb", cache_type="none")))

    def read_bytes(self) -> bytes:
        with self._asking() as (system, name):
            return bytes(system.cat_file(name))

    def upload(self, source: Path) -> None:
        """Put a local file here, so that it appears whole or not at all."""
        with self._asking("write") as (system, name):
            if self.start.rpartition("::")[2].removesuffix("://") in _OBJECT_STORES:
                system.put_file(str(source), name)
                return
            folder = name.rpartition("/")[0]
            system.makedirs(folder, exist_ok=True)
            partial = f"{folder}/.{self.name}.{secrets.token_hex(4)}.partial"
            try:
                system.put_file(str(source), partial)
                system.mv(partial, name)
            except BaseException:
                with suppress(Exception):  # the store may be what failed
                    system.rm_file(partial)
                raise

    def unlink(self, missing_ok: bool = False) -> None:
        with suppress(*[FileNotFoundError] * missing_ok), self._asking("delete") as (system, name):
            system.rm_file(name)

    def _moved(self, inner: PurePosixPath) -> Self:
        moved = copy.copy(self)
        moved.inner = inner
        return moved

    def _kind(self) -> str | None:
        with suppress(FileNotFoundError, NotADirectoryError), self._asking() as (system, name):
            return str(system.info(name)["type"])
        return None

    def _locate(self) -> tuple[Any, str]:
        """The file system, and this path's name on it."""
        from fsspec.core import url_to_fs

        try:
            system, name = url_to_fs(str(self))
        except ImportError as error:
            protocols = [link.partition("://")[0] for link in str(self).split("::")]
            extra = next((_EXTRAS[protocol] for protocol in protocols if protocol in _EXTRAS), None)
            remedy = f"Run: pip install 'torchport[{extra}]'" if extra else error
            raise ConfigError(f"The client for {self} is not installed. {remedy}") from error
        except ValueError as error:
            raise ConfigError(f"Cannot use {self}: {error}. Check the URL.") from error
        system.invalidate_cache()  # another process may have written since
        return system, name

    @contextmanager
    def _asking(self, verb: str = "read") -> Iterator[tuple[Any, str]]:
        with _store_errors(self, verb):
            yield self._locate()


class _Reader(io.RawIOBase):
    """Fetches only what a first read asks for, and ever larger ranges while reads follow on."""

    def __init__(self, path: RemotePath, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._position = self._start = 0
        self._fetched = memoryview(b"")

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = self._position if whence == os.SEEK_CUR else 0
        if whence == os.SEEK_END:
            base = self._file.seek(0, os.SEEK_END)
        if base + offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = base + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        offset, held = self._position - self._start, len(self._fetched)
        if not 0 <= offset < held:
            ahead = 2 * held if offset == held else 0
            with _store_errors(self._path, "read"):
                self._file.seek(self._position)
                data = self._file.read(min(max(len(buffer), ahead), _MOST_READ_AHEAD))
            self._fetched, self._start, offset = memoryview(data), self._position, 0
        piece = self._fetched[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def _store_errors(path: RemotePath, verb: str) -> Iterator[None]:
    try:
        yield
    except (TorchportError, NotADirectoryError):
        raise
    except Exception as error:  # each client has classes of its own
        if isinstance(error, FileNotFoundError) and verb != "write":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path)) from error
        raise StoreError(
            f"Cannot {verb} {path}: {str(error).rstrip('.') or type(error).__name__}. Check the "
            "connection, the bucket and your credentials, and run again. Finished files are safe."
        ) from error
