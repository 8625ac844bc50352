"""A rule for the unsigned types that torch can store and cast, but hardly compute with."""

import numpy as np

from torchport.translation.inference import make
from torchport.translation.ir import Op, Value, constant
from torchport.translation.normalize.builder import build, simplified, simplifies

_NARROW = ("uint16", "uint32")
# Each gives the same in int64, once its result is cut to the type's width.
_MODULAR = """AccumulateNV2 Add AddN BitwiseAnd BitwiseOr BitwiseXor Cross Cumprod Cumsum
    DynamicStitch Equal GatherNd Invert LeftShift MatrixBandPart MirrorPad Mul NotEqual Prod Reverse
    ReverseSequence ReverseV2 SegmentProd SegmentSum Select SelectV2 SparseSegmentSum
    SparseSegmentSumWithNumSegments Sub Sum TensorScatterAdd TensorScatterSub TensorScatterUpdate
    UnsortedSegmentProd UnsortedSegmentSum Where""".split()  # noqa: SIM905
# These only compare. uint64 keeps its order in int64 if its top bit is flipped.
_COMPARING = """ArgMax ArgMin ClipByValue Greater GreaterEqual Less LessEqual LowerBound Max Maximum
    Min Minimum UnsortedSegmentMax UnsortedSegmentMin UpperBound""".split()  # noqa: SIM905
# These need the values themselves, which int64 holds only for the narrow types.
_OTHERS = """Div FloorDiv FloorMod MaxPool MaxPoolV2 MaxPoolWithArgmax Mean Relu Relu6 Relu6Grad
    ReluGrad ResizeBicubic RightShift SegmentMax SegmentMin TruncateDiv""".split()  # noqa: SIM905


@simplifies(*_MODULAR, *_COMPARING, *_OTHERS)
def _widened(op: Op, *inputs: Value) -> list[Value] | None:
    unsigned = _NARROW if op.kind in _OTHERS else (*_NARROW, "uint64")
    if not any(x.dtype in unsigned for x in inputs):
        return None

    def flipped(x: Value, dtype: str) -> Value:
        if dtype != "uint64" or op.kind not in _COMPARING:
            return x
        return build("BitwiseXor", x, constant(np.int64(-(2**63))), name=op.name)

    wide = [
        flipped(build("Cast", x, name=op.name, dtype="int64"), x.dtype)
        if x.dtype in unsigned
        else x
        for x in inputs
    ]
    if op.kind.endswith("Shift") and inputs[0].dtype in _NARROW:
        longest = constant(np.int64(np.iinfo(inputs[0].dtype).bits - 1))
        wide[1] = build("Minimum", wide[1], longest, name=op.name)
    types = [("int64" if old.dtype in unsigned else old.dtype, old.shape) for old in op.outputs]
    results = simplified(make(op.kind, wide, op.attrs, op.name, types))
    return [
        build("Cast", flipped(new, old.dtype), name=op.name, dtype=old.dtype)
        for new, old in zip(results, op.outputs, strict=True)
    ]
