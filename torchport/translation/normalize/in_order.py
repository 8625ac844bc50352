"""Importing TensorFlow 2's functions, whose reads and writes happen in the order of their nodes.

A write only changes what later reads give, so a variable that a loop or a branch changes becomes
one of its results. Each variable is assigned once, after everything else.
"""

from collections.abc import Iterable, Mapping, Sequence

from torchport.translation.inference import make
from torchport.translation.ir import Value, ordered
from torchport.translation.normalize.builder import build, like
from torchport.translation.normalize.importer import Importer
from torchport.translation.normalize.modes import PLACEHOLDERS
from torchport.translation.normalize.writes import is_write
from torchport_compat.graph import Node, Ref

_READS = ("ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape")
_CHANGES = {
    "AssignAddVariableOp": "Add",
    "AssignSubVariableOp": "Sub",
    "ResourceStridedSliceAssign": "TensorStridedSliceUpdate",
    **{
        f"ResourceScatter{kind}{change}": f"TensorScatter{change}"
        for kind in ("", "Nd")
        for change in ("Update", "Add", "Sub", "Max", "Min")
    },
}
_DRAWS = {
    f"Stateless{name}{version}": op
    for version in ("", "V2")
    for name, op in [
        ("RandomUniform", "RandomUniform"),
        ("RandomNormal", "RandomStandardNormal"),
        ("TruncatedNormal", "TruncatedNormal"),
    ]
}


class OrderedImporter(Importer):
    """Imports what is needed, and all that changes a variable, from the first node to the last."""

    def run(self, targets: Iterable[Ref], controls: Iterable[str] = ()) -> list[Value]:
        targets, self._effects = list(targets), {}
        writers = [name for name, node in self._nodes.items() if self._shared.writes.of(node)]
        needed = set(ordered([*self._nodes_of(targets), *writers], self._needs))
        if all(isinstance(item, str) for item in needed):
            self._import(name for name in self._nodes if name in needed)
        elif writers:
            raise self._refusal("it changes a variable beside a loop of TensorFlow 1's kind")
        else:
            self._import(ordered(self._nodes_of(targets), self._needs))
        results = [self._value(ref) for ref in targets]
        return results if self._depth else self._with_assignments(results, targets)

    def _operation(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        state, name = self._shared.state, self._prefix + node.name
        if node.op in _READS and inputs:
            inputs = [self._read(inputs[0], name), *inputs[1:]]
        if is_write(node.op) and inputs:
            variable, old = inputs[0], state.get(inputs[0], inputs[0])
            if variable.kind not in ("Variable", "Input", "Const"):
                raise self._refusal(f"{name!r} changes a variable that is chosen as it runs")
            label = f"{name}/{variable.op.name.rpartition('/')[2]}"
            self._shared.positions[label] = self._shared.positions.get(name, 0)
            state[variable] = _changed(node, label, old, inputs[1:])
            return [old]
        if node.op in _DRAWS and (seeds := _variables(inputs[1:3])) and seeds <= state.keys():
            self._shared.seeds |= seeds  # they change at each draw, as torch's generator does
            node, inputs = node._replace(op=_DRAWS[node.op]), inputs[:1]
        results = super()._operation(node, self._with_own_lists(node, inputs, name))
        is_drawn = (
            results and results[0].kind == "Dropout" and results[0].op.inputs[0] not in inputs
        )
        if is_drawn and node.op in ("Mul", "SelectV2"):  # it was traced with training=True
            return [like(results[0].op, *results[0].op.inputs, always=True)]
        return results

    def _with_own_lists(self, node: Node, inputs: list[Value], name: str) -> list[Value]:
        """The inputs. A list from outside a loop that the node changes is copied in each turn."""
        if (loop := self._loop) is None:
            return inputs
        changed = {0} if node.op in ("TensorListSetItem", "TensorListPushBack") else set()
        if node.op.endswith("While"):
            changed = {*range(len(inputs))} - self._unchanged(node.attrs["body"].name)
        return [
            make("ListCopy", [x], {}, name, [(x.dtype, x.shape)], (loop,)).outputs[0]
            if index in changed and x.dtype == "list" and loop.op not in ordered([x.op])
            else x
            for index, x in enumerate(inputs)
        ]

    def _read(self, variable: Value, name: str) -> Value:
        """No gradient flows from a read back through a write."""
        value = self._shared.state.get(variable, variable)
        is_new = value is not variable and value.is_float
        return build("StopGradient", value, name=name) if is_new else value

    def _with_assignments(self, results: list[Value], targets: Sequence[Ref]) -> list[Value]:
        """The results, of which the first waits for the variables to get their last values."""
        state = {x: new for x, new in self._shared.state.items() if x.kind == "Variable"}
        served = (
            x.ref for signature in self._graph.signatures.values() for x in signature[1].values()
        )
        is_whole = {*targets}.issuperset(served)
        state = {x: new for x, new in state.items() if x not in self._shared.seeds}
        kept = _kept(state, results, is_whole=is_whole)
        if not kept or not results:
            return results
        copies = {x: make("DeepCopy", [x], {}, x.op.name, [(x.dtype, x.shape)]) for x in kept}

        def before(value: Value) -> Value:
            """A variable's name would mean its new value."""
            return copies[value].outputs[0] if value in copies else value

        assignments = []
        for variable in kept:
            name = f"{variable.op.name}/assign"
            self._shared.positions[name] = len(self._shared.positions)
            assignments.append(build("Assign", variable, before(state[variable]), name=name))
        first, *others = map(before, results)
        return [build("After", first, *assignments, name=name), *others]


def _variables(values: Iterable[Value]) -> set[Value]:
    """The variables that these are computed from."""
    return {op.outputs[0] for op in ordered(x.op for x in values) if op.kind == "Variable"}


def _kept(state: Mapping[Value, Value], results: Sequence[Value], *, is_whole: bool) -> list[Value]:
    """The variables to assign. For a part of a function, only those that it reads."""

    def is_fed(value: Value) -> bool:
        return all(op.kind not in PLACEHOLDERS for op in ordered([value.op]))

    changed = [variable for variable, new in state.items() if new is not variable]
    wanted = [*_variables(results), *(x for x in changed if is_whole and is_fed(state[x]))]
    kept = {*wanted}
    for variable in wanted:
        wanted += (more := _variables([state.get(variable, variable)]) - kept)
        kept |= more
    return [variable for variable in changed if variable in kept]


def _changed(node: Node, name: str, old: Value, inputs: Sequence[Value]) -> Value:
    """A variable's value after a write. An op that is not known here is reported as missing."""
    if node.op == "AssignVariableOp" and inputs:
        return inputs[0]
    if node.op in _CHANGES and node.op.startswith("ResourceScatter") and "Nd" not in node.op:
        inputs = [build("ExpandDims", index, -1, name=name) for index in inputs[:1]] + [*inputs[1:]]
    types = [(old.dtype, old.shape)]
    return make(_CHANGES.get(node.op, node.op), [old, *inputs], node.attrs, name, types).outputs[0]
