"""Packing the migration fixtures. Graphs are large and alike, so they compress well together."""

import tarfile
from pathlib import Path

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures/migration"


def pack(folder, name):
    FIXTURES.mkdir(parents=True, exist_ok=True)
    with tarfile.open(FIXTURES / name, "w:xz") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())  # with no owner or time
            entry.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(entry, file)
