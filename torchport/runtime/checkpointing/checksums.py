"""Finding damage in a file that torch saved, which `torch.load` does not look for.

A zip file's own checksums leave its directory uncovered. So one checksum of the whole file goes
into the archive's comment, which every reader passes over.
"""

import os
import zipfile
from pathlib import Path
from typing import IO

import google_crc32c

_LABEL = b"torchport crc32c "
_COMMENT_BYTES = len(_LABEL) + 8
_CHUNK_BYTES = 2**20
_FOLDER_ATTRIBUTE = 0x10


def add_checksum(path: Path) -> None:
    """Append the comment to an archive that has none."""
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)  # the comment's length ends such an archive
        file.write(_COMMENT_BYTES.to_bytes(2, "little"))
        file.write(_comment(file, file.tell()))


def verify(file: IO[bytes]) -> None:
    """Raise BadZipFile if the file is not as it was written."""
    size = file.seek(max(file.seek(0, os.SEEK_END) - _COMMENT_BYTES, 0))
    ending = file.read()
    if ending.startswith(_LABEL):
        if ending != _comment(file, size):
            raise zipfile.BadZipFile("it fails its checksum")
        return
    with zipfile.ZipFile(file) as archive:  # Lightning wrote it, or an earlier torchport
        if archive.comment:
            raise zipfile.BadZipFile("its checksum is unreadable")
        for member in archive.infolist():
            if member.external_attr & _FOLDER_ATTRIBUTE and member.file_size:
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
        if name := archive.testzip():
            raise zipfile.BadZipFile(f"{name} fails its checksum")


def _comment(file: IO[bytes], size: int) -> bytes:
    file.seek(0)
    crc = 0
    for start in range(0, size, _CHUNK_BYTES):
        crc = google_crc32c.extend(crc, file.read(min(_CHUNK_BYTES, size - start)))
    return _LABEL + b"%08x" % crc
