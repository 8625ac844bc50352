"""The digits search, as a whole process with its imports, against AdaNet 0.8.0."""

import argparse
import sys
from itertools import count
from pathlib import Path

from harness import PEERS, TF1_PYTHON, compare, run_process

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/adanet_digits.py"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=5)
    parser.add_argument("--steps", type=int, default=300, help="in each iteration")
    parser.add_argument("--rounds", type=int, default=3, help="each round has its own seed")
    args = parser.parse_args()
    their_seeds, our_seeds = count(), count()
    theirs = TF1_PYTHON, PEERS / "ensemble_search.py", args.iterations, args.steps
    ours = sys.executable, EXAMPLE, "--iterations", args.iterations, "--steps", args.steps
    samples = compare(
        f"AdaNet on the digits: {args.iterations} iterations of {args.steps} steps",
        {
            "AdaNet 0.8.0": lambda: run_process(*theirs, next(their_seeds)),
            "torchport": lambda: run_process(*ours, "--seed", next(our_seeds)),
        },
        rounds=args.rounds,
    )
    for name, taken in samples.items():
        scores = ", ".join(f"{float(sample.output.split()[-1]):.3f}" for sample in taken)
        print(f"  accuracy of {name}: {scores}")


if __name__ == "__main__":
    main()
