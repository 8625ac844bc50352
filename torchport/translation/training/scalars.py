"""Counters, powers and stored settings as formulas of the step."""

import math
from collections.abc import Collection

from torchport.translation.training.execution import Execution
from torchport.translation.training.terms import STEP, Term, const, match, rewrite, wildcards
from torchport_compat.graph import Graph, Ref
from torchport_compat.graph.registry import is_stateful


class Scalars:
    """The scalar variables that a training op reads.

    Attributes:
        step: The value of its counter, or else the checkpoint's step.
        advancing: Those that it adds a constant to, or multiplies by one.
        constant: Those that were read and that it leaves alone, with their values.
    """

    def __init__(self, graph: Graph, run: Execution, fixed: Collection[Ref]) -> None:
        self._graph, self._run, self._writes, self._fixed = graph, run, run.writes, fixed
        self.constant: dict[str, float] = {}
        self._formulas: dict[Term, Term] = {}
        counters, powers = self._changes("add"), self._changes("mul")
        steps = [name for name, change in counters.items() if change == 1]
        known = graph.collections.get("global_step", ())
        steps.sort(key=lambda name: (name not in known, "step" not in name))
        saved = graph.checkpoint.step if graph.checkpoint is not None else None
        self.step = int(self._value(steps[0], 0)) if steps else saved or 0
        self.advancing = {*counters, *powers}
        for name, change in counters.items():
            count = STEP if change == 1 else STEP * change
            offset = self._value(name, 0) - self.step * change
            self._formulas[Term("variable", value=name)] = _shifted(count, offset)
        for name, factor in powers.items():
            self._formulas[Term("variable", value=name)] = self._power(name, factor)

    def close(self, term: Term) -> Term:
        """`term` with each such variable replaced by its formula."""
        return rewrite(term, self._formula)

    def _formula(self, term: Term) -> Term | None:
        if (
            term.op == "variable"
            and not self._writes.get(term.value)
            and self._is_scalar(term.value)
        ):
            self.constant[term.value] = self._graph.value(term.value).item()
            return const(self.constant[term.value])
        return self._computed(term.value) if term.op == "opaque" else self._formulas.get(term)

    def _computed(self, name: str) -> Term | None:
        """A node that gives one number, and reads nothing but constants and one counter."""
        graph = self._graph
        if graph.spec(Ref(name)).shape != () or self._run.writes_before(name):
            return None
        nodes = [graph.nodes[n] for n in graph.needed([name], self._fixed, controls=False)]
        leaves = [node for node in nodes if not node.inputs and node.op != "Const"]
        others = (node for node in nodes if node.inputs and node.op != "ReadVariableOp")
        if len(leaves) != 1 or leaves[0].name not in self.advancing:
            return None
        if any(is_stateful(node.op) and node.op != "Assert" for node in others):
            return None
        counter = self._formulas[Term("variable", value=leaves[0].name)]
        return Term("computed", (counter,), (Ref(name), Ref(leaves[0].name)))

    def _changes(self, op: str) -> dict[str, float]:
        (change,) = wildcards("CHANGE")
        found = {
            name: match(Term(op, (Term("variable", value=name), change)), writes[-1].value)
            for name, writes in self._writes.items()
            if writes and self._is_scalar(name)
        }
        return {name: parts["CHANGE"].value for name, parts in found.items() if parts}

    def _power(self, name: str, factor: float) -> Term:
        value = self._value(name, factor)
        if abs(value) < 1e-36:
            return const(0.0)
        exponent = math.log(value, factor) if value > 0 and 0 < factor < 1 else 0.5
        if abs(exponent - round(exponent)) < 0.01 + 1e-4 * exponent:
            return const(factor) ** _shifted(STEP, round(exponent) - self.step)
        return const(value) * const(factor) ** _shifted(STEP, -self.step)

    def _is_scalar(self, name: str) -> bool:
        variable = self._graph.variables.get(name)
        return variable is not None and variable.shape in ((), (1,)) and variable.dtype != "string"

    def _value(self, name: str, first: float) -> float:
        """A variable's saved value. One that was not saved starts again."""
        is_saved = self._graph.variables[name].key is not None
        value: float = self._graph.value(name).item() if is_saved else first
        return value


def _shifted(term: Term, offset: float) -> Term:
    if not offset:
        return term
    return term + offset if offset > 0 else term - -offset
