"""Record hard inputs for the ops that an ONNX export computes by an algorithm of its own.

A few other cases show which rules of TensorFlow 1.15 its successor keeps.
"""

import numpy as np
import tensorflow.compat.v1 as tf
from _graphs.ops import built, case, f32, i32, noise, record_all

RANDOM = np.random.RandomState(0)


def normal(*shape):
    return np.float32(RANDOM.randn(*shape))


def forward(op, *inputs, **settings):
    case(op, *inputs, gradients=False, **settings)


def logarithm(op, *inputs):
    """The tests' tolerance would otherwise not see an error in a tiny result."""
    raw = getattr(tf.math, op.lower())
    built(op, lambda *xs: tf.log(raw(*xs)), *inputs, gradients=False)


# Few classes and narrow beams make the order of pruning matter. Some labels are all but certain.
for width, classes, scale in ((2, 3, 1), (5, 3, 1), (8, 6, 2), (16, 40, 4)):
    search = {"beam_width": width, "top_paths": 2, "merge_repeated": width == 8}
    logits = np.float32(np.float16(scale * normal(30, 6, classes)))
    forward("CTCBeamSearchDecoder", logits, i32(30, 2, 17, 29, 8, 30), **search)


def loss(logits, indices, labels, lengths):
    return tf.nn.ctc_loss(tf.SparseTensor(indices, labels, [4, 5]), logits, lengths)


# Repeats that only just fit, and a labelling so unlikely that its probability underflows,
# though that of no single step does
ROWS = [[1, 1, 1], [0, 1], [0, 2, 2, 1, 0], [2]]
places = np.int64([(n, k) for n, row in enumerate(ROWS) for k in range(len(row))])
labels = i32(*(label for row in ROWS for label in row))
built(
    "CTCLoss",
    loss,
    *(normal(40, 4, 4) * f32(1, 1, 15, 1)[:, None], places, labels, i32(5, 9, 40, 1)),
    gradients=False,
)

# The blank and higher numbers pad a row.
padded = np.where(np.isin(np.arange(len(labels)), [2, 8, 9]), [3] * 9 + [7, 3], labels)
built("CTCLoss", loss, noise(6, 4, 4), places, np.int32(padded), i32(5, 6, 6, 1))

# Without a search for pivots, the first of these divides by 0, and the second by nearly 0.
PIVOTS = f32([[0, 2, 1], [0, 0, 3], [4, 1, 0]], [[1e-20, 1, 2], [1, 1, 0], [3, 0, 1]])
forward("MatrixInverse", PIVOTS)
forward("MatrixSolve", PIVOTS, noise(2, 3, 5))
forward("LogMatrixDeterminant", np.concatenate([PIVOTS * 1e15, PIVOTS[:1] * f32(1, 0, 1)]))
for full in (False, True):
    for shape in ((2, 5, 3), (2, 3, 5)):
        forward("Qr", normal(*shape), full_matrices=full)
forward("Qr", f32([2, 1, 0], [0, -3, 1], [0, 0, -1]))  # nothing to reflect


def product(x):
    values, left, right = tf.svd(x)
    return values, tf.matmul(left * values[:, None], right, transpose_b=True)


def whitening(x):
    values, vectors = tf.linalg.eigh(x)
    return values, tf.matmul(vectors * tf.rsqrt(values)[:, None], vectors, transpose_b=True)


built("Svd", product, np.stack([normal(6, 4), normal(6, 1) @ normal(1, 4)]), gradients=False)
REPEATED = np.float32(np.eye(4) + 1)
built("SelfAdjointEigV2", whitening, np.stack([REPEATED, REPEATED * 0.5]), gradients=False)

for op in ("BesselI0e", "BesselI1e"):
    forward(op, f32(0, 1e-20, -0.5, 8, 19.9, -20, 20.1, 300, -1e6))
logarithm("Zeta", f32(1.01, 2, 20, 3.5), f32(1, 1e4, 9, 1e-3))
forward("Erfinv", f32(-1, -0.999, -0.5, 0, 1e-20, 0.6, 0.99, 1))
forward("Ndtri", f32(0, 1e-37, 1e-10, 0.25, 0.5, 0.9999999, 1))
logarithm("Igamma", f32(0.01, 20, 5, 30), f32(1e-9, 2, 40, 30))
logarithm("Igammac", f32(0.01, 0.5, 5, 30), f32(0.5, 60, 40, 31))
for order in (0.0, 1.0, 3.0):
    forward("Polygamma", f32(0.5, 1, 7.25, 1000), a=order)


def contrast(x):
    """Each point's distance from itself is 0, where the slope of the root is infinite."""
    return tf.norm(x[:, None] - x, axis=-1) * (1 - tf.eye(tf.shape(x)[0]))


built("Sqrt", contrast, noise(3, 2))
built("Sqrt", lambda x: tf.gradients(tf.sqrt(x) * x, x), f32(0.25, 2, 9))
case("Mean", np.uint8([200, 200, 7]), axis=0)
case("FloorDiv", f32(1, -3), f32(0, 2))
case("TruncateDiv", f32(7, -7), f32(2, 2))
forward(
    "NonMaxSuppressionV2",
    np.float32(np.arange(20).reshape(5, 4)),
    f32(*[1] * 5),
    max_output_size=4,
    iou_threshold=0.5,
)
built("Pow", tf.pow, f32(-2, -0.5, 0, 3), f32(2, -3, 2, 0.5))

EDGES = f32(0, -0.0, 1, -1, 2 - 2**-23, 2**-126, 3.4028235e38, np.inf, -np.inf, np.nan)
for dtype in (tf.int32, tf.int16, tf.uint8):
    forward("Bitcast", EDGES, type=dtype)
forward("Bitcast", EDGES.view(np.int32), type=tf.float32)
forward("Bitcast", EDGES.reshape(-1, 2), type=tf.int64)
forward("Bitcast", np.float64([0.1, -1e300, 5e-324]), type=tf.int32)

if __name__ == "__main__":
    record_all("../translation/ops_hard.tar.xz")
