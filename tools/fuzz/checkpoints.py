"""Fuzz the checkpoint readers: `python -m tools.fuzz.checkpoints [--seconds 60] [--seed 0]`.

Each case damages a copy of a recorded checkpoint and reads all of it, in a process with bounded
time and memory. It must end in a CheckpointError or in success. Where the damage is to bytes that
a checksum covers, success must also give the original values.
"""

import argparse
import json
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections import Counter
from functools import cache
from pathlib import Path

from tools.fuzz import tables
from torchport_compat import CheckpointError, open_checkpoint
from torchport_compat.checkpoint import protos
from torchport_compat.checkpoint.locate import TABLE_MAGIC
from torchport_compat.checkpoint.roles import classify
from torchport_compat.checkpoint.table import TableFile
from torchport_compat.checkpoint.tensor_info import OBJECT_GRAPH_KEY

FIXTURES = Path(__file__).parents[2] / "tests/fixtures/checkpoints"
SEEDS = sorted(path.parent.name for path in FIXTURES.glob("*/expected.json"))
EXTREMES = [
    b"\0" * 8,
    b"\xff" * 9 + b"\1",
    b"\xff" * 8 + b"\x7f",
    b"\xff\xff\xff\x7f",
    b"\x80" * 12,
]


def mutate(data: bytes, rng: random.Random) -> bytes:
    """Flip a bit, set a byte, cut the end, drop or repeat a run, or plant an extreme number."""
    at, length = rng.randrange(len(data) or 1), rng.randint(1, 16)
    head, byte, extreme = data[:at], data[at : at + 1] or b"\0", rng.choice(EXTREMES)
    flipped = head + bytes([byte[0] ^ 1 << rng.randrange(8)]) + data[at + 1 :]
    return rng.choice(
        [
            *[flipped] * 4,
            head + rng.randbytes(1) + data[at + 1 :],
            head,
            head + data[at + length :],
            data[: at + length] + data[at:],
            head + extreme + data[at + len(extreme) :],
            head + extreme + data[at + 1 :],
        ]
    )


def reseal(file: Path, rng: random.Random) -> None:
    """Damage a table's content, and give it checksums that hide the damage."""
    records = list(TableFile(file).items())
    choice, at = rng.randrange(5), rng.randrange(len(records))
    if choice < 3:
        records[at] = (records[at][0], mutate(records[at][1], rng))
    data = tables.block(records)
    if choice == 4:
        file.write_bytes(tables.table(mutate(tables.snappy(data), rng), tables.SNAPPY))
    else:
        file.write_bytes(tables.table(mutate(data, rng) if choice == 3 else data))


def damage_object_graph(index: Path, rng: random.Random) -> None:
    """Append a damaged object graph to the only shard, and point the index at it."""
    records, key = dict(TableFile(index).items()), OBJECT_GRAPH_KEY.encode()
    with open_checkpoint(index) as checkpoint:
        graph = mutate(checkpoint[OBJECT_GRAPH_KEY].item(), rng)
    shard, entry = index.with_suffix(".data-00000-of-00001"), protos.BundleEntry()
    stored, length = shard.read_bytes(), len(graph).to_bytes(4, "little")
    tail = tables.checksum(length).to_bytes(4, "little") + graph
    entry.dtype, entry.offset, entry.crc32c = 7, len(stored), tables.checksum(length + tail)
    entry.size = shard.write_bytes(stored + tables.varint(len(graph)) + tail) - len(stored)
    index.write_bytes(
        tables.table(tables.block((records | {key: entry.SerializeToString()}).items()))
    )


def read_everything(path: Path) -> dict[str, object]:
    with open_checkpoint(path) as checkpoint:
        classify(checkpoint), checkpoint.step, checkpoint.keras_config()
        checkpoint.check_files()
        arrays = {name: checkpoint[name] for name in checkpoint if checkpoint.info(name).readable}
    return {
        name: (
            array.shape,
            array.dtype,
            array.tolist() if array.dtype == object else array.tobytes(),
        )
        for name, array in arrays.items()
    }


@cache
def sound_values(name: str) -> dict[str, object]:
    return read_everything(FIXTURES / name)


def run_case(name: str, seed: int, folder: Path) -> str:
    """Damage a copy of one fixture in `folder`. Return "refused" or "read", or raise."""
    rng = random.Random(f"{name} {seed}")
    shutil.copytree(FIXTURES / name, folder, dirs_exist_ok=True)
    path = folder / json.loads((folder / "expected.json").read_text())["open"]
    original = sound_values(name)
    unread = (".json", ".meta", ".pb")
    files = sorted(f for f in folder.rglob("*") if f.is_file() and f.suffix not in unread)
    file = rng.choice([file for file in files if file.name != "checkpoint"])
    is_checksummed = False
    if file.suffix == ".index" and OBJECT_GRAPH_KEY in original and rng.random() < 0.3:
        damage_object_graph(file, rng)
    elif file.read_bytes().endswith(TABLE_MAGIC) and rng.random() < 0.7:
        reseal(file, rng)
    else:
        file.write_bytes(mutate(file.read_bytes(), rng))
        is_checksummed = file.suffix != ".h5"
    try:
        found = read_everything(path)
    except CheckpointError:
        return "refused"
    assert not is_checksummed or found == original, f"wrong values from {file.name}"
    return "read"


def run_bounded(name: str, seed: int, folder: Path) -> str:
    """Run a case in a child process, so that a crash or a hang is a finding and not the end."""
    outcomes = ["refused", "read"]
    if not (child := os.fork()):
        resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
        signal.setitimer(signal.ITIMER_PROF, 10)
        try:
            os._exit(outcomes.index(run_case(name, seed, folder)))
        except BaseException:
            traceback.print_exc(limit=-3)
            os._exit(len(outcomes))
    _, status, usage = os.wait4(child, 0)
    code = os.waitstatus_to_exitcode(status)
    if usage.ru_maxrss > 500 * 1024:
        return "FAILED: memory"
    return outcomes[code] if 0 <= code < len(outcomes) else f"FAILED: status {code}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fixtures", nargs="+", choices=SEEDS, default=SEEDS)
    args = parser.parse_args()
    outcomes, seed, end = Counter[str](), args.seed, time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        for name in args.fixtures:  # so that the children find every library imported
            sound_values(name)
        while time.monotonic() < end:
            for name in args.fixtures:
                outcomes[outcome := run_bounded(name, seed, Path(folder, name))] += 1
                if outcome.startswith("FAILED"):
                    print(f"{outcome} with --fixtures {name} --seed {seed}", flush=True)
            seed += 1
    print(dict(outcomes))
    return any(outcome.startswith("FAILED") for outcome in outcomes)


if __name__ == "__main__":
    sys.exit(main())
