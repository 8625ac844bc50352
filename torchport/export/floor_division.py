"""Python's `//` on sizes, which torch's exporter rounds towards 0 and not down."""

import operator
from typing import Any

from torch import SymInt, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true


def round_quotients_down(module: fx.GraphModule) -> None:
    """Take the remainder off first wherever an operand may be negative, as in `-(-n // 2)`."""
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        values = [_value(operand) for operand in node.args]
        are_integers = all(isinstance(value, int | SymInt) for value in values)
        if are_integers and not all(statically_known_true(value >= 0) for value in values):
            dividend, divisor = node.args
            with graph.inserting_before(node):
                remainder = _call(graph, operator.mod, dividend, divisor)
                node.update_arg(0, _call(graph, operator.sub, dividend, remainder))
    module.recompile()


def _call(graph: fx.Graph, function: Any, *operands: Any) -> fx.Node:
    node = graph.call_function(function, operands)
    node.meta["val"] = function(*map(_value, operands))
    return node


def _value(operand: Any) -> Any:
    return operand.meta.get("val") if isinstance(operand, fx.Node) else operand
