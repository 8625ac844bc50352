"""Cases of the ops that make, rearrange and index tensors."""

import numpy as np
import tensorflow as tf

from _graphs.ops import built, case, f32, i32, noise

raw = tf.raw_ops
VECTOR, X, CUBE, EMPTY = noise(5), noise(2, 3), noise(2, 3, 4), noise(0, 3)
ONE, TWO = np.int32(1), np.int32(2)

for op in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike", "Identity", "Snapshot"):
    case(op, CUBE)
    case(op, np.float32(1))
case("Shape", EMPTY, out_type=tf.int64)
built("ZerosLike", lambda x: raw.ZerosLike(x=tf.shape(x)), X)
built("Size", lambda x: raw.Size(input=tf.shape(x)), X)
built("Shape", lambda x: raw.Shape(input=tf.shape(x)), X)
built("ShapeN", lambda *xs: tf.shape_n(xs), X, CUBE)
built("IdentityN", lambda *xs: tf.identity_n(xs), X, CUBE)
built("StopGradient", lambda x: tf.stop_gradient(x) * x, X)
built("StopGradient", lambda x: tf.stop_gradient(tf.shape(x)), X)
case("PreventGradient", X)
case("CheckNumerics", X, message="x")
case("EnsureShape", X, shape=[None, 3])
case("DeepCopy", X)

for shape in ([-1], [4, -1], [2, 1, 12]):
    case("Reshape", CUBE, shape=shape)
case("Reshape", f32(3), shape=i32())
case("Reshape", EMPTY, shape=[-1, 1, 3])
case("Reshape", CUBE, i32(6, -1))
built("Reshape", lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), CUBE)
built("Reshape", lambda x, y: tf.reshape(x, tf.shape(y)), noise(6), X)
built("Reshape", lambda x: tf.reshape(x, tf.concat([[-1], tf.shape(x)[2:]], 0)), CUBE)
built("Reshape", lambda x: tf.reshape(tf.shape(x), [-1, 1]), CUBE)
for axis in (0, -1, -3, [1]):
    case("ExpandDims", X, axis=axis)
built("ExpandDims", lambda x: tf.expand_dims(tf.shape(x)[0], 0), X)
for axes in ([], [0], [-2, 0]):
    case("Squeeze", noise(1, 3, 1, 2), axis=axes)
built("Squeeze", lambda x: tf.squeeze(tf.shape(x)[:1]), X)
for order in ([2, 0, 1], [0, 2, 1], [1, 0, 2], [0, 1, 2]):
    case("Transpose", CUBE, perm=order)
case("Transpose", CUBE, i32(1, 2, 0))
built("Transpose", tf.transpose, X)
built("ConjugateTranspose", lambda x: tf.linalg.adjoint(tf.complex(x, x * x)), X)
built("ConcatV2", lambda *xs: tf.concat(xs, -2), X, EMPTY, X * X)
built("ConcatV2", lambda x: tf.concat([x, [[1.0], [2.0]]], 1), X)
built("ConcatV2", lambda x, y: tf.concat([tf.shape(x), [7], y], 0), X, i32(8, 9))
built("Concat", lambda *xs: raw.Concat(concat_dim=1, values=xs), X, X * X)
for axis in (0, -1):
    built("Pack", lambda *xs, axis=axis: tf.stack(xs, axis), X, X * X)
    built("Unpack", lambda x, axis=axis: tf.unstack(x, axis=axis), CUBE)
built("Pack", lambda x, y: tf.stack([tf.shape(x)[0], 7, y]), X, TWO)
built("Pack", lambda x: tf.stack([x, 0.5]), np.float32(2))
built("Pack", lambda x: tf.stack([tf.shape(x), [0, 1]], 1), X)
built("Unpack", lambda x: tf.unstack(tf.shape(x)), CUBE)
built("Unpack", tf.unstack, noise(1, 3))
case("Split", CUBE, axis=-1, num_split=2)
case("Split", CUBE, axis=1, num_split=1)
case("Split", EMPTY, axis=0, num_split=2)
built("Split", lambda x: tf.split(tf.shape(x), 3), CUBE)
case("SplitV", CUBE, size_splits=[1, 0, 3], axis=2, num_split=3)
case("SplitV", CUBE, size_splits=[-1, 1], axis=1, num_split=2)
case("SplitV", CUBE, i32(1, -1), axis=2, num_split=2)
case("Tile", X, multiples=[2, 3])
case("Tile", X, multiples=[0, 1], gradients=False)
built("Tile", lambda x: tf.tile(x[:1], [tf.shape(x)[0], 1]), X)
case("BroadcastTo", noise(3, 1), shape=[2, 3, 4])
built("BroadcastTo", lambda x, y: tf.broadcast_to(x, tf.shape(y)), np.float32(2), X)
case("BroadcastArgs", i32(2, 1, 3), i32(4, 1))
case("BroadcastGradientArgs", i32(2, 1, 3), i32(4, 1))
case("BroadcastGradientArgs", i32(2, 1, 3), i32(2, 1, 3))
case("InvertPermutation", i32(2, 0, 3, 1))
for margins in ([[0, 0], [1, 2], [0, 0]], [[1, 0], [2, 1], [0, 3]], [[0, 0]] * 3):
    case("Pad", CUBE, paddings=margins)
    case("PadV2", CUBE, paddings=margins, constant_values=-1.5)
    for mode in ("REFLECT", "SYMMETRIC"):
        case("MirrorPad", CUBE, paddings=margins, mode=mode)
case("Pad", X, i32([1, 0], [2, 3]))
case("PadV2", X, i32([1, 0], [2, 3]), np.float32(4), gradients=False)
case("MirrorPad", i32(1, 2, 3), i32([3, 2]), mode="SYMMETRIC")
built("Pad", lambda x: tf.pad(x, [[0, 5 - tf.shape(x)[0]], [1, 0]]), X)
case("Reverse", CUBE, dims=[True, False, True])
for axes in ([-1], [0, 1], i32()):
    case("ReverseV2", CUBE, axis=axes)
built("ReverseV2", lambda x: tf.reverse(tf.shape(x), [0]), CUBE)
case("ReverseSequence", CUBE, i32(2, 0), seq_dim=1)
case("ReverseSequence", CUBE, np.int64([2, 1, 0, 2]), seq_dim=0, batch_dim=2)
case("Roll", CUBE, shift=[1, -5], axis=[1, 2])
case("Roll", CUBE, ONE, axis=-1)
for value in (0.0, 1.0, -2.5, 0, 7, True, np.float64(0.1)):
    built("Fill", lambda x, value=value: tf.fill([tf.shape(x)[0], 2], value), X)
case("Fill", i32(2, 0, 3), np.float32(2))
case("Fill", np.float32(2), dims=[2, 3])
built("Fill", lambda x: tf.fill([2], tf.shape(x)[0]), X)
built("Fill", lambda x: tf.fill(tf.shape(x), tf.shape(x)[1]), X)
case("Range", np.int32(7), np.int32(-2), np.int32(-3))
case("Range", np.float32(0.5), np.float32(2), np.float32(0.3))
case("Range", np.int64(0), np.int64(0), np.int64(1))
built("Range", lambda x: tf.range(tf.shape(x)[1]), X)
built("Range", lambda x: tf.range(1, tf.size(x), 2), X)
case("LinSpace", np.float32(-1), np.float32(2), num=7)
built("LinSpace", lambda x: tf.linspace(-1.0, 1.0, tf.shape(x)[1]), X)
case("LinSpace", ONE, start=3.0, stop=4.0)
for axis in (-1, 0, 1):
    case("OneHot", i32([0, 2], [-1, 3]), depth=3, on_value=1.0, off_value=0.0, axis=axis)
case("OneHot", np.uint8([0, 2]), np.int32(3), on_value=5, off_value=-1)
case("OneHot", np.int64(1), depth=3, on_value=True, off_value=False)
case("OneHot", i32(1, 0), TWO, np.float32(0.9), np.float32(0.1))

case("Slice", CUBE, begin=[0, 1, 1], size=[-1, 2, -1])
case("Slice", CUBE, begin=[1, 3, 0], size=[1, 0, 2])
case("Slice", CUBE, i32(1, 0, 2), i32(1, -1, 2))
built("Slice", lambda x: tf.slice(x, [0, 0, 1], [-1, tf.shape(x)[0], 2]), CUBE)
built("Slice", lambda x: tf.slice(tf.shape(x), [1], [2]), CUBE)
S = np.s_
for index in (
    *(S[0], S[-1, :, 2], S[:, 1:], S[..., :-1], S[:, None, ..., None], S[1, ..., None, -2]),
    *(S[:, ::2, 1::3], S[::-1], S[:, ::-1, 0], S[..., 2::-1], S[:, :0:-1], S[..., -1:0:-2]),
    *(S[None, 0, ::-1], S[:, 5:], S[:, 2:1], S[..., -9:9], S[..., 9:-9:-3], S[:, 0:2:-1], S[...]),
):
    built("StridedSlice", lambda x, index=index: x[index], CUBE)
for index in (S[0], S[-1], S[1:], S[::-1], S[:-1], S[None], S[2:0:-1]):
    built("StridedSlice", lambda x, index=index: tf.shape(x)[index], CUBE)
built("StridedSlice", lambda x, i: (x[i], x[:, i:], x[..., : i + 1], x[..., i::-1]), CUBE, ONE)
built("StridedSlice", lambda x: x[:, tf.shape(x)[1] - 1, : tf.shape(x)[0]], CUBE)
case("StridedSlice", CUBE, i32(1, 2), i32(2, 0), strides=[1, -1])
case("StridedSlice", CUBE, begin=[1, 1], end=[0, 0], strides=[1, 1], shrink_axis_mask=1, end_mask=3)
case(
    "StridedSlice", X, begin=[0, 0], end=[1, 1], strides=[1, 1], shrink_axis_mask=1, new_axis_mask=1
)

PICKS = i32([1, 0], [1, 1])
case("Gather", CUBE, PICKS)
for axis in (0, 1, -1):
    case("GatherV2", CUBE, PICKS, axis=axis, gradients=axis != -1)
    case("GatherV2", CUBE, indices=1, axis=axis, gradients=axis != -1)
    case("GatherV2", CUBE, np.int64([1, 1, 0]), axis=axis)
case("GatherV2", CUBE, indices=[1, 0], axis=1)
case("GatherV2", X, i32(), axis=0)
case("GatherV2", VECTOR, TWO, axis=0)
built("GatherV2", lambda x: tf.gather(tf.shape(x), [2, 0]), CUBE)
built("GatherV2", lambda x, i: tf.gather(x, i, batch_dims=1), CUBE, PICKS)
# TensorFlow 1.15 takes the gradient of this one as if it had no batch_dims.
built("GatherV2", lambda x, i: tf.gather(x, i, axis=2, batch_dims=1), CUBE, PICKS, gradients=False)
built("GatherV2", lambda x: tf.boolean_mask(x, x[..., 0] > 0), CUBE)
for indices in (PICKS, PICKS[..., None], i32(1, 2, 3), np.zeros((2, 0), np.int32)):
    case("GatherNd", CUBE, indices, gradients=indices.size > 3)
case("ScatterNd", i32([1], [3], [1]), noise(3, 2), shape=[4, 2])
case("ScatterNd", PICKS, f32(2, 3), i32(2, 3))
for op in ("TensorScatterUpdate", "TensorScatterAdd", "TensorScatterSub"):
    case(op, CUBE, PICKS, noise(2, 4))
case("TensorScatterAdd", VECTOR, i32([1], [1]), f32(2, 3))
case("SparseToDense", PICKS, i32(2, 3), f32(2, 3), default_value=-1.0)
case("SparseToDense", i32(1, 3), output_shape=[5], sparse_values=1.0, default_value=0.0)
case("SparseToDense", TWO, output_shape=[3], sparse_values=True, default_value=False)
for array in (CUBE > 0, i32(0, 3, 0, -1), np.zeros((2, 2), bool)):
    case("Where", array)
for op in ("Unique", "UniqueWithCounts"):
    case(op, i32(4, 1, 4, 7, 1, 1, 0))
    case(op, f32(2, -1, 2), out_idx=tf.int64, gradients=False)
    case(op, i32())
case("ListDiff", i32(4, 1, 4, 7, 0), i32(7, 1, 9))
case("DynamicPartition", CUBE, i32([0, 2, 0], [2, 2, 0]), num_partitions=3)
for op in ("DynamicStitch", "ParallelDynamicStitch"):
    stitch = getattr(raw, op)
    built(op, lambda i, x, y, f=stitch: f(indices=[i, 1], data=[x, y]), i32(2, 0), X, X[0] * 2)
built("DynamicStitch", lambda *xs: tf.dynamic_stitch([[0, 1], [1]], xs), i32(1, 2), i32(3))
case("Bucketize", f32([-1, 0, 0.5], [1, 2, 9]), boundaries=[0.0, 1.0, 5.0])
case("Bucketize", i32(0, 1, 2), boundaries=[0.5, 2.0])
for op in ("LowerBound", "UpperBound"):
    case(op, f32([0, 1, 1, 3], [2, 2, 2, 2]), f32([1, 4], [2, 0]))
case("UnravelIndex", i32(0, 7, 23), dims=[2, 3, 4])
case("UnravelIndex", np.int32(7), i32(2, 3, 4))

# Only the distribution of these can agree, which is what their tests compare.
MANY = i32(50, 40)
for op in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal"):
    case(op, MANY, dtype=tf.float16, seed=1)
case("RandomUniformInt", MANY, minval=-2, maxval=3, seed=1)
case("Multinomial", f32([0, 1, -1], [0, 0, 2]), num_samples=1000, seed=1)
case("RandomShuffle", np.arange(2000, dtype=np.int32) // 500, seed=1)

PLACES, SHAPE = np.int64([[0, 1], [2, 0], [2, 2]]), np.int64([4, 3])
SPARSE = PLACES, noise(3), SHAPE
case("SparseFillEmptyRows", *SPARSE, np.float32(7))
case("SparseFillEmptyRows", PLACES[::-1], *SPARSE[1:], np.float32(7))
case("SparseFillEmptyRows", PLACES[:0], noise(0), SHAPE, np.float32(7))
for shape in ([-1], [2, -1, 2], [3, 4]):
    case("SparseReshape", PLACES, SHAPE, np.int64(shape))
case("SparseTensorDenseAdd", *SPARSE, noise(4, 3))
for op in ("SparseDenseCwiseMul", "SparseDenseCwiseDiv"):
    case(op, *SPARSE, noise(4, 3))
    case(op, *SPARSE, noise(4, 1))
case("SparseReduceSum", *SPARSE, reduction_axes=[1])
case("SparseReduceSum", *SPARSE, reduction_axes=-2, keep_dims=True)
built("Where", lambda x: tf.boolean_mask(x, x[:, 0] > x[0, 0]), noise(5, 3))
built("Where", lambda x: tf.boolean_mask(x, x[..., 0] > 0), CUBE)
built("Where", lambda x: tf.boolean_mask(x, x[0] > 0, axis=1), X)
built(
    "SparseFillEmptyRows",
    lambda table, *ids: tf.nn.safe_embedding_lookup_sparse(table, tf.SparseTensor(*ids)),
    *(noise(5, 2), PLACES, np.int64([4, -1, 1]), SHAPE),
)
built("Fill", lambda x: tf.where(x > 0, x, tf.fill(tf.shape(x) + 0, tf.float32.min)), X)
built("Maximum", lambda x: tf.maximum(tf.minimum(x, tf.float32.max), tf.float32.min), X)
