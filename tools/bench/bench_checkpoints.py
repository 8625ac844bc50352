"""Listing and converting checkpoints, beside tf.train.load_checkpoint and safetensors.

Each figure is a whole process, with checksums on and the files in the page cache.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import wide_model
from harness import PEERS, TF1_PYTHON, TF2_PYTHON, Sample, compare, run_process
from safetensors import safe_open

TENSORFLOW = (TF2_PYTHON, PEERS / "checkpoints.py")
TORCHPORT = (sys.executable, "-m", "torchport")


def converting(command: tuple[object, ...], output: Path) -> Sample:
    output.unlink(missing_ok=True)
    return run_process(*command, output)


def check_equal(ours: Path, theirs: Path) -> None:
    with safe_open(ours, "np") as found, safe_open(theirs, "np") as expected:
        names = expected.keys()
        assert found.keys() == names
        assert all(np.array_equal(found.get_tensor(n), expected.get_tensor(n)) for n in names)


def bench(title: str, count: int, size: int, args: argparse.Namespace, listing: bool) -> None:
    with tempfile.TemporaryDirectory() as name:
        prefix, ours, theirs = (Path(name, f) for f in ("model", "a.safetensors", "b.safetensors"))
        run_process(*TENSORFLOW, "write", prefix, count, size)
        listers = {
            "TensorFlow": partial(run_process, *TENSORFLOW, "list", prefix),
            "torchport": partial(run_process, *TORCHPORT, "inspect", prefix),
        }
        converters = {
            "TensorFlow": partial(converting, (*TENSORFLOW, "convert", prefix), theirs),
            "torchport": partial(converting, (*TORCHPORT, "convert", prefix, "-o"), ours),
        }
        if args.alone:
            del listers["TensorFlow"], converters["TensorFlow"]
        if listing:
            compare(f"List {title}", listers, args.rounds)
        compare(f"Convert {title}", converters, args.rounds)
        if not args.alone:
            check_equal(ours, theirs)


def bench_mapped(rounds: int) -> None:
    """`convert --model` on one large kernel. The figure that matters is its peak memory."""
    shape = (wide_model.INPUTS, wide_model.OUTPUTS)
    with tempfile.TemporaryDirectory() as name:
        prefix = Path(name, "model")
        run_process(TF1_PYTHON, PEERS / "wide_checkpoint.py", prefix, *shape)
        model = ("--model", f"{wide_model.__file__}:make", "--input-shape", f"1,{shape[0]}")

        def job(output: str, *flags: str) -> Callable[[], Sample]:
            command = (*TORCHPORT, "convert", prefix, *model, *flags, "-o")
            return partial(converting, command, Path(name, output))

        contenders = {
            "to .safetensors": job("a.safetensors"),
            "to .ckpt": job("a.ckpt"),
            "with --no-compare": job("a.safetensors", "--no-compare"),
        }
        size = 4 * shape[0] * shape[1] / 2**20
        samples = compare(f"Convert onto a model of {size:,.0f} MB", contenders, rounds)
    assert "translation" in samples["to .ckpt"][0].output
    assert "not compared" not in samples["to .ckpt"][0].output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["stored", "mapped"])
    parser.add_argument("--scale", type=float, default=1, help="times as many tensors")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="time torchport only")
    args = parser.parse_args()
    large, small = round(64 * args.scale), round(20_000 * args.scale)
    if "stored" in args.jobs:
        bench(f"{large / 64:g} GiB in {large} tensors", large, 2**22, args, listing=True)
        bench(f"{small:,} tensors of 1 KiB", small, 256, args, listing=False)
    if "mapped" in args.jobs:
        bench_mapped(args.rounds)


if __name__ == "__main__":
    main()
