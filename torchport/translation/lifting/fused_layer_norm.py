"""Keras 2's layer norm, which has a fused batch norm take each vector for a channel."""

import numpy as np

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, python_data, uniform
from torchport.translation.lifting.context import Context, expression, vector_source
from torchport.translation.normalize.builder import like
from torchport.translation.patterns import P, match
from torchport.translation.shapes import hints

_NORM = P("FusedBatchNorm", name="norm", output=0)
_LAYER_NORM = P("Add", P("Mul", P("Reshape", _NORM, "shape", name="y"), "scale"), "offset")


def lift_fused_layer_norm(op: Op, context: Context) -> dict[Value, Value] | None:
    result = op.outputs[0]
    if not (found := match(_LAYER_NORM, result)) or not (shape := found["y"].shape):
        return None
    norm, size = found["norm"].op, shape[-1]
    flat, scale, offset, *_ = norm.inputs
    if not norm.attrs["is_training"] or norm.attrs["data_format"] != "NCHW":
        return None
    if flat.kind != "Reshape" or (_filling(scale), _filling(offset)) != (1, 0):
        return None
    first, _, length, last = hints(flat.op.inputs[1])
    weight, bias = (
        vector_source(found[k], len(shape), len(shape) - 1) for k in ("scale", "offset")
    )
    sizes = {(found[key].shape or (None,))[-1] for key in ("scale", "offset")}
    if not (size and weight and bias) or (first, last) != (1, 1) or {length, *sizes} != {size}:
        return None
    epsilon = python_data(np.array(norm.attrs["epsilon"], np.float32))
    made = call("torch.nn.LayerNorm", size, eps=epsilon)
    if (layer := context.layer(made, {"weight": weight, "bias": bias})) is None:
        return None
    x = like(found["y"].op, flat.op.inputs[0], found["shape"])
    return {result: expression(code("{}({})", layer, x), [result], op.name)[0]}


def _filling(value: Value) -> float | None:
    number: float | None = uniform(value.op.inputs[1] if value.kind == "Fill" else value)
    return number
