"""Computing small constants ahead, by running the op table's own expressions."""

import ast
import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from torchport.translation.code import names, templates, to_ast
from torchport.translation.imports import IMPORTS
from torchport.translation.ir import Op, Value, constant
from torchport.translation.lowering import lower
from torchport.translation.lowering.operands import Native
from torchport_compat.graph.registry import is_stateful

_MOST_ELEMENTS = 1024
_NEVER_LARGER = frozenset({"InvertPermutation", "ListDiff", "Squeeze", "Unique", "Where"})
_NEVER_FOLDED = frozenset({"Code", "Dropout", "Loop", "While"})


def fold(op: Op) -> Sequence[Value] | None:
    """The results of `op` as constants, if its inputs are constants and all are small."""
    if not op.inputs or not all(x.kind == "Const" and _is_small(x) for x in op.inputs):
        return None
    if op.kind in _NEVER_FOLDED or op.kind.startswith("List") != (op.kind == "ListDiff"):
        return None
    if is_stateful(op.kind) or not (op.kind in _NEVER_LARGER or all(map(_is_small, op.outputs))):
        return None
    try:
        results = _evaluate(lower(op))
        results = [results] if len(op.outputs) == 1 else results
        return [
            constant(_as_array(result), value.dtype, op.name)
            for result, value in zip(results, op.outputs, strict=True)
        ]
    except Exception:  # whatever is wrong will show if the op is needed, and must not if it is not
        return None


def _is_small(value: Value) -> bool:
    shape: Any = value.shape
    return shape is not None and None not in shape and math.prod(shape) <= _MOST_ELEMENTS


def _evaluate(expression: Any) -> Any:
    used = {name for template in templates(expression) for name in names(template)}
    namespace: dict[str, Any] = {name: _imported(name) for name in used if name in IMPORTS}
    namespace["device"] = "cpu"

    def bind(leaf: Any) -> ast.expr:
        if isinstance(leaf, Value | Native):
            array = (leaf if isinstance(leaf, Value) else leaf.value).op.attrs["value"]
            leaf = torch.from_numpy(np.array(array))
        name = f"_{len(namespace)}"
        namespace[name] = leaf
        return ast.Name(name, ast.Load())

    tree = ast.fix_missing_locations(ast.Expression(to_ast(expression, bind)))
    return eval(compile(tree, "<constant>", "eval"), namespace)


@cache
def _imported(name: str) -> Any:
    namespace: dict[str, Any] = {}
    exec(IMPORTS[name], namespace)
    return namespace[name]


def _as_array(result: Any) -> Any:
    if result is None:
        raise ValueError("an output has no translation")
    return result.numpy() if isinstance(result, torch.Tensor) else result
