"""`Estimator.train` beside TensorFlow 1.15's, at batch 64 with Adam, summaries and checkpoints on.

Each contender runs in a process of its own. A sample is the median, over windows of steps, of the
time per step; the first window is left out.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import PEERS, TF1_PYTHON, compare, median_seconds, run_process

OURS = (sys.executable, Path(__file__).with_name("training_steps.py"))
WINDOWS = {"mlp": (100, 15), "conv": (4, 10), "lstm": (10, 10)}  # steps in one, and how many


def sample(*command):
    done = run_process(*command)
    return replace(done, seconds=float(done.output.split()[-1]))


def ours(contender, model):
    return partial(sample, *OURS, contender, model, *WINDOWS[model])


def print_ratios(samples, *pairs):
    for own, peer in pairs:
        print(
            f"  {own} / {peer}: {median_seconds(samples[own]) / median_seconds(samples[peer]):.2f}"
        )


def one_process(model, rounds):
    peer = (TF1_PYTHON, PEERS / "estimator_steps.py", model, *WINDOWS[model])
    contenders = {
        "TensorFlow 1.15 Estimator": partial(sample, *peer),
        "torchport Estimator": ours("estimator", model),
        "bare torch loop": ours("bare", model),
        "torchport, stock Trainer": ours("stock", model),
        "plain LightningModule": ours("lightning", model),
    }
    print_ratios(
        compare(f"Training step: {model}", contenders, rounds),
        ("torchport Estimator", "bare torch loop"),
        ("torchport, stock Trainer", "plain LightningModule"),
    )


def two_processes(model, rounds):
    contenders = {
        "plain DDP, 128 examples": ours("ddp", model),
        "torchport, 128 examples": ours("two-processes", model),
        "one process, 64 examples": ours("one-thread", model),
        "two of those side by side": ours("side-by-side", model),
    }
    samples = compare(f"Step on two processes of one thread: {model}", contenders, rounds)
    _, two, one, apart = map(median_seconds, samples.values())
    print(f"  Two processes have {2 * one / two:.2f} times the throughput of one.")
    print(f"  Two that exchange nothing have {2 * one / apart:.2f} times.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*WINDOWS, "scaling", "memory"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for model in (job for job in args.jobs if job in WINDOWS):
        one_process(model, args.rounds)
    for model in ("mlp", "conv") if "scaling" in args.jobs else ():
        two_processes(model, args.rounds)
    for model in WINDOWS if "gpu" in args.jobs else ():
        contenders = {
            "bare torch loop, with torch's default TF32": ours("bare-gpu", model),
            "torchport Estimator": ours("gpu", model),
            "torchport Estimator, asked for TF32": ours("gpu-tf32", model),
        }
        compare(f"Training step on CUDA: {model}", contenders, args.rounds)
    if "memory" in args.jobs:
        sizes = run_process(*OURS, "memory", 100_000).output
        print(f"\nResident MB at every 10,000th of 100,000 steps\n  {sizes}")


if __name__ == "__main__":
    main()
