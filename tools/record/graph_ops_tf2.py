"""Record the single ops that TensorFlow 2 added, as graph_ops.py records those of 1.15."""

import numpy as np
import tensorflow as tf
from _graphs.ops import built, case, f32, i32, noise, record_all

for op in ("Erfinv", "Ndtri"):
    case(op, f32(0.125, 0.5, 0.875))
for op in ("BesselI0", "BesselI1"):
    case(op, noise(5))
case("Xlog1py", f32(0.5, -2, 1), f32(3, 0.25, -0.5))
case("Xlog1py", f32(0, 0), f32(-1, 2), gradients=False)
case("CheckNumericsV2", noise(3), message="")
built("Empty", lambda x: x + tf.raw_ops.Empty(shape=[2], dtype=x.dtype, init=True), noise(2))
for number in (0, 3):
    case("ToBool", np.int32(number))

built("MatrixDiagV3", tf.linalg.diag, noise(2, 3))
built(
    "MatrixDiagV3",
    lambda x: x @ tf.eye(tf.shape(x)[1] + tf.cast(x[0, 0] * 0, "int32")),
    noise(2, 3),
)
built("MatrixDiagPartV3", lambda x: tf.linalg.diag_part(x, k=1), noise(2, 3, 4))
built("MatrixSetDiagV3", lambda x, y: tf.linalg.set_diag(x, y, k=-1), noise(3, 3), noise(2))

bounds = {"begin": [1, 0], "end": [2, 4], "strides": [1, 2]}
case("TensorStridedSliceUpdate", noise(3, 4), noise(1, 2), **bounds)
case("TensorStridedSliceUpdate", noise(3, 4), noise(2), **bounds, shrink_axis_mask=1)
for op in ("TensorScatterMax", "TensorScatterMin"):
    case(op, noise(3, 2), i32([2], [0], [2]), noise(3, 2, seed=1) + 0.0625)
    case(op, noise(3, 2), i32([2, 1], [0, 0]), f32(9, -9))

for values in (i32(1, 1, 3, 7), i32([0, 2, 2], [1, 5, 1])):
    case("DenseBincount", values, f32(), size=4, gradients=False)
    case("DenseBincount", values, f32(), size=4, binary_output=True, gradients=False)
    case("DenseBincount", values, noise(*values.shape), size=4, gradients=False)

corners = noise(2, 8, 3, 2) / 8 + 0.25
boxes, scores = np.concatenate([corners, corners + 0.625], -1), noise(2, 8, 3, seed=1)
limits = {"iou_threshold": 0.4, "score_threshold": -0.5, "gradients": False}
case(
    "NonMaxSuppressionV5",
    boxes[0, :, 0],
    scores[0, :, 0],
    max_output_size=4,
    soft_nms_sigma=0.0,
    **limits,
)
for given, total, options in [
    (boxes, 4, {}),
    (boxes[:, :, :1], 9, {"clip_boxes": False}),
    (boxes, 9, {"pad_per_class": True}),
]:
    counts = {"max_output_size_per_class": 2, "max_total_size": total}
    case("CombinedNonMaxSuppression", given, scores, **counts, **limits, **options)


if __name__ == "__main__":
    record_all("../translation/ops_tf2.tar.xz")
