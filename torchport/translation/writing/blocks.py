"""Scopes that have one structure become one class, which is used many times."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from torchport.translation.code import Code, code, leaves, map_leaves
from torchport.translation.ir import Value
from torchport.translation.layers import Layer
from torchport.translation.writing.inlining import compact
from torchport.translation.writing.statements import (
    Function,
    Local,
    Member,
    Statement,
    members,
    reads,
    walk,
)

_DEEPEST = 8  # scopes
_FEWEST_STATEMENTS = 3
_MOST_PASSED = 5  # arguments, and results


@dataclass(eq=False)
class Block:
    """A class. Its `forward` names the members of its first instance."""

    forward: Function
    instances: list["Instance"] = field(default_factory=list)


@dataclass(eq=False)
class Instance:
    """One use of a block. Its members stand in the order of those of the other instances."""

    block: Block
    scope: str
    members: list[Any]


@dataclass(eq=False)
class _Run:
    """Consecutive statements under one scope."""

    scope: str
    start: int
    statements: list[Statement]
    inputs: list[Local]
    outputs: list[Local]
    members: list[Any]


def gather_blocks(body: list[Statement]) -> list[Statement]:
    """Replace each run of statements that has a twin by a call. Outer scopes are tried first."""
    uses = Counter(x for statement in walk(body) for x in _mentions(statement))
    taken: dict[int, tuple[_Run, Statement]] = {}
    covered: set[int] = set()
    for depth in range(1, _DEEPEST + 1):
        groups: dict[Any, list[_Run]] = defaultdict(list)
        for run in _runs(body, depth, covered, uses):
            groups[_signature(run)].append(run)
        for runs in (runs for runs in groups.values() if len(runs) > 1):
            block = _block(runs[0])
            for run in runs:
                block.instances.append(Instance(block, run.scope, run.members))
                holes = ", ".join(["{}"] * len(run.inputs))
                value = code(f"{{}}({holes})", Member(block.instances[-1]), *run.inputs)
                call = Statement("assign", tuple(run.outputs), value, run.scope, pinned=True)
                taken[run.start] = (run, call)
                covered.update(range(run.start, run.start + len(run.statements)))
    return [
        taken[index][1] if index in taken else statement
        for index, statement in enumerate(body)
        if index in taken or index not in covered
    ]


def _mentions(statement: Statement) -> list[Any]:
    found = [leaf for leaf in leaves(statement.value) if type(leaf) in (Local, Member)]
    return [*found, *statement.targets]


def _runs(
    body: list[Statement], depth: int, covered: set[int], uses: Counter[Any]
) -> Iterator[_Run]:
    scopes: list[str | None] = []
    for index, statement in enumerate(body):
        parts = statement.scope.split("/", depth)
        is_open = len(parts) > depth and index not in covered
        scopes.append("/".join(parts[:depth]) if is_open else None)
    _bridge(scopes, body, covered)
    for scope, group in groupby(range(len(body)), scopes.__getitem__):
        places = list(group)
        if scope is None or len(places) < _FEWEST_STATEMENTS:
            continue
        statements = body[places[0] : places[-1] + 1]
        inner = list(walk(statements))
        own = Counter(x for statement in inner for x in _mentions(statement))
        defined = dict.fromkeys(x for statement in inner for x in statement.targets)
        inputs = list(dict.fromkeys(x for s in inner for x in reads(s) if x not in defined))
        outputs = [x for x in defined if own[x] < uses[x]]
        held = members(statements)
        top = {x for s in statements for x in _always_set(s)}
        is_private = all(own[Member(x)] == uses[Member(x)] for x in held) and top >= {*outputs}
        is_worthwhile = sum(map(_has_weights, held)) >= 2
        if is_private and is_worthwhile and 0 < len(outputs) <= _MOST_PASSED >= len(inputs) > 0:
            yield _Run(scope, places[0], statements, inputs, outputs, held)


def _bridge(scopes: list[str | None], body: Sequence[Statement], covered: set[int]) -> None:
    """A statement with no name, such as a change of layout, joins the scope around it."""
    last = None
    for index, statement in enumerate(body):
        if statement.scope or index in covered:
            if last is not None and scopes[last] == scopes[index]:
                scopes[last:index] = [scopes[index]] * (index - last)
            last = index


def _always_set(statement: Statement) -> set[Local]:
    then, otherwise = (
        {x for inner in branch for x in _always_set(inner)}
        for branch in (statement.body, statement.orelse)
    )
    return {*statement.targets} if statement.kind == "assign" else then & otherwise


def _has_weights(member: Any) -> bool:
    return bool(member.weights) if isinstance(member, Layer) else member.kind == "Variable"


def _signature(run: _Run) -> str:
    """Equal for runs that differ only in their members' sizes and weights."""
    numbers: dict[Any, int] = {}

    def label(leaf: Any) -> Any:
        if type(leaf) in (Local, Member):
            return (type(leaf).__name__, numbers.setdefault(leaf, len(numbers)))
        return leaf if leaf is None or type(leaf) in (bool, int, float, str) else repr(leaf)

    def shape(block: Sequence[Statement]) -> list[Any]:
        return [
            (s.kind, map_leaves((s.value, s.targets), label), shape(s.body), shape(s.orelse))
            for s in block
        ]

    body = shape(run.statements)
    kinds = [map_leaves(settings_of(x), _blank) for x in run.members]
    hosts = [x.value is not None and x.value.host for x in run.inputs]
    return repr((body, map_leaves(run.outputs, label), kinds, hosts))


def settings_of(member: Layer | Value) -> Code:
    """The expression that describes a member. Its numbers may differ from instance to instance."""
    if isinstance(member, Layer):
        frozen = [key for key, parts in member.weights.items() if not _is_trainable(parts[0].value)]
        return code("{}", member.constructor, str(frozen))
    kind = str((member.kind, member.dtype, _is_trainable(member)))
    return code("{}", list(member.shape or ()), kind)


def _is_trainable(value: Value) -> bool:
    return bool(value.op.attrs.get("trainable", True))


def _blank(leaf: Any) -> Any:
    return type(leaf).__name__ if type(leaf) in (int, float) else leaf


def _block(run: _Run) -> Block:
    """The run's statements, over locals of their own."""
    first = next((x for x in run.inputs if x.value is not None and not x.value.host), None)
    own = {x: Local(x.value, "x" if x is first else x.hint) for x in run.inputs}
    for statement in walk(run.statements):
        own.update((x, Local(x.value, x.hint)) for x in statement.targets if x not in own)

    def copy(item: Any) -> Any:
        return map_leaves(item, lambda leaf: own[leaf] if type(leaf) is Local else leaf)

    for statement in walk(run.statements):
        statement.value, statement.targets = copy((statement.value, statement.targets))
    returned = copy(run.outputs[0] if len(run.outputs) == 1 else tuple(run.outputs))
    body = compact([*run.statements, Statement("return", (), returned)])
    return Block(Function(copy(run.inputs), body, tuple(x.value for x in run.outputs)))
