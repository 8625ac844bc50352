"""Finding the runs of statements that a function repeats with other weights.

A run is a scope. In a graph without scopes it is a fork with its branches, as a residual block
is, or a layer with its norm and its activation.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

from torchport.translation.code import map_leaves
from torchport.translation.identifiers import shared_start, words
from torchport.translation.ir import Value
from torchport.translation.layers import Layer
from torchport.translation.shapes import UNARY
from torchport.translation.writing.constructors import constructor, kind_of, structure
from torchport.translation.writing.statements import Local, Member, Statement, walk

_DEEPEST = 8  # scopes
_LONGEST_FORK = 200  # statements
_MOST_MEMBERS = 40
_MOST_PASSED = 5  # arguments, and results
_FOLLOWERS = frozenset({"norm", "prelu", "dropout"})  # layers that belong to the one before


@dataclass(eq=False)
class Run:
    """Consecutive statements.

    Attributes:
        scope: The outermost scope that holds just these statements, or "".
        inner_scope: The innermost.
        members: The layers and variables that it uses, and nothing else does.
        parent: The repeated run that it lies in.
    """

    start: int
    stop: int
    scope: str
    inner_scope: str
    inputs: list[Local]
    outputs: list[Local]
    members: list[Any]
    parent: "Run | None" = None

    @property
    def is_one_layer(self) -> bool:
        """Whether it is one layer, with what follows it."""
        return sum(has_weights(x) and kind_of(x) not in _FOLLOWERS for x in self.members) < 2


def find_repeats(body: Sequence[Statement]) -> list[list[Run]]:
    """Groups of equal runs, each before those inside it. Only a group's first has runs inside."""
    lines = _Lines(body)
    scoped = _scopes(body)
    chains = list(_chains(lines))
    others = dict.fromkeys([*_forks(lines, chains), *chains], ("", ""))
    candidates = [lines.run(span, scopes) for span, scopes in (others | scoped).items()]
    groups: dict[Any, list[Run]] = defaultdict(list)
    for run in sorted(filter(None, candidates), key=lambda run: run.start):
        groups[lines.signature(run)].append(run)

    def priority(runs: list[Run]) -> tuple[bool, int]:
        """The longest first. The author's own scopes count double."""
        run = runs[0]
        return run.is_one_layer, (run.start - run.stop) * (2 if run.scope else 1)

    owners: list[Run | None] = [None] * len(body)
    copies: set[Run] = set()
    found = []
    # The one block of a stage that differs from the others is a class too.
    families = {_family(run) for runs in groups.values() if len(runs) > 1 for run in runs} - {""}
    wanted = (runs for runs in groups.values() if len(runs) > 1 or _family(runs[0]) in families)
    for runs in sorted(wanted, key=priority):
        free: list[Run] = []
        for run in runs:
            around = set(owners[run.start : run.stop])
            run.parent = owners[run.start]
            is_apart = not free or free[-1].stop <= run.start
            is_whole = run.parent and (run.start, run.stop) == (run.parent.start, run.parent.stop)
            if len(around) == 1 and run.parent not in copies and is_apart and not is_whole:
                free.append(run)
        if free and (len(runs) == 1 or len(free) >= _fewest_uses(free)):
            for run in free:
                owners[run.start : run.stop] = [run] * (run.stop - run.start)
            copies.update(free[1:])
            found.append(free)
    return found


def shared_stem(scopes: Sequence[str]) -> list[str]:
    """The words, less their numbers, with which the last parts of all these scopes begin."""
    lasts = (words(scope.rpartition("/")[2]) for scope in scopes)
    stems = [[s for word in last if (s := re.sub(r"^v?\d.*|\d.*", "", word))] for last in lasts]
    return shared_start(stems)


def has_weights(member: Layer | Value) -> bool:
    return bool(member.weights) if isinstance(member, Layer) else member.kind == "Variable"


def _family(run: Run) -> str:
    """The scope without its numbers, if the run could be one of a stage's blocks."""
    is_block = not run.is_one_layer and 2 < len(run.members) <= _MOST_MEMBERS
    return re.sub(r"\d+", "", run.scope) if is_block and len(run.outputs) == 1 else ""


def _fewest_uses(runs: Sequence[Run]) -> int:
    """How often a run must stand in the source for a class to make that shorter and clearer."""
    if runs[0].is_one_layer:
        return 6
    is_large = sum(map(has_weights, runs[0].members)) > 3
    return 2 if is_large or shared_stem([run.scope for run in runs]) else 3


class _Lines:
    """What each statement mentions, and a number that is equal for those of one form."""

    def __init__(self, body: Sequence[Statement]) -> None:
        self.body = body
        self.mentions: list[list[Local | Member]] = []
        self.targets = [[x for s in walk([top]) for x in s.targets] for top in body]
        self._numbers: dict[Any, int] = {}
        self._forms = [self._form(statement) for statement in body]
        self.first: dict[Local | Member, int] = {}
        self.last: dict[Local | Member, int] = {}
        for index, mentions in enumerate(self.mentions):
            for item in mentions:
                self.first.setdefault(item, index)
                self.last[item] = index

    def members(self, index: int) -> list[Any]:
        return [x.target for x in self.mentions[index] if type(x) is Member]

    def run(self, span: tuple[int, int], scopes: tuple[str, str]) -> Run | None:
        """These statements, if they could be a class of their own."""
        start, stop = span
        mentioned = dict.fromkeys(x for index in range(start, stop) for x in self.mentions[index])
        held = [x for x in mentioned if type(x) is Member]
        if sum(has_weights(x.target) for x in held) < 2 or stop == len(self.body):
            return None
        if not all(start <= self.first[x] and self.last[x] < stop for x in held):
            return None
        defined = dict.fromkeys(x for targets in self.targets[start:stop] for x in targets)
        inputs = [x for x in mentioned if type(x) is Local and x not in defined]
        outputs = [x for x in defined if self.last[x] >= stop]
        always = {x for statement in self.body[start:stop] for x in _always_set(statement)}
        changes_others = any(self.first[x] < start for x in defined) or any(
            x.value is not None and x.value.dtype == "list" for x in inputs
        )
        if changes_others or not always >= {*outputs}:
            return None
        if not 0 < len(outputs) <= _MOST_PASSED >= len(inputs) > 0:
            return None
        return Run(*span, *scopes, inputs, outputs, [x.target for x in held])

    def signature(self, run: Run) -> Any:
        """Equal for runs that differ only in their members' settings and weights."""
        numbers: dict[Any, int] = {}
        wiring = [
            numbers.setdefault(x, len(numbers))
            for mentions in self.mentions[run.start : run.stop]
            for x in mentions
        ]
        return (
            tuple(self._forms[run.start : run.stop]),
            tuple(wiring),
            tuple(numbers[x] for x in run.outputs),
            tuple(x.value is not None and x.value.host for x in run.inputs),
        )

    def _form(self, top: Statement) -> int:
        mentions: list[Local | Member] = []

        def blank(leaf: Any) -> Any:
            if type(leaf) not in (Local, Member):
                return leaf
            mentions.append(leaf)
            return Local if type(leaf) is Local else _member_form(leaf.target)

        parts = [
            (s.kind, map_leaves((s.value, s.targets), blank), len(s.body), len(s.orelse))
            for s in walk([top])
        ]
        self.mentions.append(mentions)
        return self._numbers.setdefault(repr(parts), len(self._numbers))


def _member_form(member: Layer | Value) -> Any:
    if isinstance(member, Value):
        return structure(constructor(member)), member.kind, _is_trainable(member)
    trained = {key: any(_is_trainable(x.value) for x in xs) for key, xs in member.weights.items()}
    return structure(constructor(member)), sorted(trained.items())


def _is_trainable(value: Value) -> bool:
    return bool(value.op.attrs.get("trainable", True))


def _always_set(statement: Statement) -> set[Local]:
    if statement.kind == "assign":
        return {*statement.targets}
    then, otherwise = (
        {x for inner in branch for x in _always_set(inner)}
        for branch in (statement.body, statement.orelse)
    )
    return then & otherwise


def _scopes(body: Sequence[Statement]) -> dict[tuple[int, int], tuple[str, str]]:
    """The span of each scope, with the outermost and the innermost name that it has."""
    paths = [statement.scope.split("/", _DEEPEST)[:-1] for statement in body]
    # A statement with no name, such as a change of layout, joins the scope around it.
    named = [index for index, statement in enumerate(body) if statement.scope]
    for before, after in pairwise(named):
        if after > before + 1:
            around = shared_start([paths[before], paths[after]])
            paths[before + 1 : after] = [around] * (after - before - 1)
    spans: dict[tuple[int, int], tuple[str, str]] = {}
    for depth in range(1, max(map(len, paths)) + 1):
        start = 0
        for path, group in groupby(path[:depth] for path in paths):
            span = start, (start := start + len(list(group)))
            if len(path) == depth and span[1] - span[0] > 1:
                scope = "/".join(path)
                spans[span] = spans.get(span, (scope,))[0], scope
    return spans


def _chains(lines: _Lines) -> Iterator[tuple[int, int]]:
    """Each statement, with the norms and activations that follow it."""

    def follows(index: int) -> bool:
        statement, before = lines.body[index], lines.targets[index - 1]
        if statement.kind != "assign" or len(statement.targets) != 1 or len(before) != 1:
            return False
        value, held = statement.targets[0].value, lines.members(index)
        is_light = {kind_of(x) for x in held} <= _FOLLOWERS and (
            bool(held) or (value is not None and value.kind in UNARY)
        )
        return is_light and lines.last[before[0]] == index and before[0] in lines.mentions[index]

    starts = [0]
    for index in range(1, len(lines.body)):
        # A norm after a sum of branches begins the next block.
        if not follows(index) or (lines.members(index) and not lines.members(starts[-1])):
            starts.append(index)
    return pairwise([*starts, len(lines.body)])


def _forks(lines: _Lines, chains: Sequence[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """From where a tensor is first read by one of several branches, to where they have met."""
    ends = [stop for start, stop in chains for _ in range(start, stop)]
    readers: dict[Local, list[int]] = defaultdict(list)
    for index, mentions in enumerate(lines.mentions):
        for item in dict.fromkeys(mentions):
            if type(item) is Local and _is_tensor(item) and item not in lines.targets[index]:
                readers[item].append(index)
    for fork, (start, *others) in readers.items():
        deaths = Counter([lines.last[fork]])
        for index in range(start, min(start + _LONGEST_FORK, len(ends)) if others else start):
            deaths.update(lines.last[x] for x in filter(_is_tensor, lines.targets[index]))
            del deaths[index]
            if index >= others[-1] and deaths.total() <= 1:
                yield start, ends[index]
                break


def _is_tensor(local: Local) -> bool:
    return local.value is not None and not local.value.host
