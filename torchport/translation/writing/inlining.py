"""Joining short statements into the lines that a person would write."""

from collections import Counter
from typing import Any

from torchport.translation.code import Code, code, leaves, map_leaves, templates
from torchport.translation.ir import Value
from torchport.translation.layers import Layer
from torchport.translation.writing.constructors import kind_of
from torchport.translation.writing.statements import Local, Member, Statement, reads, walk

_WIDEST = 80  # of an expression, by a rough count
_MOST_LAYERS = 2  # in one line
_REACH = 12  # how many statements a size may move past


def compact(body: list[Statement]) -> list[Statement]:
    """Put each value that is used once into its use, where the line stays short and in order."""
    uses = Counter(local for statement in walk(body) for local in reads(statement))
    definitions = Counter(local for statement in walk(body) for local in statement.targets)
    single = {local for local, count in definitions.items() if count == 1}
    once = {local for local in single if uses[local] == 1}

    def compacted(block: list[Statement]) -> list[Statement]:
        done: list[Statement] = []
        for statement in block:
            if statement.body:
                statement.body, statement.orelse = map(
                    compacted, (statement.body, statement.orelse)
                )
                _shorten(statement, single)
                if statement.kind == "assign":  # the two branches' assignments are now one
                    once.update(x for x in statement.targets if (uses[x], definitions[x]) == (1, 2))
            if not (statement.pinned and statement.kind == "assign" and _is_update(statement)):
                _absorb(statement, done, once)
            if not _retarget(statement, done, once):
                done.append(statement)
        return done

    return compacted(body)


def _retarget(statement: Statement, done: list[Statement], once: set[Local]) -> bool:
    """Drop `b = a`, and have the statement that set `a` set `b`."""
    source = statement.value
    if statement.kind != "assign" or statement.pinned or type(source) is not Local:
        return False
    if source not in once or len(statement.targets) != 1:
        return False
    (target,) = statement.targets
    for earlier in reversed(done[-2 * _REACH :]):
        if earlier.kind == "assign" and source in earlier.targets:
            earlier.targets = tuple(target if x is source else x for x in earlier.targets)
            return True
        if any(target in (*s.targets, *reads(s)) for s in walk([earlier])):
            break
    return False


def _absorb(statement: Statement, done: list[Statement], once: set[Local]) -> None:
    """Take in the statements just before. Only those that compute no tensor may be passed."""
    wanted, place, passed = once.intersection(reads(statement)), len(done), 0
    is_adjacent = True
    while wanted and place and passed < _REACH:
        place -= 1
        earlier = done[place]
        if earlier.kind != "assign":
            return
        is_light = _is_light(earlier)
        is_wanted = len(earlier.targets) == 1 and earlier.targets[0] in wanted
        if is_wanted and (is_adjacent or is_light) and _fits(earlier, statement):
            statement.value = _substituted(statement.value, {earlier.targets[0]: earlier.value})
            wanted = wanted - set(earlier.targets) | once.intersection(reads(earlier))
            del done[place]
        else:
            is_adjacent, passed = is_adjacent and is_light, passed + 1


def _is_light(statement: Statement) -> bool:
    is_host = all(local.value is not None and local.value.host for local in statement.targets)
    return not statement.pinned and (is_host or not reads(statement))


def _is_update(statement: Statement) -> bool:
    return type(statement.value) in (Local, tuple)


def _fits(earlier: Statement, statement: Statement) -> bool:
    if type(statement.value) is Local or type(earlier.value) is Local:
        return True
    if earlier.pinned or _width(earlier.value) + _width(statement.value) > _WIDEST:
        return False
    inner, outer = _layers(earlier.value), _layers(statement.value)
    is_bare = type(earlier.value) is Code and earlier.value.template.startswith("{}(")
    # A layer with its activation is a line of its own, and so is each of several results.
    if inner and ((outer and not is_bare) or type(statement.value) is tuple):
        return False
    if inner and _is_main(statement.value) and not _prepares(earlier.value):
        return False
    return inner + outer <= _MOST_LAYERS and not (outer and _is_layout(earlier))


def _kinds(item: Any) -> set[str]:
    called = (x.target for x in leaves(item) if type(x) is Member)
    return {kind_of(layer) for layer in called if isinstance(layer, Layer)}


def _is_main(item: Any) -> bool:
    """Whether it calls a layer that begins a line, as against one that follows another."""
    return not _kinds(item).isdisjoint(("conv", "deconv", "dense", "rnn", "bidirectional"))


def _prepares(item: Any) -> bool:
    return bool(kinds := _kinds(item)) and kinds <= {"flatten", "pad"}


def _is_layout(statement: Statement) -> bool:
    value = statement.targets[0].value
    return value is not None and value.kind == "Transpose"


def _layers(item: Any) -> int:
    return sum(type(x) is Member and type(x.target) is not Value for x in leaves(item))


def _width(item: Any) -> int:
    widths = {Local: 4, Member: 16}
    text = sum(len(template) - 2 * template.count("{") for template in templates(item))
    return text + sum(
        widths.get(type(leaf)) or min(len(str(leaf)) + 1, 14) for leaf in leaves(item)
    )


def _substituted(item: Any, values: dict[Local, Any]) -> Any:
    return map_leaves(item, lambda leaf: values.get(leaf, leaf) if type(leaf) is Local else leaf)


def _shorten(statement: Statement, single: set[Local]) -> None:
    """Use a conditional expression or a loop's own test, and update a loop's variables in place."""
    first = statement.body[0]
    if statement.kind == "if":
        branches = [*statement.body, *statement.orelse]
        if (
            len(branches) == 2
            and statement.orelse
            and all(x.kind == "assign" and x.targets for x in branches)
        ):
            joined = code("{} if {} else {}", first.value, statement.value, branches[1].value)
            if first.targets == branches[1].targets and _width(joined) <= _WIDEST:
                statement.kind, statement.targets, statement.value = "assign", first.targets, joined
                statement.body, statement.orelse = [], []
        return
    if statement.kind == "while" and first.kind == "if" and not first.orelse:
        statement.value = statement.body.pop(0).value.args[0]
    if statement.body and statement.body[-1].pinned and statement.body[-1].kind == "assign":
        _update_in_place(statement.body, single)
    statement.body = statement.body or [Statement("do", (), code("pass"))]


def _update_in_place(body: list[Statement], single: set[Local]) -> None:
    """Write `h = f(h)` for `new = f(h)` and `h = new`, unless the old value is read in between."""
    update = body[-1]
    values = update.value if len(update.targets) > 1 else (update.value,)
    last_read = {x: i for i, top in enumerate(body) for s in walk([top]) for x in reads(s)}
    defined = {x: i for i, statement in enumerate(body[:-1]) for x in statement.targets}
    renamed: dict[Local, Any] = {}
    left = []
    for target, value in zip(update.targets, values, strict=True):
        is_new = type(value) is Local and value in single and value in defined
        if is_new and value not in renamed and last_read.get(target, 0) <= defined[value]:
            renamed[value] = target
        else:
            left.append((target, value))
    update.targets = tuple(target for target, _ in left)
    update.value = left[0][1] if len(left) == 1 else tuple(value for _, value in left)
    if not left:
        body.pop()
    for statement in walk(body):
        statement.value = _substituted(statement.value, renamed)
        statement.targets = tuple(renamed.get(local, local) for local in statement.targets)
