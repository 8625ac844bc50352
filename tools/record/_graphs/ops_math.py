"""Cases of elementwise ops, reductions and linear algebra."""

import numpy as np
import tensorflow as tf

from _graphs.ops import built, case, f32, i32, noise, words

X, CUBE = noise(2, 3), noise(2, 3, 4)
EDGES = f32(-30, -6, -2.5, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, 6, 7, 30)
SPECIAL = f32(-np.inf, -1, 0, 2, np.inf, np.nan)
POSITIVE, UNIT = f32(0.125, 0.5, 1, 2.5, 9), f32(-0.875, -0.25, 0, 0.5, 0.75)
SIGNED, DIVISORS = i32(7, -7, 7, -7, 0, 6, -6), i32(2, 2, -2, -2, 3, 3, 3)
BYTES, FLAGS = np.uint8([0, 3, 128, 200, 255]), np.array([[1, 0, 1], [0, 0, 1]], bool)
TIES, EMPTY = f32([1, 3, 3, 0], [2, 2, 2, 2], [0, -1, -1, 5]), noise(0, 3)

for op in words("""
    Abs Neg Sign Square Exp Expm1 Sin Cos Tan Atan Sinh Cosh Tanh Asinh Erf Erfc Floor Ceil
    Round Rint BesselI0e BesselI1e Sigmoid Relu Relu6 Elu Selu LeakyRelu Softplus Softsign
"""):
    case(op, EDGES)
for op in ("Sqrt", "Rsqrt", "Log", "Log1p", "Reciprocal", "Inv", "Lgamma", "Digamma"):
    case(op, POSITIVE)
for op in ("Asin", "Acos", "Atanh"):
    case(op, UNIT)
for op in ("IsNan", "IsInf", "IsFinite", "Sign", "Relu", "Log", "Sqrt"):
    case(op, SPECIAL[:-1] if op == "Relu" else SPECIAL, gradients=False)
for op in ("Abs", "Neg", "Sign", "Square", "Invert", "Relu", "Relu6", "Round"):
    case(op, SIGNED)
case("Acosh", POSITIVE + 1)
case("Sqrt", f32(0, 4))
case("LeakyRelu", EDGES, alpha=0.03)
case("LeakyRelu", EDGES, alpha=-0.5)
case("LogicalNot", FLAGS)
case("Invert", BYTES)
for op in ("Softmax", "LogSoftmax"):
    case(op, CUBE * 40)
    case(op, EMPTY)

for op in words("""
    Add AddV2 Sub Mul RealDiv Div Maximum Minimum SquaredDifference
"""):
    case(op, noise(2, 1, 3), noise(4, 1))
    case(op, X, y=0.3)
    case(op, X, x=-2.0)
    case(op, np.float64(X), y=np.float64(0.1))
for op in words("""
    Add Sub Mul Div FloorDiv FloorMod TruncateDiv TruncateMod Mod Maximum Minimum
"""):
    case(op, SIGNED, DIVISORS)
    case(op, np.int64(SIGNED), y=np.int64(-3))
    case(op, DIVISORS, x=-7)
    # Python's integers stand in for shapes.
    raw = getattr(tf.raw_ops, op)
    built(op, lambda x, raw=raw: raw(x=tf.shape(x)[0] - 9, y=tf.shape(x)[1]), X)
    built(op, lambda x, raw=raw: raw(x=tf.shape(x), y=[-2, 2, 3]), CUBE)
for op in ("FloorDiv", "FloorMod", "TruncateMod", "Mod"):
    case(op, np.float32(SIGNED) + 0.5, np.float32(DIVISORS))
case("Atan2", X, X[::-1])
case("Atan2", X, x=-1.0, gradients=False)
case("FloorDiv", f32(1, 6, 0.3), f32(0.1, 0.2, 0.1))  # the rounded quotient is whole
for op in ("Add", "Sub", "Mul", "Div", "FloorDiv"):
    case(op, BYTES, BYTES[::-1] | 1)
for op in ("Maximum", "Minimum"):
    case(op, f32(0, 1, 2, 3), f32(0, 2, 1, 3))
    case(op, EDGES, y=0.0)
    case(op, EDGES, x=0.0)
    case(op, SPECIAL[:-1], y=1.0)
for op in ("DivNoNan", "MulNoNan", "Xdivy"):
    case(op, f32(0, 0, 1, -2), f32(0 if op != "Xdivy" else 1, 2, 0 if op != "Xdivy" else 3, 4))
    case(op, X, y=2.0)
case("MulNoNan", SPECIAL, y=0.0, gradients=False)
case("Xdivy", f32(0, 1), f32(0, 0), gradients=False)
case("Xlogy", f32(0, 0, 1, -2), f32(0, 2, 3, 4))
case("Pow", f32(0.5, 2, 0, 3), f32(2, -1.5, 2, 0))
case("Pow", f32(-2, -2, 0), f32(3, 0.5, 0), gradients=False)
case("Pow", EDGES, y=2.0)
case("Pow", POSITIVE, y=-0.5)
case("Pow", UNIT, x=10.0)
case("Pow", SIGNED, np.abs(DIVISORS))
built("Pow", lambda x: tf.pow(tf.to_float(tf.shape(x)[1]), -0.5) * x, X)
for op in ("Igamma", "Igammac"):
    case(op, POSITIVE, a=POSITIVE[::-1])
case("Zeta", POSITIVE + 1, x=POSITIVE + 1.5)
case("Polygamma", POSITIVE, a=2.0)
case("NextAfter", UNIT + 2, UNIT[::-1] + 2, gradients=False)
built("AddN", lambda *xs: tf.add_n(xs), X, X * X, -X / 2)
built("AccumulateNV2", lambda *xs: tf.raw_ops.AccumulateNV2(inputs=xs, shape=[2, 3]), X, X * X)

for op in ("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"):
    case(op, SPECIAL, SPECIAL[:, None])
    case(op, SIGNED, x=0)
    raw = getattr(tf.raw_ops, op)
    built(op, lambda x, raw=raw: raw(x=tf.shape(x), y=3), CUBE)
    built(op, lambda x, raw=raw: raw(x=tf.shape(x)[1], y=3), CUBE)
case("ApproximateEqual", f32(1, 1, 1), f32(1, 1.05, 1.5), tolerance=0.1)
for op in ("LogicalAnd", "LogicalOr"):
    case(op, FLAGS, FLAGS[0, ::-1])
    case(op, FLAGS, y=True)
    built(op, lambda x, op=op: getattr(tf.raw_ops, op)(x=tf.size(x) > 2, y=x), FLAGS)
built("LogicalNot", lambda x: tf.logical_not(tf.shape(x)[0] > 1), X)
for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    case(op, SIGNED, DIVISORS)
for op in ("LeftShift", "RightShift"):
    case(op, SIGNED, i32(0, 1, 2, 3, 4, 31, 40))
    case(op, BYTES, np.uint8([1, 2, 3, 1, 7]))
case("ClipByValue", EDGES, clip_value_min=-1.0, clip_value_max=2.5, gradients=False)
case("ClipByValue", X, -np.abs(X[::-1]), np.abs(X[::-1]) / 2, gradients=False)
built("Maximum", lambda x: tf.clip_by_value(x, -1.0, 2.5), EDGES)
case("Select", FLAGS, X, X * X)
case("Select", np.array([True, False, True]), noise(3, 3), noise(3, 3, seed=1))  # chooses rows
case("Select", np.array([True, False]), CUBE, -CUBE)
case("Select", np.bool_(False), X, -X)
case("SelectV2", np.array([True, False, True]), noise(3, 3), noise(3, 1))  # chooses columns
case("SelectV2", FLAGS, t=1, e=-1)
case("SelectV2", FLAGS, np.float64(X), e=np.float64(0.1))
built("Select", lambda x: tf.where(tf.shape(x) > 2, tf.shape(x), [7, 8, 9]), CUBE)
for dtype in (tf.int32, tf.int64, tf.bool, tf.float64, tf.float16, tf.int8, tf.complex64):
    case("Cast", EDGES, DstT=dtype)
for array in (SIGNED * 100, BYTES, FLAGS, np.uint16([0, 40000]), np.float64([1e-3, 1 / 3])):
    case("Cast", array, DstT=tf.float32)
case("Cast", SIGNED * 100, DstT=tf.uint8)
built("Cast", lambda x: tf.to_int32(tf.to_float(tf.shape(x)) * -0.7), CUBE)
built("Cast", lambda x: x / tf.to_float(tf.shape(x)[1]), CUBE)
built("Cast", lambda x: tf.to_int32(tf.ceil(tf.shape(x)[1] / 2)), CUBE)
built("Cast", lambda x: tf.to_int32(tf.to_float(tf.shape(x)[0]) * 0.7), noise(10))  # 7, in float32
for dtype in (tf.int32, tf.uint8):
    case("Bitcast", X, type=dtype)
case("Bitcast", np.uint8([[1, 2, 3, 4], [5, 6, 7, 200]]), type=tf.int32)

for op in ("Real", "Imag", "Conj", "ComplexAbs", "Angle", "FFT", "FFT2D", "FFT3D", "IFFT"):
    raw = getattr(tf.raw_ops, op)
    key = "x" if op == "ComplexAbs" else "input"
    built(op, lambda a, b, raw=raw, key=key: raw(**{key: tf.complex(a, b)}), CUBE, CUBE[::-1])
built("IFFT2D", lambda a, b: tf.ifft2d(tf.complex(a, b)), CUBE, CUBE[::-1])
built("IFFT3D", lambda a, b: tf.ifft3d(tf.complex(a, b)), CUBE, CUBE[::-1])
built("Cast", lambda a, b: tf.cast(tf.complex(a, b), tf.float32), X, -X)
case("Complex", X, X[0])
for axes, suffix in enumerate(("", "2D", "3D"), 1):
    lengths = [2, 2, 4][-axes:]
    case("RFFT" + suffix, CUBE, fft_length=lengths, gradients=False)
    raw = getattr(tf.raw_ops, "IRFFT" + suffix)

    forward = getattr(tf.raw_ops, "RFFT" + suffix)

    def inverse(x, raw=raw, lengths=lengths, forward=forward):
        return raw(input=forward(input=x, fft_length=lengths) * 2, fft_length=lengths)

    built("IRFFT" + suffix, inverse, CUBE, gradients=False)
built("RFFT", lambda x: tf.abs(tf.signal.stft(x, 8, 4)), noise(2, 20))

for op in ("Sum", "Mean", "Prod", "Max", "Min", "EuclideanNorm"):
    case(op, CUBE, axis=[0, -1], keep_dims=True)
    case(op, CUBE, axis=[2, 0, 1])
    case(op, CUBE, axis=i32(), gradients=op != "Prod")
    case(op, TIES, axis=1)
    case(op, EMPTY, axis=1, gradients=False)
    case(op, np.float32(2), axis=i32(), gradients=False)
for op in ("Sum", "Mean", "Prod", "Max", "Min"):
    case(op, i32([-7, 2, 1], [7, 2, 2]), axis=1)
    case(op, EMPTY, axis=0, gradients=False)
    raw = getattr(tf.raw_ops, op)
    built(op, lambda x, raw=raw: raw(input=tf.shape(x), axis=0), CUBE)
    built(op, lambda x, raw=raw: raw(input=tf.shape(x), axis=[0], keep_dims=True), CUBE)
case("Sum", BYTES, axis=0)
case("Sum", CUBE, i32(0, 2))
case("Mean", CUBE, np.int32(-1))
for op in ("All", "Any"):
    case(op, FLAGS, axis=0)
    case(op, FLAGS, axis=[0, 1], keep_dims=True)
    case(op, FLAGS, axis=i32())
    case(op, FLAGS[:0], axis=0)
    built(op, lambda x, op=op: getattr(tf.raw_ops, op)(input=tf.shape(x) > 2, axis=0), CUBE)
for op in ("ArgMax", "ArgMin"):
    case(op, TIES, dimension=1)
    case(op, CUBE, dimension=-2, output_type=tf.int32)
for exclusive in (False, True):
    for reverse in (False, True):
        for op in ("Cumsum", "Cumprod"):
            case(op, CUBE, axis=-2, exclusive=exclusive, reverse=reverse)
        case(
            "CumulativeLogsumexp", X, axis=1, exclusive=exclusive, reverse=reverse, gradients=False
        )
case("Cumsum", SIGNED, axis=0)
case("L2Loss", CUBE)
case("TopKV2", TIES, k=3)
case("TopKV2", np.int32(noise(2, 40) > 0), k=25)
case("TopKV2", CUBE, np.int32(2))
case("TopKV2", CUBE, k=1)
case("InTopK", TIES, i32(2, 3, 0), k=1)
case("InTopKV2", f32([1, 2, 3], [1, 2, 3], [1, np.nan, 0], [3, 3, 3]), i32(1, 5, 1, 2), k=2)
case("NthElement", CUBE, n=1)
case("NthElement", TIES, n=1, reverse=True)

ROWS, SORTED, UNSORTED = noise(5, 2), i32(0, 0, 2, 2, 3), i32(3, 0, -1, 3, 1)
for kind in ("Sum", "Mean", "Max", "Min", "Prod"):
    case("Segment" + kind, ROWS, SORTED)
    case("Segment" + kind, np.int32(ROWS * 8), SORTED)
    if kind != "Mean":
        case("UnsortedSegment" + kind, ROWS, UNSORTED, num_segments=5)
        case("UnsortedSegment" + kind, CUBE, i32([0, 1, 0], [1, 1, 2]), np.int32(3))
case("SegmentMax", f32(1, 1, 0, 0, 0), SORTED)
for kind in ("Sum", "Mean", "SqrtN"):
    case("SparseSegment" + kind, ROWS, i32(4, 0, 0, 1, 2), SORTED)
    case(f"SparseSegment{kind}WithNumSegments", ROWS, i32(4, 0, 0, 1, 2), SORTED, num_segments=6)
case("Bincount", i32(1, 1, 3, 9), size=5, weights=i32())
case("Bincount", i32(1, 1, 3, 0), np.int32(4), f32(0.5, 1, 2, 4), gradients=False)

SQUARE = noise(2, 3, 3) + 4 * np.eye(3, dtype=np.float32)
for first in (False, True):
    for second in (False, True):
        case("MatMul", SQUARE[0], SQUARE[1], transpose_a=first, transpose_b=second)
        case("BatchMatMul", SQUARE, SQUARE[::-1], adj_x=first, adj_y=second)
case("MatMul", np.int32(X * 8), np.int32(X.T * 4))
case("MatMul", EMPTY.T, EMPTY)
case("BatchMatMulV2", noise(2, 1, 3, 4), noise(3, 2, 4), adj_y=True)
case("SparseMatMul", X, X, transpose_b=True)
for equation in ("bij,bkj->bik", "...ij,...ij->...j"):
    built("Einsum", lambda *xs, e=equation: tf.raw_ops.Einsum(inputs=xs, equation=e), CUBE, -CUBE)
case("Diag", UNIT)
case("Diag", X)
case("DiagPart", SQUARE[0])
case("DiagPart", noise(2, 3, 2, 3))
case("MatrixDiag", X)
case("MatrixDiagPart", CUBE)
case("MatrixSetDiag", CUBE, X)
case("MatrixDiagV2", X, k=0, num_rows=-1, num_cols=-1, padding_value=0.0)
# TensorFlow 1.15 takes the gradients of these as if k were 0.
case("MatrixDiagV2", X, k=-1, num_rows=-1, num_cols=-1, padding_value=0.0, gradients=False)
case("MatrixDiagPartV2", CUBE, k=1, padding_value=0.0, gradients=False)
case("MatrixSetDiagV2", CUBE, X, k=1, gradients=False)
for lower, upper in ((-1, 0), (0, -1), (1, 2), (-1, -1), (0, 0)):
    case("MatrixBandPart", CUBE, num_lower=lower, num_upper=upper)
case("MatrixBandPart", CUBE, np.int32(-1), np.int32(1))
for adjoint in (False, True):
    case("MatrixInverse", SQUARE, adjoint=adjoint, gradients=not adjoint)
    case("MatrixSolve", SQUARE, CUBE, adjoint=adjoint)
    for lower in (False, True):
        case("MatrixTriangularSolve", SQUARE, CUBE, lower=lower, adjoint=adjoint)
case("MatrixDeterminant", SQUARE)
case("LogMatrixDeterminant", -SQUARE)
case("Cross", X, X[::-1])
built("Cholesky", lambda x: tf.cholesky(tf.matmul(x, x, transpose_b=True)), SQUARE)


# The signs of the vectors in a decomposition are arbitrary, so these cases square them.
def squared(outputs):
    return [tf.square(output) for output in outputs]


built("Svd", lambda x: squared(tf.svd(x)), CUBE)
built("Svd", lambda x: tf.svd(x, compute_uv=False), CUBE)
built("Qr", lambda x: squared(tf.qr(x)), SQUARE)
built("SelfAdjointEigV2", lambda x: squared(tf.linalg.eigh(x + tf.matrix_transpose(x))), SQUARE)
for adjoint in (False, True):
    case(
        "SparseTensorDenseMatMul",
        np.int64([[0, 1], [2, 0], [2, 2]]),
        f32(1, -2, 3),
        np.int64([3, 3]),
        SQUARE[0],
        adjoint_a=adjoint,
        adjoint_b=adjoint,
    )

for op in ("Tanh", "Sigmoid", "Sqrt", "Rsqrt", "Reciprocal"):
    case(op + "Grad", POSITIVE, UNIT)
for op in ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus"):
    case(op + "Grad", EDGES[::-1] + 1, EDGES + 0.25, gradients=op != "Selu")

SHORTS = np.uint16([0, 3, 40000, 65535]), np.uint16([1, 7, 50000, 2])
for op in words("Sub Mul Div FloorDiv TruncateDiv BitwiseAnd BitwiseXor"):
    case(op, *SHORTS)
case("Invert", SHORTS[0])
for op in ("Sum", "Max", "Min"):
    case(op, SHORTS[0], axis=0)
case("ArgMax", SHORTS[0], dimension=0)
case("BitwiseOr", np.uint32([2**32 - 2, 5]), np.uint32([1, 2**31]))
