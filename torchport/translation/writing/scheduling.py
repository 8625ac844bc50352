"""From operations to statements, each in the innermost branch or loop that needs it.

Operations are lowered from the results backwards, so that only what an expression names is written.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from torchport.translation.code import Code, call, code, map_leaves
from torchport.translation.ir import (
    MAX_DEPTH,
    Op,
    Program,
    Value,
    loop_parts,
    python_data,
    uniform,
)
from torchport.translation.layers import Layer
from torchport.translation.lowering import lower
from torchport.translation.lowering.helpers.structural import put
from torchport.translation.lowering.operands import (
    Native,
    as_tensor,
    literal_tensor,
    native,
    number,
)
from torchport.translation.lowering.table import Unsupported
from torchport.translation.writing.ordering import in_order, loops_around
from torchport.translation.writing.statements import Global, Local, Member, Statement, reads, walk
from torchport.translation.writing.views import Homes, find_homes, view
from torchport_compat.errors import CheckpointError, ConfigError, printable
from torchport_compat.graph.registry import is_stateful

# The loops and branches around a statement, outermost first: a Loop, or (condition, its value).
Region = tuple[Any, ...]

_MOST_UNPACKED = 4  # more results than this stay in one sequence
_MOST_LOOPS = 16  # Python's compiler stops at 20


class Missing(NamedTuple):
    """An operation that has no translation, and why, if its op is known."""

    op: Op
    reason: str


class Scheduler:
    """Writes the statements of one function.

    Args:
        given: The locals that hold its parameters.
        positions: Where each node stood in the graph.
        homes: The variables that layers hold. None if the function has no module to hold any.
    """

    def __init__(
        self, given: Mapping[Value, Local], positions: Mapping[str, int], homes: Homes | None
    ) -> None:
        self.missing: list[Missing] = []
        self._given, self._positions, self._homes = given, positions, homes
        self._locals: dict[Any, Local] = {}
        self._regions: dict[Op, Region] = {}
        self._loops: dict[Op, frozenset[Op]] = {}

    def statements(self, results: Sequence[Value]) -> list[Statement]:
        """The body of a function that returns `results`."""
        ops = in_order(results, self._given, self._positions)
        self._loops = loops_around(ops, results, self._given)
        returned = [self._resolve(value, ()) for value in results]
        written = {op: self._write(op) for op in reversed(ops) if op in self._regions}
        blocks: dict[Region, list[Statement]] = defaultdict(list)
        for op, statements in reversed(written.items()):
            region = self._regions[op]
            if op.kind == "If" and statements[0].kind == "if":
                _add_branches(op, statements[0], region, blocks)
            elif op.kind == "While":
                _add_loop(op, statements, region, blocks)
            else:
                blocks[region] += statements
        value = returned[0] if len(returned) == 1 else tuple(returned)
        self.missing.reverse()
        return [*blocks[()], Statement("return", (), value)]

    def _use(self, op: Op, region: Region) -> None:
        # What does not change from turn to turn is computed before the loop.
        if (known := self._regions.get(op, region)) != region:
            pairs = takewhile(lambda pair: pair[0] == pair[1], zip(known, region, strict=False))
            region = tuple(part for part, _ in pairs)
        while region and isinstance(region[-1], Op) and region[-1] not in self._loops[op]:
            region = region[:-1]
        self._regions[op] = region

    def _resolve(self, item: Any, region: Region) -> Any:
        def leaf(item: Any) -> Any:
            if type(item) is Value:
                return self._tensor(item, region)
            if type(item) is Native:
                return self._held(item.value, region)
            return Member(item) if type(item) is Layer else item

        return map_leaves(item, leaf)

    def _tensor(self, value: Value, region: Region) -> Any:
        if value.kind == "Const" and value not in (self._homes or ()):
            if value.dtype == "string":  # for a function that the user writes
                return _text(value.op.attrs["value"].tolist())
            if (literal := literal_tensor(value)) is not None:
                return literal
            if self._homes is None:
                return as_tensor(python_data(value.op.attrs["value"]), value.dtype)
        if value.host:
            return self._resolve(as_tensor(native(value), value.dtype), region)
        return self._held(value, region)

    def _held(self, value: Value, region: Region) -> Any:
        op = value.op
        while value not in self._given and op.kind in ("After", "Assign"):
            for effect in op.inputs[1:] if op.kind == "After" else op.outputs:
                self._use(effect.op, region)
            value, op = op.inputs[0], op.inputs[0].op
            if value.host or value.kind == "Const":
                return self._tensor(value, region)
        if value in self._given:
            return self._given[value]
        if op.kind in ("Variable", "Const"):
            if self._homes is None:
                raise ConfigError(printable(f"This also needs the variable {op.name!r}."))
            return view(value, self._homes)
        if op.kind in ("Training", "Setting"):
            return code("self.training") if op.kind == "Training" else Global(op)
        if op.kind != "Loop":
            self._use(op, region)
        if _is_indexed(op):
            return code("{}[{}]", self._locals.setdefault(op, Local(hint="parts")), value.index)
        if op.kind == "While":
            self._locals[op, value.index] = self._local(op.inputs[1 + value.index])
        return self._local(value)

    def _local(self, value: Value) -> Local:
        """A list is changed in place, and a loop's variable keeps its name after the loop."""
        while value.kind in ("ListSet", "While") and value not in self._given:
            value = value.op.inputs[0 if value.kind == "ListSet" else 1 + value.index]
        return self._given.get(value) or self._locals.setdefault(value, Local(value))

    def _write(self, op: Op) -> list[Statement]:
        region = self._regions[op]
        if len(region) > MAX_DEPTH or sum(isinstance(part, Op) for part in region) > _MOST_LOOPS:
            raise CheckpointError(
                printable(
                    f"{op.name!r} lies in more than {_MOST_LOOPS} loops or {MAX_DEPTH} branches, "
                    "the limit."
                )
            )
        if op.kind in ("If", "While"):
            return [self._branches(op, region)] if op.kind == "If" else self._loop(op, region)
        if op.kind == "ListSet" and op.inputs[0].kind == "Const":
            raise CheckpointError(
                printable(f"{op.name!r} writes to a constant. Export the graph again.")
            )
        if op.kind in ("Assign", "ListSet"):
            return [Statement("do", (), self._resolve(_effect(op), region), op.name)]
        try:
            return self._assignments(op, lower(op), region)
        except Unsupported as error:
            self.missing.append(Missing(op, str(error)))
            return self._assignments(op, _stub_call(op), region)

    def _assignments(self, op: Op, lowered: Any, region: Region) -> list[Statement]:
        pinned = is_stateful(op.kind)
        pairs: list[tuple[tuple[Local, ...], Any]]
        if _is_indexed(op):
            pairs = [((self._locals[op],), lowered)]
        elif type(lowered) is tuple:
            used = [value for value in op.outputs if value in self._locals]
            parts = dict(enumerate(lowered))
            if absent := [value.index for value in used if parts.get(value.index) is None]:
                raise Unsupported(f"its output {absent[0]} is read")
            pairs = [((self._locals[value],), parts[value.index]) for value in used]
        else:
            pairs = [(tuple(self._local(value) for value in op.outputs), lowered)]
        return [
            Statement("assign", targets, self._resolve(value, region), op.name, pinned=pinned)
            for targets, value in pairs
        ]

    def _branches(self, op: Op, region: Region) -> Statement:
        (condition, *choices), (result,) = op.inputs, op.outputs
        for x, holds in zip(choices, (True, False), strict=True):
            if (condition, holds) in region:  # an outer branch has decided it
                value = self._resolve(native(x) if result.host else x, region)
                return Statement("assign", (self._local(result),), value, op.name)
        then, otherwise = (
            Statement(
                "assign",
                (self._local(result),),
                self._resolve(native(x) if result.host else x, (*region, (condition, holds))),
                op.name,
            )
            for x, holds in zip(choices, (True, False), strict=True)
        )
        test = self._resolve(native(condition), region)
        return Statement("if", (), test, op.name, [then], [otherwise])

    def _loop(self, op: Op, region: Region) -> list[Statement]:
        """The first values, then the loop, with only its test and its updates so far."""
        parts = loop_parts(op)
        inside = (*region, parts.current[0].op)
        counter, bounds = self._range(op) or (None, ())
        starts, targets, updates = [], [], []
        for initial, current, following in zip(*parts[:3], strict=True):
            if current is counter:
                continue
            local, held = self._local(current), native if current.host else lambda x: x
            start = self._resolve(held(initial), region)
            starts.append(Statement("assign", (local,), start, op.name))
            if (update := self._resolve(held(following), inside)) is not local:
                targets.append(local)
                updates.append(update)
        together = updates[0] if len(updates) == 1 else tuple(updates)
        end = [Statement("assign", tuple(targets), together, op.name, pinned=True)] * bool(targets)
        if counter is not None:
            turns = self._resolve(call("range", *bounds), region)
            return [*starts, Statement("for", (self._local(counter),), turns, op.name, end)]
        test = self._resolve(code("not {}", native(parts.condition)), inside)
        leave = Statement("if", (), test, op.name, [Statement("do", (), code("break"), op.name)])
        return [*starts, Statement("while", (), True, op.name, [leave, *end])]

    def _range(self, op: Op) -> tuple[Value, list[Any]] | None:
        """The counter and the arguments of `range`, if the loop just counts."""
        parts = loop_parts(op)
        if parts.condition.kind != "Less":
            return None
        counter, stop = parts.condition.op.inputs
        if not counter.host or counter not in parts.current or (op, counter.index) in self._locals:
            return None
        step = next(uniform(x) for x in parts.next[counter.index].op.inputs if x is not counter)
        if (
            counter.op in self._loops.get(stop.op, ())
            or step < 1
            or parts.next[counter.index].kind != "Add"
        ):
            return None
        bounds = [number(parts.initial[counter.index]), number(stop), step]
        return counter, bounds if step != 1 else bounds[bounds[0] == 0 : 2]


def find_missing(program: Program) -> list[Missing]:
    """All that a program needs and the table lacks."""
    given = {value: Local(value) for value in program.inputs.values()}
    scheduler = Scheduler(given, program.positions, find_homes(program.ops))
    scheduler.statements([value for values in program.results.values() for value in values])
    return scheduler.missing


def _is_indexed(op: Op) -> bool:
    return len(op.outputs) > _MOST_UNPACKED and op.kind in ("Unpack", "Split", "SplitV")


def _effect(op: Op) -> Code:
    if op.kind == "Assign":
        return code("{} = {}.detach().clone()", *op.inputs)
    items, index, item = op.inputs
    if op.attrs["grows"]:
        return call(put, items, number(index), item)
    return code("{}[{}] = {}", items, number(index), item)


def _stub_call(op: Op) -> Code:
    held = [value for value in op.inputs if value.dtype != "resource" or value.kind != "Const"]
    return code(f"{{}}({', '.join(['{}'] * len(held))})", Global(op), *held)


def _text(data: Any) -> Any:
    if isinstance(data, list):
        return [_text(item) for item in data]
    return data.decode(errors="backslashreplace") if isinstance(data, bytes) else data


def _add_branches(op: Op, new: Statement, region: Region, blocks: dict[Region, Any]) -> None:
    new.body[:0] = blocks.pop((*region, (op.inputs[0], True)), [])
    new.orelse[:0] = blocks.pop((*region, (op.inputs[0], False)), [])
    block = blocks[region]
    if block and block[-1].kind == "if" and block[-1].value == new.value:
        block[-1].body += new.body
        block[-1].orelse += new.orelse
    else:
        block.append(new)


def _add_loop(op: Op, new: list[Statement], region: Region, blocks: dict[Region, Any]) -> None:
    loop, body = new[-1], blocks.pop((*region, op.inputs[1].op), [])
    if loop.kind == "for":
        loop.body[:0] = body
    else:  # only what the test needs may run before it
        needed, before = set(reads(loop.body[0])), set()
        for statement in reversed(body):
            inner = list(walk([statement]))
            if any(target in needed for part in inner for target in part.targets):
                before.add(statement)
                needed.update(local for part in inner for local in reads(part))
        rest = [statement for statement in body if statement not in before]
        loop.body[:1] = [*(x for x in body if x in before), loop.body[0], *rest]
    blocks[region] += new
