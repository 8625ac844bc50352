"""Repeated runs of statements become one class, and rows of its instances a sequence."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torchport.translation.code import code, map_leaves
from torchport.translation.layers import Layer
from torchport.translation.shapes import UNARY
from torchport.translation.writing.constructors import kind_of
from torchport.translation.writing.inlining import compact
from torchport.translation.writing.repeats import Run, find_repeats, shared_stem
from torchport.translation.writing.statements import (
    Function,
    Local,
    Member,
    Statement,
    members,
    reads,
    walk,
)

_SHORTEST_ROW = 3
_NOUNS = ("Block", "Layer", "Unit", "Cell", "Bottleneck")


@dataclass(eq=False)
class Block:
    """A class.

    Attributes:
        title: What it would like to be called.
        members: What its `forward` uses. Each instance has others in their places.
        is_one_layer: Whether it is one layer, with its norm and its activation.
    """

    title: str
    forward: Function
    members: list[Any]
    is_one_layer: bool
    instances: list["Instance"] = field(default_factory=list)


@dataclass(eq=False)
class Instance:
    """One use of a block. `inner_scope` is where the scopes of its members begin."""

    block: Block
    scope: str
    inner_scope: str
    members: list[Any]


@dataclass(eq=False)
class Row:
    """Instances that each take the result of the one before. A sequence takes nothing else."""

    scope: str
    members: list[Instance]
    is_sequence: bool


def gather_blocks(body: list[Statement]) -> list[Statement]:
    """Replace each run of statements that has twins by a call."""
    groups = find_repeats(body)
    inside: dict[Run | None, list[Run]] = defaultdict(list)
    for run in sorted((run for runs in groups for run in runs), key=lambda run: run.start):
        inside[run.parent].append(run)
    uses: dict[Run, Instance] = {}
    titles = [_title(runs, body[runs[0].start : runs[0].stop]) for runs in groups]
    counts = Counter(titles)
    for runs, title in zip(reversed(groups), reversed(titles), strict=True):
        first = runs[0]
        statements = _with_calls(body, range(first.start, first.stop), inside[first], uses)
        is_untold = title == "Block" or counts[title] > 1
        prefix = _shortcut(first, body[first.start : first.stop]) if is_untold else ""
        block = _block(first, prefix + title, statements)
        for run in runs:
            twins = dict(zip(first.members, run.members, strict=True))
            own = [_twin(member, twins) for member in block.members]
            uses[run] = Instance(block, run.scope, run.inner_scope, own)
    numbers = count(1)
    for run in inside[None]:
        if not run.scope:
            is_named = run.is_one_layer and isinstance(run.members[0], Layer)
            uses[run].scope = run.members[0].scope if is_named else f"block{next(numbers)}"
        _enter(uses[run])
    return _gather_rows(_with_calls(body, range(len(body)), inside[None], uses))


def _twin(member: Any, twins: Mapping[Any, Any]) -> Any:
    if not isinstance(member, Instance):
        return twins[member]
    own = [_twin(inner, twins) for inner in member.members]
    return Instance(member.block, member.scope, member.inner_scope, own)


def _enter(instance: Instance) -> None:
    instance.block.instances.append(instance)
    for member in instance.members:
        if isinstance(member, Instance):
            _enter(member)


def _with_calls(
    body: Sequence[Statement], span: range, runs: Iterable[Run], uses: Mapping[Run, Instance]
) -> list[Statement]:
    statements, done = list[Statement](), span.start
    for run in runs:
        holes = ", ".join(["{}"] * len(run.inputs))
        value = code(f"{{}}({holes})", Member(uses[run]), *run.inputs)
        statements += body[done : run.start]
        statements.append(Statement("assign", tuple(run.outputs), value, run.scope, pinned=True))
        done = run.stop
    return [*statements, *body[done : span.stop]]


def _block(run: Run, title: str, statements: list[Statement]) -> Block:
    """The first run's statements, over locals of their own."""
    first = next((x for x in run.inputs if x.value is not None and not x.value.host), None)
    own = {x: Local(x.value, "x" if x is first else x.hint) for x in run.inputs}

    def copy(item: Any) -> Any:
        def leaf(x: Any) -> Any:
            return own.setdefault(x, Local(x.value, x.hint)) if type(x) is Local else x

        return map_leaves(item, leaf)

    def copied(block: Sequence[Statement]) -> list[Statement]:
        return [
            Statement(
                s.kind,
                copy(s.targets),
                copy(s.value),
                s.scope,
                copied(s.body),
                copied(s.orelse),
                s.pinned,
            )
            for s in block
        ]

    returned = run.outputs[0] if len(run.outputs) == 1 else tuple(run.outputs)
    body = compact(copied([*statements, Statement("return", (), returned)]))
    forward = Function(copy(run.inputs), body, tuple(x.value for x in run.outputs))
    return Block(title, forward, members(body), run.is_one_layer)


def _title(runs: Sequence[Run], statements: Sequence[Statement]) -> str:
    """After the scopes, or else after what the statements do."""
    run = runs[0]
    if run.is_one_layer and len(statements) <= 4 and not _shortcut(run, statements):
        steps = (members([s]) or [x.value for x in s.targets if x.value] for s in statements)
        parts = [kind_of(x) if x in run.members else x.kind for step in steps for x in step[:1]]
        return "".join(
            part[:1].upper() + part[1:] for part in parts if part in UNARY or part.islower()
        )
    stem = shared_stem([x.inner_scope for x in runs]) or shared_stem([x.scope for x in runs])
    title = "".join(word.capitalize() for word in stem[:3] if word != "block")[:40]
    return title if title.endswith(_NOUNS) else f"{title}Block"


def _shortcut(run: Run, statements: Sequence[Statement]) -> str:
    """How a block's input comes to its end, which tells it from its like."""
    values = [x.value for statement in statements for x in statement.targets if x.value]
    given = run.inputs[0].value
    if any(x.kind == "Add" and given in x.op.inputs for x in values):
        return "Residual"
    if any(x.kind == "Add" and all(x.op.attrs.get("layers") for x in x.op.inputs) for x in values):
        is_pooled = any(kind_of(x) == "pool" for x in run.members)
        return "Pooling" if is_pooled else "Projection"
    return "Branching" if any(x.kind == "ConcatV2" for x in values) else ""


def _gather_rows(body: list[Statement]) -> list[Statement]:
    uses = Counter(local for statement in walk(body) for local in reads(statement))
    gathered = []
    for row in _rows(body, uses):
        gathered += _row_statements(row) if len(row) >= _SHORTEST_ROW else row
    return gathered


def _rows(body: Sequence[Statement], uses: Counter[Local]) -> Iterator[list[Statement]]:
    """Split the body. A row's scopes differ in one number, as "layer_0" and "layer_1" do."""
    row: list[Statement] = []
    for statement in body:
        stem = _row_stem(row[-1], statement) if row else None
        is_next = stem is not None and uses[row[-1].targets[0]] == 1
        if row and not (is_next and (len(row) == 1 or stem == _row_stem(*row[:2]))):
            yield row
            row = []
        row.append(statement)
    yield row


def _row_stem(before: Statement, after: Statement) -> str | None:
    """The scope up to its number, if the second call carries on from the first."""
    calls = [_called(statement) for statement in (before, after)]
    if not calls[0] or not calls[1] or len(before.targets) != 1 or len(after.targets) != 1:
        return None
    given, passed = reads(before), reads(after)
    if passed != [*before.targets, *given[1:]]:
        return None
    old, new = (re.split(r"(\d+)", x.scope) for x in calls if x)
    differing = [n for n, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]]
    if len(old) != len(new) or len(differing) != 1 or not old[differing[0]].isdigit():
        return None
    return "".join(old[: differing[0]]).rstrip("_-")


def _called(statement: Statement) -> Instance | None:
    held = members([statement]) if statement.pinned and statement.kind == "assign" else []
    return held[0] if held and isinstance(held[0], Instance) else None


def _row_statements(calls: Sequence[Statement]) -> list[Statement]:
    stem, (start, *others) = _row_stem(*calls[:2]) or "block", reads(calls[0])
    plural = (
        f"{stem}s" if re.search("(layer|block|unit|cell|stage)$", stem, re.I) else f"{stem}_blocks"
    )
    row = Row(plural, [x for statement in calls if (x := _called(statement))], not others)
    (result,) = calls[-1].targets
    if row.is_sequence:
        return [Statement("assign", (result,), code("{}({})", Member(row), start), pinned=True)]
    layer = Local(hint="layer" if plural.lower().endswith("layers") else "block")
    step = code(calls[0].value.template, layer, result, *others)
    return [
        Statement("assign", (result,), start),
        Statement("for", (layer,), Member(row), body=[Statement("assign", (result,), step)]),
    ]
