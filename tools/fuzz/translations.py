"""Compare the translations of random graphs with TensorFlow 1.15, outputs and gradients.

    python tools/fuzz/translations.py --first 0 --count 500

Each graph is translated plainly and with layers, without the self-check, which would hide a wrong
layer. Add a seed that shows a fault to `KEPT` in tools/record/random_graphs.py. A gradient may also
differ where rounding decides a tie, so look at the graph before you trust a report.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = Path(os.environ.get("TORCHPORT_ENVS", Path.home() / ".cache/torchport"))
TOLERANCE = 1e-4


def compare_all(folder: Path) -> int:
    """Print each difference, and return how many there are."""
    sys.path.insert(0, str(ROOT))
    from tests.helpers.translations import compare_case

    stems, faults = [path.with_suffix("") for path in sorted(folder.glob("*.pb"))], 0
    for stem in stems:
        for lift in (False, True):
            try:
                compare_case(stem, lift, TOLERANCE)
            except Exception as error:
                faults += 1
                how, text = "with layers" if lift else "plain", " ".join(str(error).split())[:250]
                print(f"{stem.name}, {how}: {type(error).__name__}: {text}")
                break
    print(f"{len(stems)} graphs, {faults} of them different")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200, help="how many seeds")
    parser.add_argument("-o", "--output", type=Path, help="a folder in which to keep the graphs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(exist_ok=True)
        recorder = [ENVIRONMENTS / "tf1/bin/python", ROOT / "tools/record/random_graphs.py"]
        command = [*recorder, folder, str(options.first), str(options.count)]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        return int(compare_all(folder) > 0)


if __name__ == "__main__":
    sys.exit(main())
