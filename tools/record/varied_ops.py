"""Record the cases of graph_ops.py again on other inputs: varied_ops.py [FOLDER FIRST COUNT].

Without arguments it records the variants that tests/translation keeps. `tools/fuzz/translations.py
--ops` runs it on any others. The numbers count through a shuffled list of all variants.
"""

import os
import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import tensorflow as tf
from _archive import pack
from _graphs import ops_arrays, ops_layers, ops_math  # noqa: F401
from _graphs.ops import CASES, record, words

# The edges of each op's first case, all that read a size, and the others that have shown a fault
KEPT = r"""\w+-0-(ties|masked|no_rows|below|above|int32|uint\d+)  .*-free
    (Dilation2D|MaxPool|MaxPoolWithArgmax)-\d-u?int8  \w+Segment(Max|Min)-.*-infinite
    (Sqrt|Rsqrt|Reciprocal)Grad-0-zeros  Reshape-6-no_rows  Arg(Max|Min)-1-uint64"""
_TIED = "(zeros|ties|masked|infinite)"
_EMPTY = "no_(rows|columns)"
# docs/ops.md lists these differences.
DIFFERENT = rf"""(Random|TruncatedNormal|Multinomial).*
    (CTCBeamSearchDecoder|NonMaxSuppression|MaxPool3D|RGBToHSV|Svd|Digamma).*-{_TIED}
    (CropAndResize|CumulativeLogsumexp|LinSpace|LogMatrixDeterminant|Pow)-.*-infinite
    (Cholesky|Matrix(Inverse|TriangularSolve)|Qr|SelfAdjoint|Svd|AvgPool3D|BesselI1e).*-float16
    EuclideanNorm-.*int\d+  Mean-.*-uint\d+  TruncateDiv-.*-float\d+  DynamicStitch-1-float\d+
    (Dilation2D|SegmentMean|ResizeBicubic)-.*-uint16  (Relu\w*|RightShift)-.*-uint64
    (Max|Min)-(0|1|10)-no_rows  (Max|Min)-7-free
    (I?R?FFT|AudioSpectrogram|Dilation2D|GatherTree).*-{_EMPTY}
    (\w+Pool|Conv|Depthwise|InTopK|Softmax\w+|Reshape|SparseReshape|Mean-6).*-no_columns"""
# TensorFlow should refuse these inputs, or its result is a fault of 1.15, such as stray memory.
# It runs uint32 and uint64 through XLA, which settles ties in its own way.
UNSOUND = rf"""\w*DynamicStitch-0-(above|no_rows)  (SparseReshape|UnravelIndex)-.*-below
    FakeQuantWithMinMaxVars.*-{_TIED}  (NonMaxSuppression|ResizeBicubic).*-float16
    (AccumulateNV2-.|DepthwiseConv2dNative-.|FusedBatchNorm\w*-[12]|GatherV2-13)-no_rows
    (Arg(Max|Min)-0|TopKV2-.|ClipByValue-1)-uint(32|64)"""
REFUSALS = ValueError, TypeError, IndexError, OverflowError, NotImplementedError, tf.errors.OpError


def drawn(choices, inputs):
    random = np.random.RandomState(0)
    return [
        np.asarray(random.choice(choices, x.shape), x.dtype) if x.dtype.kind == "f" else x
        for x in inputs
    ]


def emptied(axis, inputs):
    """No elements along one axis of the first input, and of the others that match it there."""
    size = inputs[0].shape[axis]
    return [x.take([], axis) if x.ndim and x.shape[axis] == size else x for x in inputs]


def retyped(dtype, inputs):
    """The inputs that have the first one's type, in another. Integers wrap around."""
    is_rounded = inputs[0].dtype.kind == "f" and np.dtype(dtype).kind != "f"
    return [
        np.asarray(np.int64(x * 9) if is_rounded else x, dtype) if x.dtype == inputs[0].dtype else x
        for x in inputs
    ]


def shifted(amount, inputs):
    """Indices out of range, which some ops refuse and others pass over."""
    return [np.asarray(x + amount, x.dtype) if x.dtype.kind == "i" else x for x in inputs]


TYPES = words("float64 float16 int64 int32 int8 uint8 uint16 uint32 uint64")
VARIANTS = {
    "zeros": partial(drawn, [0]),
    "ties": partial(drawn, [-2.5, -1, -0.5, 0, 0, 0.5, 1, 1, 2]),
    "masked": partial(drawn, [-2, 0, 0.5]),
    "infinite": partial(drawn, [-np.inf, -1, 0, 0.5, 2, np.inf]),
    "free": list,
    "no_rows": partial(emptied, 0),
    "no_columns": partial(emptied, -1),
    "below": partial(shifted, -2),
    "above": partial(shifted, 2),
    **{dtype: partial(retyped, dtype) for dtype in TYPES},
}
# TensorFlow builds `tf.shape` of a declared size as a constant.
FREE_AXES = {"free": range(5), "no_rows": [0]}


def names():
    """A type matters to an op's first few cases as it does to the others."""
    found = [
        f"{op}-{number}-{variant}"
        for op, cases in CASES.items()
        for number in range(len(cases))
        for variant in VARIANTS
        if number < 3 or variant not in TYPES
    ]
    found = sorted(name for name in found if not is_among(name, f"{DIFFERENT} {UNSOUND}"))
    return np.random.RandomState(0).permutation(found).tolist()


def is_among(name, patterns):
    return any(re.fullmatch(pattern, name) for pattern in words(patterns))


def masked(build):
    """Only its finite outputs, so that the others get a gradient of 0."""

    def finite(y):
        return tf.where(tf.is_finite(y), y, tf.zeros_like(y)) if y.dtype.is_floating else y

    return lambda *xs: [finite(y) for y in tf.nest.flatten(build(*xs))]


def record_variant(name, folder):
    op, number, variant = name.split("-")
    build, inputs, gradients = CASES[op][int(number)]
    build, stem = masked(build) if variant == "masked" else build, folder / name
    inputs, gradients = [np.asarray(x) for x in inputs], gradients and variant != "infinite"
    try:
        varied = VARIANTS[variant](inputs)
        is_same = all(x.dtype == y.dtype and np.array_equal(x, y) for x, y in zip(inputs, varied))
        if is_same and variant != "free":
            return
        graph = record(build, varied, stem, gradients, FREE_AXES.get(variant, ()))
    except REFUSALS:
        return
    # A translation need not repeat TensorFlow's NaNs, nor its infinite gradients.
    tensors = dict(np.load(stem.with_suffix(".npz")))
    defined = {k: x for k, x in tensors.items() if not k.startswith("grad") or np.isfinite(x).all()}
    np.savez(stem.with_suffix(".npz"), **defined)
    is_idle = is_same and not any(node.op in ("Shape", "ShapeN", "Size") for node in graph.node)
    if is_idle or any(np.isnan(x).any() for x in defined.values()):
        stem.with_suffix(".pb").unlink()
        stem.with_suffix(".npz").unlink()


def record_apart(chosen, folder):
    """Some kernels end the process on such inputs, so a new one takes over at the next variant."""
    while chosen:
        reading, writing = os.pipe()
        if not os.fork():
            for name in chosen:
                os.write(writing, b".")
                record_variant(name, folder)
            os._exit(0)
        os.close(writing)
        with open(reading, "rb") as begun:
            chosen = chosen[len(begun.read()) :]
        os.wait()


def main(arguments):
    if arguments:
        folder, first, count = Path(arguments[0]), int(arguments[1]), int(arguments[2])
        record_apart(names()[first : first + count], folder)
        return
    with tempfile.TemporaryDirectory() as root:
        record_apart([name for name in names() if is_among(name, KEPT)], Path(root))
        pack(Path(root), "../translation/ops_varied.tar.xz")


if __name__ == "__main__":
    main(sys.argv[1:])
