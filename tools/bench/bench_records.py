"""One parsed epoch of TFRecords in CPU seconds, against tf.data; and memory by the file's size.

Usage: bench_records.py [SCALE], where 1 is 200,000 small records and 50,000 images.
"""

import io
import json
import os
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from harness import PEERS, TF2_PYTHON, Sample, compare, run_process
from PIL import Image

from torchport import data

Spec = dict[str, tuple[list[int] | None, str]]

RANDOM = np.random.default_rng(0)
TABLE: Spec = {
    **{f"amount_{n}": ([], "float32") for n in range(6)},
    **{f"count_{n}": ([], "int64") for n in range(6)},
    **{f"optional_{n}": (None, "int64") for n in range(3)},
    **{f"text_{n}": (None, "string") for n in range(2)},
}
PAIR: Spec = {"features": ([9], "float32"), "label": ([], "int64")}
IMAGE: Spec = {"image": ([], "string"), "label": ([], "int64")}
EPOCH = """
import sys
from torchport import data
for _ in data.tfrecord_input_fn(sys.argv[1], {"label": data.VarLenFeature(int)}, shuffle=True): pass
"""


def record(spec: Spec, side: int) -> bytes:
    def value(name: str, shape: list[int] | None, dtype: str) -> object:
        size = RANDOM.integers(3) if shape is None else shape
        if name == "image":
            Image.fromarray(RANDOM.integers(256, size=(side, side, 3), dtype=np.uint8)).save(
                buffer := io.BytesIO(), "JPEG"
            )
            return buffer.getvalue()
        numbers = RANDOM.integers(1000, size=size)
        return numbers.astype(str if dtype == "string" else dtype)

    return data.serialize_example({name: value(name, *kind) for name, kind in spec.items()})


def write(path: Path, spec: Spec, count: int, compression: str = "", side: int = 48) -> None:
    different = [record(spec, side) for _ in range(min(count, 2000 if side < 100 else 50))]
    data.write_tfrecords(path, islice(cycle(different), count), compression)


def tensorflow(path: Path, compression: str, spec: Spec) -> Sample:
    peer = run_process(TF2_PYTHON, PEERS / "record_input.py", path, compression, json.dumps(spec))
    return Sample(float(peer.output))


def ours(path: Path, spec: Spec, *, shuffle: bool = False, first: bool = False) -> Sample:
    features = {
        name: data.VarLenFeature(dtype) if shape is None else data.FixedLenFeature(shape, dtype)
        for name, (shape, dtype) in spec.items()
    }
    make = partial(data.tfrecord_input_fn, path, features, batch_size=256, shuffle=shuffle)
    if first:
        path.touch()  # so that it is indexed again
    else:
        make()
    start = time.process_time()
    for _ in make():
        pass
    return Sample(time.process_time() - start)


def main(folder: Path, scale: float) -> None:
    os.environ["XDG_CACHE_HOME"] = str(folder)
    path = folder / "records"
    for title, spec, count, compression, side in [
        ("17 features", TABLE, 200_000, "", 0),
        ("17 features, GZIP", TABLE, 200_000, "GZIP", 0),
        ("2 features", PAIR, 200_000, "", 0),
        ("2 kB JPEG", IMAGE, 50_000, "", 48),
        ("100 kB JPEG", IMAGE, 2_000, "", 400),
    ]:
        write(path, spec, count := int(count * scale), compression, side)
        contenders = {
            "tf.data": partial(tensorflow, path, compression, spec),
            "torchport": partial(ours, path, spec),
            "torchport, with its index": partial(ours, path, spec, first=True),
            "torchport, shuffled": partial(ours, path, spec, shuffle=True),
        }
        compare(f"{count:,} records, {title}: CPU time of an epoch", contenders, rounds=5)
    contenders = {}
    for count in (int(200_000 * scale), int(2_000_000 * scale)):
        write(folder / str(count), PAIR, count)
        epoch = partial(run_process, sys.executable, "-c", EPOCH, folder / str(count))
        contenders[f"{count:,} records"] = epoch
    compare("A process that reads one shuffled epoch", contenders, rounds=3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), float(sys.argv[1]) if sys.argv[1:] else 1)
