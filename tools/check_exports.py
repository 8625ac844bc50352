"""Export every recorded translation to ONNX, and compare it with TensorFlow's outputs.

    python tools/check_exports.py [--parts public models ops] [--only NAME...] [--shard 1/2]

The public models are the graphs in $TORCHPORT_SHARED. The others, and the cases of single ops, are
the tests' fixtures.
"""

import argparse
import os
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))

from tests.helpers.archives import FIXTURES, unpacked  # noqa: E402
from tests.helpers.translations import compare_case_export, compare_export  # noqa: E402

# Recorded models that draw random numbers, or that do not translate
APART = ("module-sampling", "module-table", "module-words", "holes-", "lambda_")
PARTS = ("public", "models", "ops")


def cases(part: str) -> list[Path]:
    """The folders of models, or the stems of ops' files."""
    if part == "ops":
        stems = [file.with_suffix("") for file in recorded("ops*", "*.pb")]
        return [stem for stem in stems if stem.name.count("-") == 1 or stem.name.endswith("-free")]
    if part == "models":
        return [
            file.parent
            for file in recorded("*", "*/io.npz")
            if not file.parent.name.startswith(APART)
        ]
    shared = os.environ.get("TORCHPORT_SHARED")
    return sorted(file.parent for file in Path(shared).glob("graphs/*/io.npz")) if shared else []


def recorded(archives: str, pattern: str) -> Iterator[Path]:
    for archive in sorted(FIXTURES.glob(f"translation/{archives}.tar.xz")):
        yield from sorted(unpacked(archive.relative_to(FIXTURES)).glob(pattern))


def shard(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return slice(index - 1, None, count)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", default=[""], help="names, or their beginnings")
    parser.add_argument("--shard", type=shard, default="1/1", help="K/N: the Kth of every N cases")
    parser.add_argument("--slow", type=float, default=30, help="name cases of more seconds")
    options, faults = parser.parse_args(), 0
    warnings.filterwarnings("ignore", "The outputs .* are random")
    for part in options.parts:
        compare = compare_case_export if part == "ops" else compare_export
        counts = dict.fromkeys(("exported", "wrong"), 0)
        chosen = [case for case in cases(part) if case.name.startswith(tuple(options.only))]
        for case in chosen[options.shard]:
            start = time.perf_counter()
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    compare(case, Path(scratch))
                counts["exported"] += 1
            except Exception as error:
                counts["wrong"] += 1
                print(f"{case.name}: {' '.join(str(error).split())[:400]}", flush=True)
            if (seconds := time.perf_counter() - start) > options.slow:
                print(f"{case.name} took {seconds:.0f} s", flush=True)
        print(f"{part}: {', '.join(f'{n} {what}' for what, n in counts.items())}", flush=True)
        faults += counts["wrong"]
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
