"""Fuzz the TFRecord reader and parser: `python -m tools.fuzz.records [--seconds 60] [--seed 0]`.

Each seed damages a batch of random records, and a file of them. The batch must parse as protobuf
parses it. The file must give its true records, up to a RecordError that names it.
"""

import argparse
import random
import resource
import signal
import sys
import tempfile
import time
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from tools.fuzz.checkpoints import mutate
from torchport import data
from torchport_compat.records import RecordFile
from torchport_compat.records.index import RecordIndex
from torchport_compat.records.messages import SequenceExample
from torchport_compat.records.survey import survey

FIELDS = {"int64": "int64_list", "float32": "float_list", "string": "bytes_list"}
NAMES = ["", "a", "b", "ab", "a\0", "é" * 70]


def random_record(rng: random.Random, dtypes: dict[str, str]) -> bytes:
    def values(dtype: str) -> list[object]:
        make = {
            "int64": lambda: rng.randrange(-(2**63), 2**63) >> rng.randrange(64),
            "float32": lambda: rng.gauss(0, 1e3),
            "string": lambda: rng.randbytes(rng.choice([0, 1, 5, 130])),
        }[dtype]
        return [make() for _ in range(rng.choice([0, 1, 1, 2, 40]))]

    context = {name: values(dtype) for name, dtype in dtypes.items() if rng.random() < 0.7}
    lists = {
        name: [values(dtype) for _ in range(rng.randrange(3))]
        for name, dtype in dtypes.items()
        if rng.random() < 0.3
    }
    return data.serialize_example(context, lists)


def damage_record(record: bytes, rng: random.Random) -> bytes:
    """Half the time near the start, where most bytes are tags and lengths."""
    if rng.random() < 0.3:
        return mutate(record, rng)
    at = rng.randrange(min(len(record), rng.choice([30, 10**6])) + 1)
    inserted = rng.choice([b"", rng.randbytes(1), b"\x80", b"\x0a", b"\x12", b"\xff" * 11, record])
    return record[:at] + inserted + record[at + rng.choice([0, 1, 1, 1, 10**6]) :]


def by_protobuf(records: list[bytes], dtypes: dict[str, str]) -> list[dict[str, object]]:
    def values(feature, dtype):
        if feature.WhichOneof("kind") not in (None, FIELDS[dtype]):
            raise DecodeError
        return list(getattr(feature, FIELDS[dtype]).value)

    messages = [SequenceExample.FromString(record) for record in records]
    return [
        {n: [values(m.context.feature[n], d) for m in messages] for n, d in dtypes.items()},
        {
            n: [[values(f, d) for f in m.feature_lists.feature_list[n].feature] for m in messages]
            for n, d in dtypes.items()
        },
    ]


def check_parsing(seed: int) -> str:
    """Return "equal", "refused" or "passed over", or raise."""
    rng = random.Random(seed)
    dtypes = {name: rng.choice(list(FIELDS)) for name in rng.sample(NAMES, 3)}
    records = [random_record(rng, dtypes) for _ in range(rng.randrange(4))]
    if records and rng.random() < 0.8:
        records[-1] = damage_record(records[-1], rng)
        records *= rng.choice([1, 1, 1, 20])  # many records take another route than few
        rng.shuffle(records)
    spec = {name: data.VarLenFeature(dtype) for name, dtype in dtypes.items()}
    assert survey(records).count == len(records)
    try:
        parts = data.parse_sequence_example(records, spec, spec)
        parsed = [{name: value.tolist() for name, value in part.items()} for part in parts]
    except data.ExampleError:
        parsed = None
    try:
        expected = by_protobuf(records, dtypes)
    except DecodeError:
        # Like TensorFlow's, the parser does not look into a feature that is not asked for.
        return "refused" if parsed is None else "passed over"
    assert repr(parsed) == repr(expected), records  # as text, since a value may be NaN
    return "equal"


def check_file(seed: int, path: Path) -> str:
    """Return "read" or "refused", or raise."""
    rng = random.Random(seed)
    sizes = rng.choices([0, 1, 50, 10_000, 300_000], [5, 5, 30, 5, 1], k=rng.randrange(1, 8))
    records, compression = list(map(rng.randbytes, sizes)), rng.choice(["", "GZIP", "ZLIB"])
    data.write_tfrecords(path, records, compression)
    path.write_bytes(mutate(path.read_bytes(), rng))
    outcome, found = "read", []
    try:
        found.extend(data.TFRecordDataset(path))
    except data.RecordError as error:
        assert f"{path} at offset" in str(error)  # noqa: PT017
        outcome = "refused"
    # No checksum covers the order: a whole record may be dropped or repeated, or the file emptied.
    assert set(found) <= set(records)
    if compression and outcome == "read":
        assert found in (records, [])
    if (file := RecordFile(path)).can_seek:
        try:
            index = RecordIndex([file])
            by_number = index.read(np.arange(index.count)) if index.count else []
        except data.RecordError:
            by_number = None
        assert by_number == (found if outcome == "read" else None)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    outcomes, end = Counter[str](), time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in count(args.seed):
            signal.setitimer(signal.ITIMER_PROF, 10)
            try:
                outcomes[f"batches {check_parsing(seed)}"] += 1
                outcomes[f"files {check_file(seed, Path(folder, 'records'))}"] += 1
            except BaseException as error:
                error.add_note(f"FAILED with --seed {seed}")
                raise
            if time.monotonic() > end:
                break
    print(dict(outcomes))
    return 0


if __name__ == "__main__":
    sys.exit(main())
