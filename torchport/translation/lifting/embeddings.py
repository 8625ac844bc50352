"""Embeddings: rows of a variable, gathered or picked by a product with one-hot vectors."""

import re

from torchport.translation.code import call, code
from torchport.translation.ir import Op, Value, uniform
from torchport.translation.layers import Source
from torchport.translation.lifting.context import Context, expression
from torchport.translation.patterns import AnyOf, P, Weight, is_weight, match

_TABLE = Weight("table")
_ONE_HOT = P("OneHot", "ids", "depth", 1, 0, name="one_hot")
_LOOKUP = AnyOf(P("GatherV2", _TABLE, "ids", 0), P("MatMul", _ONE_HOT, _TABLE))


def lift_embedding(op: Op, context: Context) -> dict[Value, Value] | None:
    if not (found := match(_LOOKUP, op.outputs[0])):
        return None
    table, ids = found["table"], found["ids"]
    if table.rank != 2 or table.kind != "Variable" or ids.dtype not in ("int32", "int64"):
        return None
    if ids.const is not None or any(op.attrs.get(key) for key in ("transpose_a", "transpose_b")):
        return None
    rows, width = table.shape or ()
    if "one_hot" in found and (found["one_hot"].op.attrs["axis"], uniform(found["depth"])) != (
        -1,
        rows,
    ):
        return None
    layer = context.layer(call("torch.nn.Embedding", rows, width), {"weight": Source(table)})
    if layer is None:
        return None
    return {op.outputs[0]: expression(code("{}({})", layer, ids), op.outputs, op.name)[0]}


def lift_table(op: Op, context: Context) -> dict[Value, Value] | None:
    """A table of embeddings that is sliced, not looked up, as those of positions are."""
    table = op.outputs[0]
    if op.kind != "Variable" or table.rank != 2 or not is_weight(table):
        return None
    if not re.search("embed|position", op.name.rpartition("/")[2], re.IGNORECASE):
        return None
    if context.is_held(table):
        return None
    layer = context.layer(call("torch.nn.Embedding", *table.shape or ()), {"weight": Source(table)})
    return {table: expression(code("{}.weight", layer), [table], op.name)[0]} if layer else None
