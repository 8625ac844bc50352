"""Running a training op on formulas: what each variable holds afterwards."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from torchport.translation.training.gradients import Gradients
from torchport.translation.training.terms import Term, const, make, match, rewrite, wildcards
from torchport_compat.graph import Graph, Node, Ref
from torchport_compat.graph.registry import input_names

_LARGEST_FORMULA = 400  # anything larger is a network, and would exhaust the stack

_FORMULAS: dict[str, Any] = {
    "AddN": lambda *terms: reduce(_add, terms),
    "Square": lambda x: x**2,
    "Rsqrt": lambda x: const(1) / make("sqrt", x),
    "Reciprocal": lambda x: const(1) / x,
    "Inv": lambda x: const(1) / x,
    "IsVariableInitialized": lambda _: const(True),
    "VarIsInitializedOp": lambda _: const(True),
    "Relu": lambda x: make("max", x, 0),
    "ClipByValue": lambda x, low, high: make("max", make("min", x, high), low),
    "SquaredDifference": lambda a, b: (a - b) ** 2,
    "L2Loss": lambda x: Term("squares", (x,)) * 0.5,
    "Fill": lambda _, value: value,
    "ZerosLike": lambda _: const(0.0),
    "OnesLike": lambda _: const(1.0),
    "Pack": lambda *terms: Term("list", value=terms),
}
_FUNCTIONS = {
    **{op: op.lower() for op in ("Sub", "Mul", "Neg", "Pow", "Abs", "Sign", "Sqrt", "Exp", "Log")},
    **{op: op.lower() for op in ("Cos", "Sin", "Tanh", "Floor", "Ceil", "Round")},
    **{op: op.lower() for op in ("IsFinite", "IsNan", "IsInf")},
    "RealDiv": "div",
    "Div": "div",
    "FloorDiv": "floordiv",
    "FloorMod": "mod",
    "Minimum": "min",
    "Maximum": "max",
    "Select": "where",
    "SelectV2": "where",
    "Less": "lt",
    "LessEqual": "le",
    "Greater": "gt",
    "GreaterEqual": "ge",
    "Equal": "eq",
    "NotEqual": "ne",
    "LogicalAnd": "and",
    "LogicalOr": "or",
    "LogicalNot": "not",
}
_PASSING = ("Identity", "RefIdentity", "Switch", "RefSwitch", "StopGradient", "CheckNumerics")

Guard = tuple[tuple[Ref, int], ...]  # the conditions under which a node runs, outermost first


class Write(NamedTuple):
    """One change of a variable. For an `Apply` op, `operands` has its inputs by name."""

    node: Node
    value: Term
    operands: Mapping[str, Term] = {}


def is_apply(op: str) -> bool:
    """Whether an op is one of TensorFlow's fused optimizer updates."""
    return op.removeprefix("Resource").removeprefix("Sparse").startswith("Apply")


def is_write(op: str) -> bool:
    """Whether an op changes the variable that is its first input."""
    changes = op.removeprefix("Resource").startswith(("Assign", "Scatter", "CountUpTo"))
    return is_apply(op) or (changes and op != "ScatterNd") or op.endswith("StridedSliceAssign")


class Execution:
    """One run of a training op.

    Attributes:
        writes: The changes of each variable, in order.
        by_lookup: The gradients that come with a row for each lookup.
    """

    def __init__(
        self,
        graph: Graph,
        op: str,
        gradients: Gradients,
        fed: Collection[Ref],
        fixed: Mapping[Ref, Any],
    ) -> None:
        self._graph = graph
        self.writes: dict[str, list[Write]] = defaultdict(list)
        self.by_lookup: set[Term] = set()
        self._given = {ref: Term("input", value=ref) for ref in fed}
        self._given |= {ref: _uniform(value, ref.node) for ref, value in fixed.items()}
        self._terms: dict[str, Term] = {}
        self._guards: dict[str, Guard] = {}
        self._after: dict[str, frozenset[str]] = {}  # the writes that precede each node
        self._gradients = gradients
        needed = graph.needed([op], self._given)
        for node in graph.nodes.values():
            if node.name in needed and not gradients.holds(node.name):
                self._note_order(node)
                term = self._run(node)
                self._terms[node.name] = term if term.size < _LARGEST_FORMULA else _opaque(node)
        self.writes = dict(self.writes)

    def writes_before(self, name: str) -> frozenset[str]:
        """The writes that a node waits for."""
        return self._after.get(name, frozenset())

    def is_guarded(self, name: str) -> bool:
        """Whether a node runs under a condition, or in a loop."""
        return bool(self._guards.get(name))

    def _note_order(self, node: Node) -> None:
        sources = [*(ref.node for ref in node.inputs), *node.controls]
        earlier = list({id(s): s for s in map(self._after.get, sources) if s}.values())
        if is_write(node.op):
            earlier.append(frozenset([node.name]))
        self._after[node.name] = earlier[0] if len(earlier) == 1 else frozenset().union(*earlier)
        guards = [*map(self._guard, node.inputs), *(self._guards.get(c, ()) for c in node.controls)]
        guard = max(guards, key=len, default=())
        self._guards[node.name] = guard[:-1] if node.op.endswith(("Merge", "Exit")) else guard

    def _guard(self, ref: Ref) -> Guard:
        node, guard = self._graph.nodes[ref.node], self._guards.get(ref.node, ())
        return (*guard, (node.inputs[1], ref.output)) if node.op.endswith("Switch") else guard

    def _held(self, ref: Ref) -> Term:
        """A tensor's formula, or the handle of the variable that it refers to."""
        if ref in self._given:
            return self._given[ref]
        if self._gradients.holds(ref.node):
            return Term("gradient", value=ref)
        term = self._terms.get(ref.node) or Term("opaque", value=ref.node)
        return Term("input", value=ref) if term.op == "input" and term.value is None else term

    def _read(self, ref: Ref, reader: Node) -> Term:
        term = self._held(ref)
        if term.op != "handle":
            return term
        done = self._after[reader.name]
        values = [write.value for write in self.writes[term.value] if write.node.name in done]
        return values[-1] if values else Term("variable", value=term.value)

    def _run(self, node: Node) -> Term:
        op = node.op
        if node.name in self._graph.variables:
            return Term("handle", value=node.name)
        if op == "Const":
            return _uniform(node.attrs["value"], node.name)
        if op.startswith("Placeholder") and node.attrs["dtype"] == "bool":
            return const(True)  # is_training
        if op in ("Placeholder", "PlaceholderV2"):
            return Term("input")
        if op in (*_PASSING, "PlaceholderWithDefault"):
            return self._held(node.inputs[0])
        args = [self._read(ref, node) for ref in node.inputs]
        if is_write(op):
            return self._write(node, args)
        if op == "ReadVariableOp":
            return args[0]
        if op.endswith("Merge") and len(args) == 2:
            return self._merge(node, args)
        return self._formula(node, args) or _opaque(node)

    def _formula(self, node: Node, args: Sequence[Term]) -> Term | None:
        op = node.op
        if op in ("Add", "AddV2"):
            return _add(*args)
        if op in _FORMULAS:
            formula: Term = _FORMULAS[op](*args)
            return formula
        if op in _FUNCTIONS:
            term = make(_FUNCTIONS[op], *args)
            return make("trunc", term) if op == "Div" and "int" in node.attrs["T"] else term
        if op == "Cast":
            return _cast(args[0], node.attrs["SrcT"], node.attrs["DstT"])
        if op == "UnsortedSegmentSum":
            return self._summed(args[0])
        if op in ("Reshape", "Squeeze") and args[0].is_scalar:
            return args[0]
        if op == "ExpandDims" and args[1] == const(0):
            return Term("list", value=(args[0],))
        if op in ("Concat", "ConcatV2"):
            axis, *lists = args if op == "Concat" else [args[-1], *args[:-1]]
            if axis == const(0) and all(part.op == "list" for part in lists):
                return Term("list", value=tuple(item for part in lists for item in part.value))
            if axis == const(0) and all(degree(part) == 1 for part in lists):
                return Term("joined", (reduce(_add, lists),))
        if op in ("Sum", "Mean") and args[0].op == "list" and args[1] == const(0):
            total: Term = reduce(_add, args[0].value)
            return total if op == "Sum" else total / len(args[0].value)
        return self._squares(node, args[0]) if op == "Sum" else None

    def _squares(self, node: Node, term: Term) -> Term | None:
        """A sum of squares. Its value is the number of axes, which must prove to be all of them."""
        if term.op not in ("mul", "pow") or term.args[1] != (
            term.args[0] if term.op == "mul" else const(2)
        ):
            return None
        axes = self._graph.nodes[node.inputs[1].node]
        if axes.op == "Const":
            return Term("squares", term.args[:1], axes.attrs["value"].size)
        if axes.op != "Range" or self._held(axes.inputs[0]) != const(0):
            return None
        if (count := self._held(axes.inputs[1])).op == "const":
            return Term("squares", term.args[:1], count.value)
        is_all = self._graph.nodes[axes.inputs[1].node].op == "Rank"
        return Term("squares", term.args[:1]) if is_all else None

    def _summed(self, term: Term) -> Term | None:
        term = rewrite(term, _clamped_rows)
        if degree(term) != 1:  # anything else would differ once rows are added
            return None
        self.by_lookup.update(term.find("gradient"))
        return Term("summed", (term,))

    def _merge(self, node: Node, args: Sequence[Term]) -> Term:
        guards = [self._guard(ref) for ref in node.inputs]
        if not all(guards) or guards[0][-1][1] == guards[1][-1][1]:
            return _opaque(node)
        condition, branch = guards[0][-1]
        return make("where", self._read(condition, node), args[1 - branch], args[branch])

    def _write(self, node: Node, args: Sequence[Term]) -> Term:
        handle = self._held(node.inputs[0])
        if handle.op != "handle":  # a temporary variable, or one inside a loop
            self.writes[node.inputs[0].node].append(Write(node, _opaque(node)))
            return _opaque(node)
        guards = [(self._read(ref, node), branch) for ref, branch in self._guards[node.name]]
        if any(term == const(not branch) for term, branch in guards):
            return handle
        writes = self.writes[handle.value]
        if any(term.op != "const" for term, _ in guards):
            writes.append(Write(node, _opaque(node)))
        elif is_apply(node.op):
            operands = dict(zip(input_names(node.op), args, strict=False))
            writes.append(Write(node, Term("applied", value=node.name), operands))
        else:
            old = writes[-1].value if writes else Term("variable", value=handle.value)
            writes.append(Write(node, self._assigned(node, old, args[-1]) or _opaque(node)))
        return handle

    def _assigned(self, node: Node, old: Term, value: Term | None) -> Term | None:
        op = node.op.removeprefix("Resource").removesuffix("VariableOp")
        if value is not None and op in ("ScatterAdd", "ScatterSub"):
            is_unique = self._graph.nodes[node.inputs[1].node].op == "Unique"
            value = value if is_unique and degree(value) else self._summed(value)
        if value is None or op == "Assign":
            return value
        if op in ("AssignAdd", "ScatterAdd", "AssignSub", "ScatterSub"):
            return make(op[-3:].lower(), old, value)
        return None


def _opaque(node: Node) -> Term:
    return Term("opaque", value=node.name)


def _uniform(value: Any, node: str) -> Term:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf" or not array.size or array.size > 2**24:
        return Term("opaque", value=node)
    first = array.flat[0]
    is_uniform = array.size == 1 or (first == array.flat[-1] and (array == first).all())
    return const(first.item()) if is_uniform else Term("opaque", value=node)


def _cast(term: Term, source: str, target: str) -> Term:
    if target == "bool":
        return term if source == "bool" else make("ne", term, 0)
    if source == "bool":
        return make("float", term)
    return make("trunc", term) if "int" in target and "int" not in source else term


def _add(a: Term, b: Term) -> Term:
    """Sums of squares join into one flat term, however many variables there are."""
    (factor, ours), (other_factor, theirs) = _as_squares(a), _as_squares(b)
    if theirs and a == const(0):
        return b
    if ours and theirs and factor == other_factor and ours.isdisjoint(theirs):
        return Term("total", value=ours | theirs) * factor
    return a + b


def _as_squares(term: Term) -> tuple[float, frozenset[Term]]:
    factor = 1.0
    if term.op == "mul" and term.args[1].op == "const":
        term, factor = term.args[0], term.args[1].value
    if term.op == "total":
        return factor, term.value
    return factor, frozenset([term] if term.op == "squares" else [])


def _clamped_rows(term: Term) -> Term | None:
    if term.op == "summed":
        return term
    rows, low, high = wildcards("rows LOW HIGH")
    found = match(make("max", make("min", rows, high), low), term)
    if found and degree(found["rows"]) == 1 and not term.find("summed"):
        return Term("clamped", (found["rows"], found["LOW"], found["HIGH"]))
    return None


def degree(term: Term) -> int | None:
    """The power of the gradient that a formula is a multiple of, or None if it is no multiple."""
    if term.op in ("gradient", "clamped"):
        return 1
    degrees = [] if term.op == "squares" else [degree(arg) for arg in term.args]
    if all(own == 0 for own in degrees):
        return 0
    match term.op, degrees:
        case "mul", [int(a), int(b)]:
            return a + b
        case ("div", [a, 0]) | ("neg" | "summed" | "joined", [a]):
            return a
        case ("where", [0, a, b]) | ("add", [a, b]) if a == b:
            return a
    return None
