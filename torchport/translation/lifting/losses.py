"""Losses that `tf.losses` and `tf.nn` spell out with many ops."""

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, ordered
from torchport.translation.lifting.context import Context, expression
from torchport.translation.normalize.builder import build
from torchport.translation.normalize.sizes import is_shape_of
from torchport.translation.patterns import AnyOf, P, match

_ZEROS, _ONES = AnyOf(0, P("ZerosLike")), AnyOf(1, P("OnesLike"))
_SELECT = "Select|SelectV2|If"

_SPARSE = P("SparseSoftmaxCrossEntropyWithLogits", "logits", "labels", output=0)
_BINARY = "F.binary_cross_entropy_with_logits"
_POSITIVE = P("GreaterEqual", "logits", _ZEROS)
_SIGMOID_CROSS_ENTROPY = P(
    "Add",
    P("Sub", P(_SELECT, _POSITIVE, "logits", _ZEROS), P("Mul", "logits", "labels")),
    P("Log1p", P("Exp", P(_SELECT, _POSITIVE, P("Neg", "logits"), "logits"))),
)

_SUM = P("Sum", "losses", "axes", name="sum")
_TOTAL = AnyOf(P("Sum", _SUM, P("Const")), _SUM)
_DIVISOR = P(_SELECT, P("Equal", "count", 0), _ONES, "count")
_SAFE_MEAN = AnyOf(
    P("DivNoNan", _TOTAL, "count"),
    P(_SELECT, P("Greater", "count", 0), P("RealDiv", _TOTAL, _DIVISOR), _ZEROS),
)
_ALL_ONES = AnyOf(P("Fill", "shape", 1), P("OnesLike", "losses"))
_COUNT = AnyOf(P("Sum", _ALL_ONES, "_", name="ones"), P("Cast", P("Size", "losses")))
_MAY_BE_EMPTY = ("Where", "Unique", "ListDiff", "DynamicPartition", "NonMaxSuppression")


def lift_loss(op: Op, context: Context) -> dict[Value, Value] | None:
    result = op.outputs[0]
    if found := match(_SIGMOID_CROSS_ENTROPY, result):
        entropy = call(_BINARY, found["logits"], found["labels"], reduction="none")
        return {result: expression(entropy, [result], op.name)[0]}
    if (found := match(P("Mean", "losses", "_"), result)) and result.rank == 0:
        return _mean(found["losses"], result)
    if (found := match(_SAFE_MEAN, result)) and (found := match(_COUNT, found["count"], found)):
        losses = found["losses"]
        is_whole = found["sum"].rank == found.get("ones", found["sum"]).rank == 0
        is_whole = is_whole and ("shape" not in found or is_shape_of(found["shape"], losses))
        # The mean of nothing is NaN, where TensorFlow's division gives 0.
        if is_whole and not any(x.kind.startswith(_MAY_BE_EMPTY) for x in ordered([losses.op])):
            return _mean(losses, result) or {
                result: build("Mean", losses, found["axes"], name=op.name, keep_dims=False)
            }
    return None


def _mean(losses: Value, result: Value) -> dict[Value, Value] | None:
    """The mean of a cross-entropy, which is what torch's functions give by default."""
    if found := match(_SIGMOID_CROSS_ENTROPY, losses):
        mean = call(_BINARY, found["logits"], found["labels"])
    elif found := match(AnyOf(P("ExpandDims", _SPARSE, "_"), _SPARSE), losses):
        labels = found["labels"]
        indices = labels if labels.dtype == "int64" else code("{}.long()", labels)
        mean = call("F.cross_entropy", found["logits"], indices)
    else:
        return None
    return {result: expression(mean, [result], result.op.name)[0]}
