"""From a graph's nodes to operations: the cut, with calls inlined and control flow rebuilt."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torchport.translation.inference import make
from torchport.translation.ir import MAX_DEPTH, Op, Value, constant, ordered
from torchport.translation.normalize import leaves
from torchport.translation.normalize.builder import build, simplified
from torchport.translation.normalize.frames import Frame, Frames, plain_op
from torchport.translation.normalize.modes import PLACEHOLDERS
from torchport.translation.normalize.writes import CALLS, Writes
from torchport.translation.shapes import common
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.graph import Graph, Node, Ref, Shape
from torchport_compat.graph.limits import MAX_NODES
from torchport_compat.graph.registry import is_stateful

PASSING = frozenset(
    """CheckNumerics CheckNumericsV2 DebugGradientIdentity DeepCopy EnsureShape Enter GuaranteeConst
    Identity LoopCond NextIteration PreventGradient Print ReadVariableOp Snapshot Switch""".split()  # noqa: SIM905
)
_ASSIGNMENTS = {
    **dict.fromkeys(["Assign", "AssignVariableOp"], ""),
    **dict.fromkeys(["AssignAdd", "AssignAddVariableOp"], "Add"),
    **dict.fromkeys(["AssignSub", "AssignSubVariableOp"], "Sub"),
}
_OLD_ARRAYS = ("TensorArray", "TensorArrayV2")


@dataclass
class Shared:
    """What the graph and all calls of its functions have in common."""

    graph: Graph
    positions: dict[str, int] = field(default_factory=dict)
    custom_gradients: list[str] = field(default_factory=list)
    imported: int = 0
    carried: frozenset[str] = frozenset()
    state: dict[Value, Value] = field(default_factory=dict)  # of variables, if nodes run in order
    seeds: set[Value] = field(default_factory=set)  # the variables of random generators
    # For each loop, by name, the shapes of those variables whose sizes change from turn to turn.
    invariants: dict[str, dict[int, Shape]] = field(default_factory=dict)
    is_outdated: bool = False  # a loop's body was imported with sizes that only its first turn has

    @cached_property
    def writes(self) -> Writes:
        return Writes(self.graph)


class Importer:
    """Imports the nodes of a graph, or of one call of a function, as they are needed.

    Args:
        shared: What it has in common with the others.
        nodes: The nodes.
        given: The tensors whose values are known, and whose nodes are not needed.
        caller: For a function, the importer and the node that call it.
        loop: A variable of the loop that the call is in.
    """

    def __init__(
        self,
        shared: Shared,
        nodes: Mapping[str, Node],
        given: Mapping[Ref, Value],
        caller: "tuple[Importer, Node] | None" = None,
        loop: Value | None = None,
    ) -> None:
        self._shared, self._graph, self._nodes = shared, shared.graph, nodes
        self._given, self._loop = given, loop
        self._prefix: str = f"{caller[0]._prefix}{caller[1].name}/" if caller else ""
        self._depth: int = caller[0]._depth + 1 if caller else 0
        self._frames = Frames(nodes)
        self._results: dict[Any, Sequence[Value]] = {}
        self._effects = _effects(nodes, frozenset() if caller else shared.carried)
        self._frozen = {
            node.inputs[0].node
            for node in nodes.values()
            if node.op == "Identity" and node.inputs and _is_read(node)
        }

    def run(self, targets: Iterable[Ref], controls: Iterable[str] = ()) -> list[Value]:
        """The values of these tensors. The first follows any assignments among `controls`."""
        targets = list(targets)
        effects = [name for control in controls for name in self._effects.get(control, ())]
        self._import(ordered([*self._nodes_of(targets), *effects], self._needs))
        return self._following(effects, [self._value(ref) for ref in targets], self._prefix)

    def _import(self, items: Iterable[Any]) -> None:
        for item in items:
            self._shared.imported += 1
            if self._shared.imported > MAX_NODES:
                raise self._refusal(f"its functions unfold to more than {MAX_NODES:,} nodes")
            is_node = isinstance(item, str)
            self._results[item] = self._node(self._nodes[item]) if is_node else self._frame(*item)

    def _nodes_of(self, refs: Iterable[Ref]) -> list[Any]:
        return [ref.node for ref in refs if ref not in self._given]

    def _needs(self, item: Any) -> list[Any]:
        """Besides nodes, the items are the start and the end of each loop."""
        if not isinstance(item, str):
            frame, is_end = item
            if not is_end:
                return self._nodes_of(frame.initial)
            if frame.condition is None:
                raise self._refusal(f"its loop {frame.name!r} has no condition")
            return [(frame, False), *self._nodes_of([frame.condition, *frame.next])]
        node, op = self._nodes[item], plain_op(self._nodes[item])
        if item in self._frames.variables:
            return [(self._frames.variables[item][0], op == "Exit")]
        refs = list(node.inputs[:1] if op in PASSING else node.inputs)
        if op == "Merge":
            refs += [ref for guards, _ in self._frames.choices(node) for ref, _ in guards]
        elif array := self._old_array(node):
            refs.append(array)
        needs = [*self._nodes_of(refs), *self._awaited(node)]
        return [*needs, (frame, False)] if (frame := self._own_frame(node)) else needs

    def _value(self, ref: Ref) -> Value:
        if ref in self._given:
            return self._given[ref]
        results = self._results[ref.node]
        if ref.output >= len(results):
            raise self._refusal(f"it reads {ref}, which that node does not give")
        return results[ref.output]

    def _frame(self, frame: Frame, is_end: bool) -> Sequence[Value]:
        name = self._prefix + frame.merges[0].rpartition("/")[0] if frame.merges else ""
        if not is_end:
            return _start_loop(self._shared, [self._value(ref) for ref in frame.initial], name)
        assert frame.condition is not None
        self._shared.positions[name] = self._shared.positions.get(frame.next[-1].node, 0)
        following = [self._value(ref) for ref in frame.next]
        current = self._results[frame, False]
        return _end_loop(self._shared, self._value(frame.condition), current, following)

    def _name(self, node: Node) -> str:
        return str(node.attrs.get("_name", self._prefix + node.name))

    def _node(self, node: Node) -> Sequence[Value]:
        op, name = plain_op(node), self._name(node)
        if _has_custom_gradient(node, self._nodes):
            self._shared.custom_gradients.append(name)
        if node.name in self._frames.variables:
            own, index = self._frames.variables[node.name]
            return [self._results[own, op == "Exit"][index]]
        if op == "Merge" and node.inputs:
            return self._merge(node, name)
        if op == "Const":
            if array := self._old_array(node):
                return [self._value(array)]
            return [leaves.stored(node, name, was_variable=node.name in self._frozen)]
        if not self._depth and node.name in self._graph.variables:
            return [leaves.variable(self._graph, node)]
        inputs = [self._value(ref) for ref in (node.inputs[:1] if op in PASSING else node.inputs)]
        return self._operation(node, self._following(self._awaited(node), inputs, name))

    def _operation(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        op, name = plain_op(node), self._name(node)
        if op in PASSING and inputs:
            return inputs * (2 if op == "Switch" else 1)
        if op == "IdentityN":
            return inputs
        if op in _ASSIGNMENTS and len(inputs) == 2:
            return [_assignment(_ASSIGNMENTS[op], inputs[0], inputs[1], name)]
        if op in PLACEHOLDERS and not self._depth:
            if (value := leaves.unfed(self._graph, node, next(iter(inputs), None))) is not None:
                return [value]
        elif op == "PlaceholderWithDefault":
            return inputs
        frame = self._own_frame(node)
        loop = self._results[frame, False][0] if frame and frame.merges else self._loop
        if (results := self._functional(node, inputs, loop)) is not None:
            return results
        after = (loop,) if loop is not None and _draws(node) else ()
        return simplified(make(node.op, inputs, node.attrs, name, self._types(node), after))

    def _types(self, node: Node) -> list[tuple[str, Any]]:
        dtypes = self._graph.output_dtypes(node)
        if dtypes is None:  # an unknown op
            users = self._nodes.values() if self._depth else self._graph.consumers[node.name]
            read = [r.output for user in users for r in user.inputs if r.node == node.name]
            dtypes = ("float32",) * (min(max(read, default=0), 1000) + 1)
        shapes = node.attrs.get("_output_shapes")
        shapes = shapes if isinstance(shapes, tuple) and len(shapes) == len(dtypes) else ()
        return list(zip(dtypes, shapes or [None] * len(dtypes), strict=True))

    def _merge(self, node: Node, name: str) -> list[Value]:
        choices = self._frames.choices(node)
        merged = []
        for values in (
            [self._value(ref) for _, ref in choices],
            map(constant, range(len(choices))),
        ):
            *others, (_, result) = zip(choices, values, strict=True)
            for (guards, _), value in reversed(others):
                otherwise, result = result, value
                for ref, holds in reversed(guards):
                    pair = (result, otherwise) if holds else (otherwise, result)
                    result = build("If", self._value(ref), *pair, name=name, dtype=value.dtype)
            merged.append(result)
        return merged

    def _functional(
        self, node: Node, inputs: list[Value], loop: Value | None
    ) -> list[Value] | None:
        """The results of a node that calls functions, or None for any other."""
        op, name = node.op.removeprefix("Stateless"), self._prefix + node.name
        if op in CALLS or node.op in self._graph.functions:
            return self._call(node.attrs["f"].name if op in CALLS else node.op, node, inputs, loop)
        if op == "If" and inputs:
            branches = [node.attrs[key].name for key in ("then_branch", "else_branch")]
            return self._choice([inputs[0]], branches, node, inputs[1:], loop)
        if op == "Case" and inputs and node.attrs["branches"]:
            branches = [branch.name for branch in node.attrs["branches"]]
            numbers = range(len(branches) - 1)  # any other index means the last branch
            tests = [build("Equal", inputs[0], n, name=name, dtype="bool") for n in numbers]
            return self._choice(tests, branches, node, inputs[1:], loop)
        return self._while(node, inputs) if op == "While" and inputs else None

    def _choice(
        self,
        tests: Sequence[Value],
        branches: Sequence[str],
        node: Node,
        inputs: list[Value],
        loop: Value | None,
    ) -> list[Value]:
        """The results of the first branch whose test holds, or else of the last."""
        name, before, results, states = self._prefix + node.name, self._shared.state, [], []
        for branch in branches:
            self._shared.state = dict(before)
            results.append(self._call(branch, node, inputs, loop))
            states.append(self._shared.state)

        def chosen(*values: Value) -> Value:
            result = values[-1]
            for test, value in zip(reversed(tests), reversed(values[:-1]), strict=True):
                result = build("If", test, value, result, name=name, dtype=value.dtype)
            return result

        written = dict.fromkeys(variable for state in states for variable in state)
        self._shared.state = {x: chosen(*(state.get(x, x) for state in states)) for x in written}
        return list(map(chosen, *results))

    def _while(self, node: Node, inputs: list[Value]) -> list[Value]:
        """The variables that its functions change are carried after the loop's own."""
        name, body, shared = self._prefix + node.name, node.attrs["body"].name, self._shared
        indices = shared.writes.of(node) if self._graph.has_objects else ()
        written, count = list(dict.fromkeys(inputs[index] for index in indices)), len(inputs)
        current = _start_loop(shared, [*inputs, *(shared.state.get(x, x) for x in written)], name)
        shared.state |= zip(written, current[count:], strict=True)
        is_kept, before = self._unchanged(body), dict(shared.state)
        seen = [a if index in is_kept else current[index] for index, a in enumerate(inputs)]
        condition = self._call(node.attrs["cond"].name, node, seen, current[0])
        if shared.state != before:
            raise self._refusal(f"the condition of its loop {name!r} changes a variable")
        following = self._call(body, node, seen, current[0])
        if len(condition) != 1 or len(following) != count:
            raise self._refusal(f"the functions of its loop {name!r} do not fit it")
        following += [shared.state[x] for x in written]
        final = _end_loop(shared, condition[0], current, following)
        shared.state |= zip(written, final[count:], strict=True)
        return [a if index in is_kept else final[index] for index, a in enumerate(inputs)]

    def _call(self, key: str, node: Node, inputs: list[Value], loop: Value | None) -> list[Value]:
        function = self._graph.functions.get(key)
        if function is None or len(function.inputs) != len(inputs):
            raise self._refusal(f"it has no function {key!r} that {node.name!r} could call")
        if self._depth >= MAX_DEPTH:
            raise self._refusal(f"its calls are nested deeper than the limit of {MAX_DEPTH}")
        if function.gradient:
            self._shared.custom_gradients.append(self._prefix + node.name)
        given = dict(zip(map(Ref, function.inputs), inputs, strict=True))
        inner = type(self)(self._shared, function.nodes, given, (self, node), loop)
        return inner.run(function.outputs, function.controls)

    def _unchanged(self, key: str) -> set[int]:
        """The arguments that a loop's body hands back as they are, as it does with variables."""
        function, unchanged = self._graph.functions.get(key), set()
        for index, ref in enumerate(function.outputs if function else ()):
            assert function is not None
            while (node := function.nodes[ref.node]).op == "Identity" and node.inputs:
                ref = node.inputs[0]
            if function.inputs[index : index + 1] == (ref.node,):
                unchanged.add(index)
        return unchanged

    def _awaited(self, node: Node) -> list[str]:
        """The assignments that a node waits for, and that its inputs have not waited for."""
        if not node.controls or not node.inputs or not self._effects:
            return []
        earlier = (self._nodes[ref.node] for ref in node.inputs)
        done = {name for source in earlier if source.inputs for name in source.controls}
        controls = (name for name in node.controls if name not in done)
        return [effect for name in controls for effect in self._effects.get(name, ())]

    def _following(self, effects: Sequence[str], values: list[Value], name: str) -> list[Value]:
        done = [v for effect in effects for v in self._results[effect] if v.kind == "Assign"]
        if not done or not values:
            return values
        index = next((i for i, value in enumerate(values) if value.kind != "Const"), 0)
        waiting = build("After", values[index], *dict.fromkeys(done), name=name)
        return [*values[:index], waiting, *values[index + 1 :]]

    def _own_frame(self, node: Node) -> Frame | None:
        """The loop that a node must stay in, even if it reads nothing from it."""
        frame = self._frames.frame_of.get(node.name)
        return frame if frame and (_draws(node) or node.op in self._graph.functions) else None

    def _old_array(self, node: Node) -> Ref | None:
        """Before version 1.0, a TensorArray's first flow was a constant under its name."""
        if node.op != "Const" or not node.name.endswith("/Const"):
            return None
        owner = self._nodes.get(node.name.removesuffix("/Const"))
        return Ref(owner.name) if owner and owner.op in _OLD_ARRAYS else None

    def _refusal(self, reason: str) -> CheckpointError:
        return CheckpointError(printable(f"Cannot translate {self._graph.path}: {reason}."))


def _is_read(node: Node) -> bool:
    """Whether an `Identity` is what freezing leaves of a variable's read."""
    leaf = node.name.rpartition("/")[2]
    return node.name == f"{node.inputs[0].node}/read" or leaf.startswith("ReadVariableOp")


def _has_custom_gradient(node: Node, nodes: Mapping[str, Node]) -> bool:
    """TensorFlow 2 also marks its calls so, and `tf.nn.silu`, whose gradient is the usual one."""
    if "_gradient_op_type" not in node.attrs or node.op in CALLS:
        return False
    result = nodes[node.inputs[0].node] if node.op == "IdentityN" and node.inputs else node
    factors = [nodes[ref.node].op for ref in result.inputs]
    return not (
        result.op == "Mul" and factors[1:] == ["Sigmoid"] and result.inputs[0] in node.inputs
    )


def _draws(node: Node) -> bool:
    """Whether each run of a node gives something new: random numbers, or an empty list."""
    return is_stateful(node.op) or node.op in ("TensorListReserve", "EmptyTensorList")


def _effects(nodes: Mapping[str, Node], carried: frozenset[str]) -> dict[str, tuple[str, ...]]:
    """For each assignment, itself; for each node that only groups others, those among them."""
    effects: dict[str, tuple[str, ...]] = {}
    for node in nodes.values():
        if node.op in _ASSIGNMENTS and node.inputs and node.name not in carried:
            if node.name != f"{node.inputs[0].node}/Assign":  # which initializes it
                effects[node.name] = (node.name,)
        elif node.op in ("NoOp", "Identity", "ReadVariableOp") and effects:
            earlier = (*node.controls, *(ref.node for ref in node.inputs))
            parts = [effects[name] for name in earlier if name in effects]
            if len(parts) == 1:
                effects[node.name] = parts[0]
            elif parts:
                effects[node.name] = tuple(dict.fromkeys(e for part in parts for e in part))
    return effects


def _assignment(change: str, target: Value, value: Value, name: str) -> Value:
    new = build(change, target, value, name=name) if change else value
    while target.kind in ("After", "Assign"):
        target = target.op.inputs[0]
    return build("Assign", target, new, name=name) if target.kind == "Variable" else new


def _start_loop(shared: Shared, initial: Sequence[Value], name: str) -> Sequence[Value]:
    attrs = {"invariants": dict(shared.invariants.get(name, {}))}
    return make("Loop", initial, attrs, name, [(value.dtype, None) for value in initial]).outputs


def _end_loop(
    shared: Shared, condition: Value, current: Sequence[Value], following: Sequence[Value]
) -> Sequence[Value]:
    loop: Op = current[0].op
    for index, (old, new) in enumerate(zip(current, following, strict=True)):
        is_known = old.dtype != "list" and new.shape is not None
        if is_known and (shape := common(old.shape, new.shape)) != old.shape:
            shared.invariants.setdefault(loop.name, {})[index] = shape
            shared.is_outdated = True
    types = [(value.dtype, value.shape) for value in current]
    return make("While", (condition, *current, *following), {}, loop.name, types).outputs
