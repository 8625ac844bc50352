"""Compare the translations of random graphs with TensorFlow 1.15, outputs and gradients.

    python tools/fuzz/translations.py --first 0 --count 500
    python tools/fuzz/translations.py --ops --count 20000

Each graph is translated plainly and with layers, without the self-check, which would hide a wrong
layer. Add a seed that shows a fault to `KEPT` in tools/record/random_graphs.py. A gradient may also
differ where rounding decides a tie, so look at the graph before you trust a report.

With --ops, the graphs are the tests' single ops on other inputs: zeros, ties, infinities, empty
tensors, indices out of range and other dtypes. tools/record/varied_ops.py makes them.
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
HALF_TOLERANCE = 5e-3  # five steps of float16


def compare_all(folder: Path) -> int:
    """Print each difference, and return how many there are."""
    sys.path.insert(0, str(ROOT))
    from tests.helpers.translations import compare_case

    stems, faults = [path.with_suffix("") for path in sorted(folder.glob("*.pb"))], 0
    for stem in stems:
        for lift in (False, True):
            try:
                compare_case(stem, lift, HALF_TOLERANCE if "float16" in stem.name else TOLERANCE)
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
    parser.add_argument("--ops", action="store_true", help="vary the inputs of single ops")
    parser.add_argument("-o", "--output", type=Path, help="a folder in which to keep the graphs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.output or Path(scratch)
        folder.mkdir(exist_ok=True)
        script = "varied_ops.py" if options.ops else "random_graphs.py"
        recorder = [ENVIRONMENTS / "tf1/bin/python", ROOT / "tools/record" / script]
        command = [*recorder, folder, str(options.first), str(options.count)]
        done = subprocess.run(command, stderr=subprocess.PIPE, text=True)
        if done.returncode:
            sys.exit(done.stderr[-3000:])
        return int(compare_all(folder) > 0)


if __name__ == "__main__":
    sys.exit(main())
