"""What a trace took for granted about sizes.

Wherever `forward` compared a size, the trace holds only the branch that the example took. torch
notes each such comparison, but ONNX has no place for them. They tell us which sizes to check.
"""

from collections.abc import Collection, Sequence
from typing import Any

import sympy
import torch

from torchport_compat.torch_utils.torch_internals import size_formula, size_guards

_MOST_SIZES = 8


class ShapeGuards:
    """The conditions under which a trace holds.

    Args:
        sizes: The sizes of the trace's inputs.
    """

    def __init__(self, sizes: Sequence[int | torch.SymInt]) -> None:
        symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
        self._example = {name: sympy.Integer(n) for name, n in map(size_formula, symbolic)}
        self._conditions = _conditions(*size_guards(symbolic[0])) if symbolic else []
        self._pinned = {
            each.lhs: each.rhs
            for each in self._conditions
            if isinstance(each, sympy.Eq) and each.lhs.is_Symbol and each.rhs.is_Integer
        }

    def size(self, size: int | torch.SymInt) -> int | str:
        """A size as a number if it can be only one, or else as a formula."""
        if isinstance(size, int):
            return size
        formula = size_formula(size)[0].xreplace(self._pinned)
        return int(formula) if formula.is_number else str(formula)

    def failing_sizes(self, symbols: Collection[str]) -> set[int]:
        """A few sizes of one axis at which `forward` would take another branch."""
        own = {symbol for symbol in self._example if str(symbol) in symbols}
        found: set[int] = set()
        for condition in self._conditions:
            if own.isdisjoint(condition.free_symbols):
                continue
            constants = condition.atoms(sympy.Integer) | {
                self._example[symbol] for symbol in condition.free_symbols & set(self._example)
            }
            # Size 1 is always checked, and nearly every layer has a condition on it.
            nearby = {abs(int(value)) + step for value in constants for step in (-1, 0, 1)}
            failing = (n for n in sorted(nearby) if n > 1 and self._fails(condition, own, n))
            if (size := next(failing, None)) and len(found) < _MOST_SIZES:
                found.add(size)
        return found

    def _fails(self, condition: Any, symbols: Collection[Any], size: int) -> bool:
        values = self._example | dict.fromkeys(symbols, sympy.Integer(size))
        try:
            return condition.xreplace(values) is sympy.false
        except (ZeroDivisionError, AssertionError):  # torch's Mod and FloorDiv, off their domain
            return False


def _conditions(ranges: dict[Any, Any], guards: list[Any]) -> list[Any]:
    conditions: list[Any] = []
    for symbol, bounds in ranges.items():
        if bounds.is_singleton():
            conditions.append(sympy.Eq(symbol, bounds.lower))
        else:
            conditions += [symbol >= bounds.lower] if bounds.lower.is_Integer else []
            conditions += [symbol <= bounds.upper] if bounds.upper.is_Integer else []
    return conditions + guards
