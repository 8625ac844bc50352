"""What the checkpoint tests share: recorded expectations, and checkpoints built by hand."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

from tools.fuzz import tables
from torchport_compat.checkpoint import protos

RECORDED = Path(__file__).parents[2] / "fixtures/checkpoints"


def expectation(name):
    return json.loads((RECORDED / name / "expected.json").read_text())


def copy_of(name, tmp_path):
    return Path(shutil.copytree(RECORDED / name, tmp_path / name))


def sha256(array):
    if array.dtype == object:
        data = b"".join(len(text).to_bytes(8, "little") + text for text in array.flat)
    else:
        data = array.tobytes()
    return hashlib.sha256(data).hexdigest()


def described(checkpoint):
    """Every readable tensor, in the form of expected.json."""
    found = {}
    for name in checkpoint:
        if (info := checkpoint.info(name)).readable:
            array = checkpoint[name]
            assert isinstance(array, np.ndarray)
            assert array.shape == info.shape
            found[name] = {"dtype": info.dtype, "shape": list(array.shape), "sha256": sha256(array)}
    return found


def entry(shape, **fields):
    """An index entry of float32, unless the fields say otherwise."""
    dimensions = (b"\x08" + tables.varint(size % 2**64) for size in shape)
    encoded = b"".join(b"\x12" + tables.varint(len(size)) + size for size in dimensions)
    return protos.BundleEntry(**{"dtype": 1, "shape": encoded, **fields}).SerializeToString()


def write_index(prefix, entries, data=b"", **header):
    records = {b"": protos.BundleHeader(num_shards=1, **header).SerializeToString(), **entries}
    Path(f"{prefix}.index").write_bytes(tables.table(tables.block(sorted(records.items()))))
    Path(f"{prefix}.data-00000-of-00001").write_bytes(data)
    return prefix


def write_bundle(prefix, arrays, **header):
    entries, data = {}, b""
    for name, value in arrays.items():
        array = np.asarray(value)
        dtype = {"float32": 1, "float64": 2, "int32": 3, "int64": 9, "bool": 10}[array.dtype.name]
        place = {"offset": len(data), "size": array.nbytes}
        crc = tables.checksum(array.tobytes())
        entries[name.encode()] = entry(array.shape, dtype=dtype, crc32c=crc, **place)
        data += array.tobytes()
    return write_index(prefix, entries, data, **header)
