"""A rule for the unsigned types that torch can store and cast, but hardly compute with."""

from torchport.translation.inference import make
from torchport.translation.ir import Op, Value
from torchport.translation.normalize.builder import build, simplified, simplifies

_NARROW = ("uint16", "uint32")
# Each gives the same in int64, once its result is cut to the type's width.
_KINDS = """Add AddN ArgMax ArgMin BitwiseAnd BitwiseOr BitwiseXor Cumsum Div Equal FloorDiv
    FloorMod Greater GreaterEqual Invert Less LessEqual Max Maximum Min Minimum Mul NotEqual Prod
    Select SelectV2 Sub Sum TruncateDiv""".split()  # noqa: SIM905


@simplifies(*_KINDS)
def _widened(op: Op, *inputs: Value) -> Value | None:
    if not any(x.dtype in _NARROW for x in inputs):
        return None
    wide = [
        build("Cast", x, name=op.name, dtype="int64") if x.dtype in _NARROW else x for x in inputs
    ]
    (old,) = op.outputs
    types = [("int64" if old.dtype in _NARROW else old.dtype, old.shape)]
    (result,) = simplified(make(op.kind, wide, op.attrs, op.name, types))
    return build("Cast", result, name=op.name, dtype=old.dtype)
