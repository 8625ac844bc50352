"""Each op as a torch expression. Importing a family's file enters its ops in the table."""

from typing import Any

from torchport.translation.inference import HOST_SCALAR_OPS
from torchport.translation.ir import Op
from torchport.translation.lowering import (  # noqa: F401
    elementwise,
    images,
    indexing,
    layers,
    matrices,
    newer,
    noise,
    reductions,
    sequences,
    shapes,
    sparse,
    structural,
)
from torchport.translation.lowering.table import TABLE, Unsupported


def lower(op: Op) -> Any:
    """The expression for an op, or a tuple of one for each output.

    Raises:
        Unsupported: If the op, or one of its settings, has no translation.
    """
    is_arithmetic = op.kind in HOST_SCALAR_OPS or op.kind in ("Pack", "Cast")
    if op.kind not in TABLE and not (is_arithmetic and op.outputs[0].host):
        raise Unsupported(op.attrs.get("why_unsupported", ""))
    if any(value.dtype == "string" for value in (*op.inputs, *op.outputs)):
        raise Unsupported("it works on strings")
    try:
        if is_arithmetic and op.outputs[0].host:
            return structural.lower_on_host(op)
        return TABLE[op.kind](op, *op.inputs)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise Unsupported(f"its inputs or attributes are not as expected ({error})") from error
