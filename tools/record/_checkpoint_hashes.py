"""What the checkpoint recorders share: where fixtures go, and each tensor's hash."""

import hashlib
import json
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import numpy as np

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures/checkpoints"


@contextmanager
def fixture(name):
    """Work inside an empty fixture folder, so that recorded paths are relative."""
    folder = FIXTURES / name
    shutil.rmtree(str(folder), ignore_errors=True)
    folder.mkdir(parents=True)
    os.chdir(str(folder))
    yield
    os.chdir(str(FIXTURES))


def describe(value, dtype):
    """A tensor's type, shape and SHA-256. Each string is hashed after its 8-byte length."""
    if dtype == "string":
        array = np.array(value, dtype=object)
        data = b"".join(len(text).to_bytes(8, "little") + text for text in array.flat)
    else:
        array = np.asarray(value)
        data = array.tobytes()
    return {"dtype": dtype, "shape": list(array.shape), "sha256": hashlib.sha256(data).hexdigest()}


def write_expected(open_path, file_format, tensors, **more):
    """Write what a reader must find at `open_path`."""
    expected = {"open": open_path, "format": file_format, **more, "tensors": tensors}
    Path("expected.json").write_text(json.dumps(expected, sort_keys=True) + "\n")
