"""Fixtures that are stored as archives, unpacked once for each process."""

import atexit
import shutil
import tarfile
import tempfile
from functools import cache
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


@cache
def unpacked(name):
    """The folder with the contents of `tests/fixtures/<name>`."""
    folder = Path(tempfile.mkdtemp(prefix="torchport-fixtures-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with tarfile.open(FIXTURES / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def folders_in(name):
    """The names at the top of an archive, to parametrize by."""
    with tarfile.open(FIXTURES / name) as archive:
        return sorted({member.partition("/")[0] for member in archive.getnames()})
