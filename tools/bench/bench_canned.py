"""A step of the canned estimators on an embedding of ten million rows, against TensorFlow 1.15.

Usage: bench_canned.py [ROWS]
"""

import sys
from functools import partial

from harness import PEERS, TF1_PYTHON, Sample, compare, run_process

STEPS = 1000


def step(python: object, *arguments: object) -> Sample:
    done = run_process(python, PEERS / "canned_steps.py", *arguments, STEPS)
    return Sample(float(done.output), done.peak_mb)


def main(rows: int) -> None:
    for kind in ("DNNClassifier", "DNNLinearCombinedClassifier"):
        contenders = {
            "TensorFlow 1.15": partial(step, TF1_PYTHON, "tensorflow", kind, rows),
            "torchport": partial(step, sys.executable, "torchport", kind, rows),
        }
        compare(f"{kind}: a step of 256 examples, {rows:,} rows of 16", contenders, rounds=3)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000_000)
