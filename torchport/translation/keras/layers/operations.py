"""Functions that were called on a model's tensors, and that Keras keeps as layers.

TensorFlow 2.0 to 2.3 stores the op itself, later versions the function's name, and Keras 3 a class.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from google.protobuf.json_format import ParseDict, ParseError
from tensorboard.compat.proto.node_def_pb2 import NodeDef

from torchport.translation.inference import make
from torchport.translation.ir import Value, constant
from torchport.translation.keras.calls import Call, Tensor
from torchport.translation.keras.layers.activations import activate, relu
from torchport.translation.keras.layers.core import einsum
from torchport.translation.keras.layers.normalizations import unit_length
from torchport.translation.keras.layers.reshaping import sliced
from torchport.translation.keras.table import translates
from torchport.translation.lowering.table import Unsupported
from torchport.translation.normalize.builder import simplified
from torchport.translation.normalize.sizes import pack
from torchport_compat.graph import Node
from torchport_compat.graph.attributes import decode
from torchport_compat.graph.registry import Registry

Function = Callable[..., Any]

# By TensorFlow's name without its package, and by Keras 3's, both without case or underscores.
FUNCTIONS: dict[str, Function] = {}
# Others use the same names for other things, as `tf.image.transpose` does.
_PACKAGES = frozenset({"", "__operators__", "linalg", "math", "nn", "ops"})

_UNARY = """Abs Ceil Cos Erf Exp Expm1 Floor Log Log1p LogicalNot Neg OnesLike Reciprocal Round
    Rsqrt Sign Sin Sqrt Square StopGradient Tan ZerosLike""".split()  # noqa: SIM905
_COMPARISONS = "Equal NotEqual Greater GreaterEqual Less LessEqual LogicalAnd LogicalOr"
_BINARY = {
    **{kind: kind for kind in _COMPARISONS.split()},
    **{kind: kind for kind in ("Add", "Maximum", "Minimum", "Pow", "SquaredDifference")},
    **dict.fromkeys(["Divide", "TrueDivide", "TrueDiv"], "RealDiv"),
    "Subtract": "Sub",
    "Multiply": "Mul",
    "Power": "Pow",
    "DivideNoNan": "DivNoNan",
    "Eq": "Equal",
    "Ne": "NotEqual",
    "BiasAdd": "Add",
}
_REDUCTIONS = ("All", "Any", "Max", "Mean", "Min", "Prod", "Sum")
_ACTIVATIONS = (
    "elu gelu selu sigmoid silu softplus softsign swish tanh relu6 hard_sigmoid hard_silu"
)


def _key(name: str) -> str:
    return name.rpartition(".")[2].replace("_", "").lower()


def _computes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(map(_key, names), function))
        return function

    return register


@translates("TFOpLambda", "SlicingOpLambda", "ops")
def operation(call: Call, *args: Any, **kwargs: Any) -> Any:
    is_class = call.layer.kind.startswith("ops.")
    name = call.layer.kind if is_class else call.settings["function"]
    package = name.removeprefix("compat.v1.").rpartition(".")[0]
    if _key(name) not in FUNCTIONS or package not in _PACKAGES:
        raise Unsupported(f"the function {name!r:.80} is not known")
    if is_class:
        values = call.settings.values
        kwargs = {key: call.settings[key] for key in values if values[key] is not None} | kwargs
    kwargs.pop("name", None)
    return FUNCTIONS[_key(name)](call, *_values(list(args)), **_values(kwargs))


@translates("TensorFlowOpLayer")
def tensorflow_op(call: Call, inputs: Tensor | Sequence[Tensor]) -> list[Value]:
    try:
        message = ParseDict(call.settings["node_def"], NodeDef())
    except ParseError as error:
        raise Unsupported("its op is damaged") from error
    registry = Registry()
    attrs = {**registry.declaration(message.op).defaults}
    attrs |= {key: decode(value) for key, value in message.attr.items()}
    if (dtypes := registry.output_dtypes(Node(message.name, message.op, attrs=attrs))) is None:
        raise Unsupported(f"its op {message.op!r:.80} is not one of TensorFlow's")
    values = _values([inputs] if isinstance(inputs, Tensor) else list(inputs))
    for index, data in sorted((int(k), x) for k, x in call.settings.get("constants", {}).items()):
        is_float = np.asarray(data).dtype.kind == "f"
        values.insert(index, constant(data, attrs.get("T") if is_float else None, call.scope))
    op = make(message.op, values, attrs, f"{call.scope}/{message.op}", [(x, None) for x in dtypes])
    return list(simplified(op))


def _values(item: Any) -> Any:
    if isinstance(item, dict):
        return {key: _values(part) for key, part in item.items()}
    if type(item) is list:
        return [_values(part) for part in item]
    return item.value if isinstance(item, Tensor) else item


def _operands(call: Call, *items: Any) -> list[Value]:
    """Numbers take the type of the tensors, and where types differ the floats decide."""
    dtypes = [x.dtype for x in items if isinstance(x, Value)]
    is_mixed = len(set(dtypes)) > 1 and any("float" in dtype for dtype in dtypes)
    has_floats = any(np.asarray(x).dtype.kind == "f" for x in items if not isinstance(x, Value))
    dtype = dtypes[0] if dtypes else "float32" if has_floats else "int32"
    dtype = "float32" if is_mixed or (has_floats and "float" not in dtype) else dtype
    return [
        call.cast(x, dtype) if isinstance(x, Value) else constant(x, dtype, f"{call.scope}/Const")
        for x in items
    ]


def _vector(call: Call, items: Any) -> Value:
    if isinstance(items, Value):
        return items
    numbers = (x if isinstance(x, Value) else constant(-1 if x is None else int(x)) for x in items)
    return pack(list(numbers), call.scope)


def _unary(kind: str, call: Call, x: Value, dtype: str = "") -> Value:
    return call.cast(call.op(kind, x), dtype or x.dtype)


def _binary(kind: str, call: Call, *args: Any, **kwargs: Any) -> Value:
    operands = _operands(call, *args, *kwargs.values())
    if kind == "RealDiv" and not operands[0].is_float:
        operands = list(map(call.floats, operands))
    left, right = operands
    return call.op(kind, left, right, dtype="bool" if kind in _COMPARISONS.split() else "")


def _reduce(kind: str, call: Call, x: Value, axis: Any = None, keepdims: bool = False) -> Value:
    axes = list(range(call.rank(x))) if axis is None else axis
    return call.op(
        kind, call.cast(x, "bool") if kind in ("All", "Any") else x, axes, keep_dims=keepdims
    )


def _activation(
    name: str, call: Call, x: Value, approximate: bool = False, alpha: float = 1, beta: float = 1
) -> Any:
    if (alpha, beta) != (1, 1):
        raise Unsupported("its alpha or beta is not 1")
    return call.op("Gelu", x, is_rough=True) if approximate else activate(call, x, name)


FUNCTIONS |= {_key(kind): partial(_unary, kind) for kind in _UNARY}
FUNCTIONS |= {"negative": FUNCTIONS["neg"], "absolute": FUNCTIONS["abs"]}
FUNCTIONS |= {_key(name): partial(_binary, kind) for name, kind in _BINARY.items()}
FUNCTIONS |= {
    _key(x + kind): partial(_reduce, kind) for kind in _REDUCTIONS for x in ("", "reduce")
}
FUNCTIONS |= {_key(name): partial(_activation, name) for name in _ACTIVATIONS.split()}


@_computes("identity", "convert_to_tensor")
def _identity(call: Call, x: Value, dtype: str = "", **_: Any) -> Value:
    return call.cast(x, dtype or x.dtype)


@_computes("cast")
def _cast(call: Call, x: Value, dtype: str) -> Value:
    return call.cast(x, np.dtype(dtype).name)


@_computes("relu")
def _relu(call: Call, x: Value, **settings: Any) -> Value:
    return relu(call, x, settings)


@_computes("leaky_relu")
def _leaky_relu(
    call: Call, x: Value, alpha: float = 0.2, negative_slope: float | None = None
) -> Value:
    return call.op("LeakyRelu", x, alpha=alpha if negative_slope is None else negative_slope)


@_computes("softmax", "log_softmax")
def _softmax(call: Call, x: Value, axis: int = -1) -> Any:
    name = (
        "log_softmax"
        if "log" in _key(call.settings.values.get("function", call.layer.kind))
        else "softmax"
    )
    order = list(range(call.rank(x)))
    order[axis], order[-1] = order[-1], order[axis]
    if order == sorted(order):
        return activate(call, x, name)
    return call.op("Transpose", activate(call, call.op("Transpose", x, order), name).value, order)


@_computes("l2_normalize")
def _l2_normalize(call: Call, x: Value, axis: Any = None, epsilon: float = 1e-12) -> Value:
    return unit_length(
        call, x, call.axes(x, range(call.rank(x)) if axis is None else axis), epsilon
    )


@_computes("clip_by_value", "clip")
def _clip(call: Call, x: Value, *bounds: Any, **named: Any) -> Value:
    ordered = (named[key] for key in sorted(named, key=lambda key: "max" in key))
    low, high = *bounds, *ordered
    return call.op("ClipByValue", *_operands(call, x, low, high))


@_computes("where")
def _where(call: Call, condition: Value, *args: Any, **kwargs: Any) -> Value:
    then, otherwise = _operands(call, *args, *(kwargs[key] for key in sorted(kwargs)))
    return call.op("SelectV2", call.cast(condition, "bool"), then, otherwise, dtype=then.dtype)


@_computes("matmul")
def _matmul(
    call: Call, a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False
) -> Value:
    return call.op("BatchMatMul", *_operands(call, a, b), adj_x=transpose_a, adj_y=transpose_b)


@_computes("einsum")
def _einsum(call: Call, *args: Any, subscripts: str = "") -> Value:
    equation, *factors = (subscripts, *args) if subscripts else args
    return einsum(call, equation, _operands(call, *factors))


@_computes("argmax")
def _argmax(
    call: Call, x: Value, axis: int, output_type: str = "", keepdims: bool = False
) -> Value:
    dtype = output_type or ("int32" if call.version.since(3) else "int64")
    y = call.op("ArgMax", x, axis, dtype=dtype)
    return call.op("ExpandDims", y, axis) if keepdims else y


@_computes("shape")
def _shape(call: Call, x: Value, out_type: str = "int32") -> Value:
    return call.op("Shape", x, dtype=out_type)


@_computes("reshape")
def _reshape(call: Call, x: Value, shape: Any = None, newshape: Any = None) -> Value:
    return call.op("Reshape", x, _vector(call, newshape if shape is None else shape))


@_computes("transpose")
def _transpose(
    call: Call, x: Value, perm: Any = None, axes: Any = None, conjugate: bool = False
) -> Value:
    order = perm or axes or list(reversed(range(call.rank(x))))
    return call.op("Transpose", x, [axis % len(order) for axis in order])


@_computes("expand_dims")
def _expand_dims(call: Call, x: Value, axis: int) -> Value:
    return call.op("ExpandDims", x, int(axis))


@_computes("squeeze")
def _squeeze(call: Call, x: Value, axis: Any = None) -> Value:
    ones = [place for place, size in enumerate(call.shape(x)) if size == 1]
    return call.op("Squeeze", x, squeeze_dims=tuple(call.axes(x, ones if axis is None else axis)))


@_computes("concat", "concatenate")
def _concat(call: Call, values: Sequence[Any], axis: int = 0) -> Value:
    return call.op("ConcatV2", *_operands(call, *values), axis)


@_computes("stack")
def _stack(call: Call, values: Sequence[Any], axis: int = 0) -> Value:
    return call.op("Pack", *_operands(call, *values), axis=axis)


@_computes("split")
def _split(call: Call, x: Value, *args: Any, axis: int = 0, **named: Any) -> list[Value]:
    """TensorFlow takes the parts' sizes, and Keras 3 the places of the cuts."""
    (parts,) = *args, *named.values()
    size = call.shape(x)[axis]
    if size is None:
        raise Unsupported("it splits an axis whose size is free")
    if isinstance(parts, int):
        cuts = [size // parts * index for index in range(1, parts)]
    elif call.version.since(3):
        cuts = parts
    else:
        cuts = np.cumsum([size - sum(parts) - 1 if n == -1 else n for n in parts[:-1]]).tolist()
    before = [slice(None)] * (axis % call.rank(x))
    return [
        sliced(call, x, [*before, slice(*pair)])
        for pair in zip([None, *cuts], [*cuts, None], strict=True)
    ]


@_computes("tile")
def _tile(call: Call, x: Value, multiples: Any = None, repeats: Any = None) -> Value:
    return call.op("Tile", x, _vector(call, multiples or repeats))


@_computes("broadcast_to")
def _broadcast_to(call: Call, x: Value, shape: Any) -> Value:
    if isinstance(shape, list) and None in shape:
        shape = [call.size(x, axis) if size is None else size for axis, size in enumerate(shape)]
    return call.op("BroadcastTo", x, _vector(call, shape))


@_computes("pad")
def _pad(
    call: Call,
    x: Value,
    paddings: Any = None,
    mode: str = "constant",
    constant_values: float = 0,
    pad_width: Any = None,
) -> Value:
    margins = np.asarray(pad_width if paddings is None else paddings, np.int32)
    if mode.lower() == "constant":
        return call.op("PadV2", x, margins, constant(constant_values, x.dtype))
    return call.op("MirrorPad", x, margins, mode=mode.upper())


@_computes("getitem")
def _getitem(call: Call, x: Value, *args: Any, **named: Any) -> Value:
    (index,) = *args, *named.values()
    items = index if isinstance(index, list) else [index]
    if any(isinstance(item, np.ndarray) or getattr(item, "rank", 0) for item in items):
        raise Unsupported("it is indexed by an array")
    parts = [slice(x["start"], x["stop"], x["step"]) if isinstance(x, dict) else x for x in items]
    return sliced(call, x, parts)
