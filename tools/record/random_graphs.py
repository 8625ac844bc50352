"""Record seeded random graphs as `graph_ops.py` records ops: random_graphs.py [FOLDER FIRST COUNT].

Without arguments it records the seeds that tests/translation keeps. tools/fuzz/translations.py runs
it on any others.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from _archive import pack
from _graphs.moves import Builder
from _graphs.ops import record

KEPT = (*range(30),)  # a sample, and then each seed that has shown a fault


def record_seed(seed, folder):
    builder, stem = Builder(seed), folder / f"seed-{seed}"
    shape = [builder.pick(2, 3, 4, 5) for _ in range(builder.pick(2, 3, 3, 4, 4))]
    free = builder.pick((), (0,), (0,), range(len(shape) - 1))
    try:
        record(builder.build, [builder.numbers(*shape) * 2], stem, free=free)
    except (ValueError, TypeError, NotImplementedError, tf.errors.OpError):
        return  # TensorFlow cannot build or run it
    with np.load(stem.with_suffix(".npz")) as tensors:
        if not all(np.isfinite(tensor).all() and tensor.size for tensor in tensors.values()):
            stem.with_suffix(".pb").unlink()


def main(arguments):
    if arguments:
        folder, first, count = Path(arguments[0]), int(arguments[1]), int(arguments[2])
        for seed in range(first, first + count):
            record_seed(seed, folder)
        return
    with tempfile.TemporaryDirectory() as root:
        for seed in KEPT:
            record_seed(seed, Path(root))
        pack(Path(root), "../translation/random.tar.xz")


if __name__ == "__main__":
    main(sys.argv[1:])
