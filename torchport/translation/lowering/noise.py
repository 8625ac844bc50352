"""Ops that draw random numbers. They use torch's generator, so only the distributions agree."""

from torchport.translation.code import Code, call, code
from torchport.translation.ir import Op, Value
from torchport.translation.lowering.arguments import as_tuple, from_long, placed
from torchport.translation.lowering.operands import number, sizes
from torchport.translation.lowering.table import lowers, template

_FUNCTIONS = {
    "RandomUniform": "torch.rand",
    "RandomStandardNormal": "torch.randn",
    "TruncatedNormal": "ops.truncated_normal",
}

template("RandomShuffle", "{0}[torch.randperm({0}.shape[0], device=device)]")


@lowers(*_FUNCTIONS)
def draw(op: Op, shape: Value) -> Code:
    return call(_FUNCTIONS[op.kind], as_tuple(sizes(shape)), **placed(op.outputs[0].dtype))


@lowers("RandomUniformInt")
def draw_integers(op: Op, shape: Value, low: Value, high: Value) -> Code:
    size = as_tuple(sizes(shape))
    return call("torch.randint", number(low), number(high), size, **placed(low.dtype, "int64"))


@lowers("Multinomial")
def draw_classes(op: Op, logits: Value, count: Value) -> Code:
    text = "torch.multinomial(F.softmax({}, dim=-1), {}, replacement=True)"
    return from_long(code(text, logits, number(count)), op.outputs[0].dtype)
