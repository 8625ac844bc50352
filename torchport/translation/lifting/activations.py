"""Activations that TensorFlow 1 had no op for, and dropout as a layer."""

import math
from typing import Any

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, uniform
from torchport.translation.lifting.context import Context, expression, scope_beside, vector_source
from torchport.translation.lifting.layout import on_channels
from torchport.translation.normalize.builder import build
from torchport.translation.patterns import AnyOf, P, match


def _product(a: Any, b: Any, c: Any) -> AnyOf:
    orders = ((a, b, c), (b, a, c), (c, a, b))
    return AnyOf(*(P("Mul", first, P("Mul", second, third)) for first, second, third in orders))


_SCALED = AnyOf(P("RealDiv", "x", math.sqrt(2)), P("Mul", "x", math.sqrt(0.5)))
_CUBIC = P("Add", "x", P("Mul", 0.044715, P("Pow", "x", 3)))
_TANH = P("Tanh", P("Mul", math.sqrt(2 / math.pi), _CUBIC), name="tanh")
_TAIL = P("Erfc", P("Mul", P("Neg", "x"), math.sqrt(0.5)))
_GELU = _product("x", 0.5, AnyOf(P("Add", 1, AnyOf(P("Erf", _SCALED), _TANH)), _TAIL))
_SWISH = P("Mul", "x", P("Sigmoid", "x"))
_ELU = P("Elu", "x")
_SELU = P(
    "Mul",
    1.0507009873,
    P("Select|SelectV2", P("Greater", "x", 0), _ELU, P("Mul", 1.6732632423, _ELU)),
)
_SQUARES = P("Sum", P("Square", "x"), P("Const", name="axis"), name="sum")
_UNIT_LENGTH = P("Mul", "x", P("Rsqrt", P("Maximum", _SQUARES, P("Const", name="least"))))
_NEGATED = AnyOf(P("Neg", "x"), P("Mul", -1, "x"))
_SLOPED = P("Mul", "slope", "x")
_LEAKY = P("Maximum", _SLOPED, "x")  # which holds for slopes from 0 to 1
_SUM_OF_SIDES = P(
    "Add",
    AnyOf(P("Relu", "x"), P("Maximum", 0, "x")),
    AnyOf(
        _product("slope", 0.5, P("Sub", "x", P("Abs", "x"))),
        P("Mul", P("Neg", "slope"), P("Relu", P("Neg", "x"))),
        P("Mul", "slope", P("Minimum", 0, "x")),
    ),
)
_PRELU = AnyOf(
    _SUM_OF_SIDES,
    P("Sub", P("Relu", "x"), P("Mul", "slope", P("Relu", _NEGATED))),
    P("Select|SelectV2", P("Greater", "x", 0), "x", _SLOPED),
    P("Select|SelectV2", P("LessEqual", "x", 0), _SLOPED, "x"),
)


def lift_activation(op: Op, context: Context) -> dict[Value, Value] | None:
    result = op.outputs[0]
    if result.host or not result.is_float:
        return None
    if found := match(_GELU, result):
        return {result: build("Gelu", found["x"], name=op.name, is_rough="tanh" in found)}
    if found := match(_SELU, result):
        return {result: build("Selu", found["x"], name=op.name)}
    if (found := match(_UNIT_LENGTH, result)) and found["sum"].op.attrs["keep_dims"]:
        axis, least = (uniform(found[key]) for key in ("axis", "least"))
        if axis is not None and found["least"].rank == 0 and least > 0:
            unit = call("F.normalize", found["x"], dim=axis, eps=float(f"{math.sqrt(least):.7g}"))
            return {result: expression(unit, [result], op.name)[0]}
    if found := match(_SWISH, result):
        return {result: build("Silu", found["x"], name=op.name)}
    if (found := match(_LEAKY, result) or match(_PRELU, result)) and found["slope"].rank == 0:
        slope = uniform(found["slope"])
        if slope is not None and (0 <= slope <= 1 or op.kind != "Maximum"):
            return {result: build("LeakyRelu", found["x"], name=op.name, alpha=slope)}
    if (found := match(_PRELU, result)) and (rank := found["x"].rank or 0) > 1:
        x, slopes = found["x"], vector_source(found["slope"], rank, rank - 1)
        size = math.prod(found["slope"].shape or ())  # type: ignore[arg-type]
        if slopes and (layer := context.layer(call("torch.nn.PReLU", size), {"weight": slopes})):
            return {result: on_channels(lambda x: code("{}({})", layer, x), x, result, rank)}
    return None


def lift_dropout(op: Op, context: Context) -> dict[Value, Value] | None:
    if op.kind != "Dropout" or len(op.inputs) > 2 or (rate := known_rate(op)) is None:
        return None
    layer = context.layer(call("torch.nn.Dropout", rate), {}, scope_beside(op, "dropout"))
    return {op.outputs[0]: expression(code("{}({})", layer, op.inputs[0]), op.outputs, op.name)[0]}


def known_rate(dropout: Op) -> Any:
    """A dropout's rate as a constructor can be given it, if it follows the module's mode."""
    rate = dropout.inputs[1]
    if dropout.attrs["always"]:
        return None
    if found := match(P("Sub", 1, P("Setting", name="kept")), rate):
        return code("1 - {}", found["kept"].op)
    return rate.op if rate.kind == "Setting" else uniform(rate)
