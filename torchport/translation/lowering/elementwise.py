"""Ops that work on each element alone."""

import math
from functools import partial
from typing import Any

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import cast, is_constant, is_integer, method, setting
from torchport.translation.lowering.operands import operand, operands, torch_dtype
from torchport.translation.lowering.table import lowers, template

_SAME_NAME = """Abs Acos Acosh Angle Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Digamma Erf Erfc Exp
    Expm1 Floor Igamma Igammac IsFinite IsInf IsNan Lgamma Log Log1p NextAfter Round Sigmoid Sin
    Sinh Tan Tanh"""
_LARGEST_EPSILON = 0.1
_BINARY = ("Atan2", "Igamma", "Igammac", "NextAfter")
_TEMPLATES = {
    "Neg": "-{0}",
    "Square": "{0} ** 2",
    "Sign": "torch.sgn({0})",
    "Rint": "torch.round({0})",
    "LogicalNot": "~{0}",
    "Invert": "~{0}",
    "BesselI0e": "torch.special.i0e({0})",
    "BesselI1e": "torch.special.i1e({0})",
    "Zeta": "torch.special.zeta({0}, {1})",
    "Xlogy": "torch.xlogy({0}, torch.where({0} == 0, 1, {1}))",
    "Xdivy": "torch.where({0} == 0, 0, {0} / torch.where({0} == 0, 1, {1}))",
    "DivNoNan": "ops.divide_no_nan({0}, {1})",
    "MulNoNan": "torch.where(({1} == 0) & ~{0}.isfinite(), 0, {0}) * {1}",
    "LeftShift": "ops.shift_bits({0}, {1}, left=True)",
    "RightShift": "ops.shift_bits({0}, {1}, left=False)",
    "Complex": "torch.complex({0}, {1})",
    "ComplexAbs": "torch.abs({0})",
    "Real": "{0}.real",
    "Imag": "{0}.imag",
    "Conj": "torch.conj_physical({0})",
    "Relu": "F.relu({0})",
    "Relu6": "F.relu6({0})",
    "Elu": "F.elu({0})",
    "Selu": "ops.selu({0})",
    "Softplus": "F.softplus({0})",
    "Softsign": "F.softsign({0})",
    "Softmax": "F.softmax({0}, dim=-1)",
    "LogSoftmax": "F.log_softmax({0}, dim=-1)",
    # A gradient penalty or a saliency map has these in its forward pass.
    "TanhGrad": "{1} * (1 - {0} ** 2)",
    "SigmoidGrad": "{1} * {0} * (1 - {0})",
    "ReluGrad": "{0} * ({1} > 0)",
    "Relu6Grad": "{0} * (({1} > 0) & ({1} < 6))",
    "EluGrad": "torch.where({1} < 0, {0} * ({1} + 1), {0})",
    "SeluGrad": "torch.where({1} < 0, {0} * ({1} + 1.7580993408), {0} * 1.0507009874)",
    "SoftplusGrad": "{0} * torch.sigmoid({1})",
}
_ROOTS = {"Sqrt": "sqrt", "Rsqrt": "rsqrt", "Reciprocal": "reciprocal", "Inv": "reciprocal"}
_SLOPES = {"SqrtGrad": "0.5 / {0}", "RsqrtGrad": "-0.5 * {0} ** 3", "ReciprocalGrad": "-{0} ** 2"}
_OPERATORS = {
    "Add": "{} + {}",
    "Sub": "{} - {}",
    "Mul": "{} * {}",
    "FloorMod": "{} % {}",
    "SquaredDifference": "({} - {}) ** 2",
    "Equal": "{} == {}",
    "NotEqual": "{} != {}",
    "Less": "{} < {}",
    "LessEqual": "{} <= {}",
    "Greater": "{} > {}",
    "GreaterEqual": "{} >= {}",
    "LogicalAnd": "{} & {}",
    "LogicalOr": "{} | {}",
    "BitwiseAnd": "{} & {}",
    "BitwiseOr": "{} | {}",
    "BitwiseXor": "{} ^ {}",
}


def _operator(text: str, op: Op, x: Value, y: Value) -> Code:
    return code(text, *operands(x, y))


for _kind in _SAME_NAME.split():
    template(_kind, f"torch.{_kind.lower()}({'{0}, {1}' if _kind in _BINARY else '{0}'})")
for _kind, _text in _TEMPLATES.items():
    template(_kind, _text)
for _kind, _text in _OPERATORS.items():
    lowers(_kind)(partial(_operator, _text))


@lowers("AddN", "AccumulateNV2")
def add_many(op: Op, *terms: Value) -> Code:
    if len(terms) > 4:
        return call("sum", list(terms))
    return code(" + ".join(["{}"] * len(terms)), *terms)


@lowers("Div", "RealDiv", "TruncateDiv")
def divide(op: Op, x: Value, y: Value) -> Code:
    if is_integer(x) or op.kind == "TruncateDiv":
        return call("torch.div", x, operand(y), rounding_mode="trunc")
    return code("{} / {}", *operands(x, y))


@lowers(*_ROOTS)
def root(op: Op, x: Value) -> Code:
    """torch's own reads better and is faster, so it stays where no gradient can meet a 0."""
    name = _ROOTS[op.kind]
    if x.is_float and not _is_kept_from_zero(x):
        return call(f"ops.{name}", x)
    return code("1 / {}", x) if name == "reciprocal" else call(f"torch.{name}", x)


@lowers(*_SLOPES)
def root_gradient(op: Op, y: Value, gradient: Value) -> Code:
    slope = code(_SLOPES[op.kind], y)
    return code("{0} * torch.where(({0} == 0) & ~{1}.isfinite(), 0, {1})", gradient, slope)


@lowers("Pow")
def power(op: Op, x: Value, y: Value) -> Code:
    if not y.is_float or _has_no_gradient(y) or _is_positive(x):
        return code("{} ** {}", *operands(x, y))
    # Where the base has no logarithm, the exponent's gradient is 0. In torch it would be NaN.
    return code("{0} ** torch.where({0} > 0, {1}, {1}.detach())", x, y)


@lowers("FloorDiv")
def floor_divide(op: Op, x: Value, y: Value) -> Code:
    # For floats, TensorFlow floors the rounded quotient: 1 // 0.1 is 10, and in torch it is 9.
    quotient = code("{} // {}" if is_integer(x) else "torch.floor({} / {})", *operands(x, y))
    # It has no gradient, where torch's would be NaN for a divisor of 0.
    return quotient if is_integer(x) or _is_positive(y) else method(quotient, "detach")


@lowers("Mod", "TruncateMod")
def remainder(op: Op, x: Value, y: Value) -> Code:
    return call("torch.fmod", x, operand(y))


@lowers("Maximum", "Minimum")
def bound(op: Op, x: Value, y: Value) -> Code:
    """At a tie all of the gradient goes to `x`. `torch.maximum` would share it."""
    if op.kind == "Maximum" and is_constant(x, 0):
        return call("F.relu", y)
    if x.host and x.rank == 0 and not y.host and is_integer(x):
        x, y = y, x
    if op.kind == "Maximum" and x.kind == "Minimum" and _ordered(y, x.op.inputs[1]):
        return _clipped(x.op.inputs[0], operand(y), operand(x.op.inputs[1]))
    if op.kind == "Minimum" and x.kind == "Maximum" and _ordered(x.op.inputs[1], y):
        return _clipped(x.op.inputs[0], operand(x.op.inputs[1]), operand(y))
    return _clipped(x, **{"min" if op.kind == "Maximum" else "max": operand(y)})


@lowers("ClipByValue")
def clip(op: Op, x: Value, low: Value, high: Value) -> Code:
    if _ordered(low, high):
        return _clipped(x, operand(low), operand(high))
    return call("ops.clip", _clipped(x, max=operand(high)), min=operand(low))


def _clipped(x: Value, *bounds: Any, **named: Any) -> Code:
    if is_integer(x):
        return method(x, "clamp", *bounds, **named)
    return call("ops.clip", x, *bounds, **named)


@lowers("LeakyRelu")
def leaky_relu(op: Op, x: Value) -> Code:
    return call("F.leaky_relu", x, setting(op, "alpha"))


@lowers("LeakyReluGrad")
def leaky_relu_gradient(op: Op, gradient: Value, x: Value) -> Code:
    return code("torch.where({1} > 0, {0}, {0} * {2})", gradient, x, setting(op, "alpha"))


@lowers("ApproximateEqual")
def approximately_equal(op: Op, x: Value, y: Value) -> Code:
    tolerance = setting(op, "tolerance")
    limit = int(tolerance) if is_integer(x) else tolerance
    return code("torch.abs({} - {}) < {}", *operands(x, y), limit)


@lowers("Polygamma")
def polygamma(op: Op, order: Value, x: Value) -> Code:
    return code("torch.polygamma(int({}), {})", operand(order), x)


@lowers("Select", "SelectV2")
def select(op: Op, condition: Value, x: Value, y: Value) -> Code:
    rank = x.rank if x.rank is not None else y.rank
    if op.kind == "SelectV2" or condition.rank not in (1, None) or rank == 1:
        return call("torch.where", condition, *operands(x, y))
    if condition.rank is None or rank is None:
        return call("ops.select", condition, x, y)
    return call("torch.where", code("{}[{}]", condition, (slice(None), *[None] * (rank - 1))), x, y)


@lowers("Cast")
def convert(op: Op, x: Value) -> Code:
    dtype = op.outputs[0].dtype
    drops_imaginary = x.dtype.startswith("complex") and not dtype.startswith("complex")
    return cast(code("{}.real", x) if drops_imaginary else x, dtype)


@lowers("Bitcast")
def bitcast(op: Op, x: Value) -> Code:
    return call("ops.bitcast", x, torch_dtype(op.outputs[0].dtype))


def _ordered(low: Value, high: Value) -> bool:
    """Whether both are constant scalars, and the first is the lesser."""
    if low.const is None or high.const is None or low.rank or high.rank:
        return False
    return bool(low.const < high.const)


def _has_no_gradient(x: Value) -> bool:
    return x.host or x.const is not None or (x.kind == "Cast" and is_integer(x.op.inputs[0]))


def _is_positive(x: Value, below: float = math.inf) -> bool:
    return x.const is not None and bool(((x.const > 0) & (x.const < below)).all())


def _is_kept_from_zero(x: Value) -> bool:
    """Whether it has a lower bound or an epsilon, or else takes no gradient."""
    limit = {"Maximum": math.inf, "Add": _LARGEST_EPSILON}.get(x.kind, 0)
    return _has_no_gradient(x) or any(limit and _is_positive(y, limit) for y in x.op.inputs)
