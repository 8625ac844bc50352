"""Pruning masks. They are applied to the weights once, and leave the program."""

from torchport.translation.inference import rewrite
from torchport.translation.ir import Program, Value
from torchport.translation.normalize.builder import simplified
from torchport_compat.checkpoint.roles import Kind, classify
from torchport_compat.graph import Graph


def remove_masks(graph: Graph, program: Program) -> tuple[Program, dict[str, str]]:
    """The program with each `weight * mask` as the weight alone, and each such weight's mask."""
    products = [
        op
        for op in program.ops
        if op.kind == "Mul"
        and all(x.op.name in graph.variables and not x.op.inputs for x in op.inputs)
    ]
    if not products or graph.checkpoint is None:
        return program, {}
    roles, masks, replacements = classify(graph.checkpoint), dict[str, str](), {}

    def is_mask(value: Value) -> bool:
        variable = graph.variables[value.op.name]
        is_named = variable.key in roles and roles[variable.key].kind is Kind.MASK
        if not is_named or variable.trainable or variable.partition:
            return False
        array = graph.value(variable.name)
        return bool(((array == 0) | (array == 1)).all())

    for op in products:
        for weight, mask in (op.inputs, op.inputs[::-1]):
            is_pair = weight.kind == mask.kind == "Variable" and weight.shape == mask.shape
            if is_pair and is_mask(mask):
                if masks.setdefault(weight.op.name, mask.op.name) == mask.op.name:
                    replacements[op.outputs[0]] = weight
                break
    return rewrite(program, replacements, simplified), masks
