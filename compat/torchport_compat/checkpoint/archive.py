"""A `.keras` file: a zip archive of `config.json` and `model.weights.h5`."""

import io
import shutil
import zipfile
import zlib
from pathlib import Path
from typing import IO

from torchport_compat.checkpoint import limits
from torchport_compat.checkpoint.damage import Damage, Unsupported
from torchport_compat.expansion import expands_too_far

CONFIG = "config.json"
METADATA = "metadata.json"
WEIGHTS = "model.weights.h5"


def unpack(path: Path, weights: Path) -> dict[str, bytes]:
    """Verify the weights and write them to the given file. Return the JSON files, by name."""
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            names, size = archive.namelist(), path.stat().st_size
            if WEIGHTS not in names:
                is_torch = any(name.endswith("/data.pkl") for name in names)
                raise Unsupported(
                    "it is a PyTorch file, not a TensorFlow checkpoint"
                    if is_torch
                    else f"it is a zip archive with no {WEIGHTS}. Unpack it and give what it holds"
                )
            texts = {name: io.BytesIO() for name in (CONFIG, METADATA) if name in names}
            for name, text in texts.items():
                if archive.getinfo(name).file_size > limits.MAX_CONFIG_BYTES:
                    raise Unsupported(f"{name} is over {limits.MAX_CONFIG_BYTES:,} bytes")
                _copy(archive, name, size, text)
            with open(weights, "wb") as target:
                _copy(archive, WEIGHTS, size, target)
            return {name: text.getvalue() for name, text in texts.items()}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise Damage(f"the archive is cut short or damaged ({error})") from error


def _copy(archive: zipfile.ZipFile, name: str, archive_size: int, target: IO[bytes]) -> None:
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise Unsupported(f"{name} uses zip method {member.compress_type}, which Keras does not")
    if expands_too_far(archive_size, member.file_size):
        raise Unsupported(f"{name} would expand to {member.file_size:,} bytes, over the limit")
    with archive.open(member) as source:  # stops at the declared size, and checks the CRC there
        shutil.copyfileobj(source, target, 2**20)
