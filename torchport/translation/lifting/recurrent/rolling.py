"""Rolling the unrolled steps of any other cell back into a loop.

A column is one value in each step. The ops that read one weight give the first, and the others are
found by walking back from it through all steps at once. A column whose values differ in kind is a
state if it follows from the step before, and an input otherwise.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from torchport.translation.inference import make, rewrite, with_inputs
from torchport.translation.ir import Op, Program, Value, constant, ordered
from torchport.translation.lifting.recurrent.sequences import swapped
from torchport.translation.lifting.recurrent.stacking import (
    Column,
    are_alike,
    does_the_same,
    is_invariant,
    source_of,
)
from torchport.translation.lifting.recurrent.tidying import tidied
from torchport.translation.lifting.recurrent.unrolled import depends_on, rejoined
from torchport.translation.normalize.builder import build

_FEWEST_STEPS = 4
_MOST_ATTEMPTS = 16
_NEVER_ROLLED = ("Loop", "While", "Assign", "After", "List")

Key = tuple[Value, Value]  # a column's first two values, which name it


def roll_loops(program: Program) -> Program:
    """The program, with a loop for each unrolled recurrence."""
    tried: set[tuple[Value, str]] = set()
    for _ in range(_MOST_ATTEMPTS):
        places = {op: place for place, op in enumerate(program.ops)}
        found = next((x for x in _anchors(program, places) if x[0] not in tried), None)
        if found is None:
            break
        tried.add(found[0])
        if replacements := _Steps(program, places, found[1]).roll():
            program = rewrite(program, replacements, tidied)
    return program


def _anchors(
    program: Program, places: Mapping[Op, int]
) -> Iterator[tuple[tuple[Value, str], Column]]:
    """The products by each weight that follow from each other, the last weight's first."""
    products: dict[tuple[Value, str], list[Value]] = defaultdict(list)
    for op in program.ops:
        if op.kind in ("MatMul", "Conv2D") and op.inputs[1].kind == "Variable":
            products[op.inputs[1], op.kind].append(op.outputs[0])
    for key, column in reversed(products.items()):
        if len(column) >= _FEWEST_STEPS and depends_on(column[1:2], column[:1], places):
            yield key, tuple(column)


class _Steps:
    """The columns around one anchor. One may lack the last steps, where nothing needed them."""

    def __init__(self, program: Program, places: Mapping[Op, int], anchor: Column) -> None:
        self.program, self.places, self.anchor = program, places, anchor
        self.columns: dict[Key, Column] = {}
        self.inputs: dict[Key, list[Key]] = {}  # of each column that the loop computes
        self.states: dict[Key, Key] = {}  # the column from which each is carried over
        self.invariant: set[Key] = set()

    def roll(self) -> dict[Value, Value] | None:
        """Replacements for all that the steps compute, or None if they are no loop."""
        if not self._explore() or not self.states:
            return None
        order = [key for key in ordered(self.inputs, self._needs) if key in self.inputs]
        for key in order:
            self._complete(key)
        given = [key for key in self.columns if key not in self.inputs]
        outer = [x for key in given for x in self.columns[key][: 1 if key in self.states else None]]
        inner = [value for key in order for value in self.columns[key]]
        fed = [key for key in given if key not in self.states and key not in self.invariant]
        is_whole = all(len(self.columns[key]) == len(self.anchor) for key in fed)
        if not is_whole or depends_on(outer, inner, self.places):
            return None
        return self._build(order, fed)

    def _needs(self, key: Key) -> list[Key]:
        return self.inputs.get(key, [])

    def _explore(self) -> bool:
        pending = [self.anchor]
        while pending:
            column = pending.pop()
            if len(column) < 2:
                return False
            key, shortest = _key(column), self.columns.get(_key(column), column)
            if any(a is not b for a, b in zip(column, shortest, strict=False)):
                return False
            if len(self.columns.get(key, ())) >= len(column):
                continue
            self.columns[key] = column
            self.invariant.discard(key)
            self.inputs.pop(key, None)
            if is_invariant(column):
                self.invariant.add(key)
            elif self._is_computed(column):
                sources = list(zip(*(value.op.inputs for value in column), strict=True))
                self.inputs[key] = [_key(source) for source in sources]
                pending += sources
            elif depends_on(column[1:2], self._first_step(), self.places):
                self.states[key] = _key(column[1:])
                pending.append(column[1:])
        return all(source in self.inputs for source in self.states.values())

    def _first_step(self) -> list[Value]:
        return [first for first, _ in self.inputs]

    def _is_computed(self, column: Column) -> bool:
        is_plain = not column[0].kind.startswith(_NEVER_ROLLED) and column[0].dtype != "list"
        return is_plain and are_alike(column) and source_of(column) is None

    def _complete(self, key: Key) -> None:
        """Find the last step's value of a column, if anything needs one."""
        column = self.columns[key]
        if len(column) != len(self.anchor) - 1 or not self.inputs[key]:
            return
        wanted = [self._last(source) for source in self.inputs[key]]
        varying = [
            x for x, k in zip(wanted, self.inputs[key], strict=True) if k not in self.invariant
        ]
        for op in self.program.users.get(varying[0], ()) if varying and varying[0] else ():
            if does_the_same(op, column[0].op) and all(
                a and is_invariant([a, b]) for a, b in zip(wanted, op.inputs, strict=True)
            ):
                self.columns[key] = (*column, op.outputs[column[0].index])
                return

    def _last(self, key: Key) -> Value | None:
        if key in self.invariant:
            return key[0]
        column = (
            (key[0], *self.columns[self.states[key]]) if key in self.states else self.columns[key]
        )
        return next(iter(column[len(self.anchor) - 1 :]), None)

    def _build(self, order: Sequence[Key], fed: Sequence[Key]) -> dict[Value, Value]:
        count, name = len(self.anchor), self.anchor[0].op.name
        inner = {value.op for key in order for value in self.columns[key]}
        results = {value for values in self.program.results.values() for value in values}

        def is_read(value: Value) -> bool:
            return value in results or not inner.issuperset(self.program.users.get(value, ()))

        kept = [key for key in order if any(map(is_read, self.columns[key]))]
        carried = {source: key for key, source in self.states.items()}
        listed = [
            key
            for key in kept
            if key not in carried or any(map(is_read, self.columns[key][: count - 1]))
        ]
        initial = [constant(0), *(first for first, _ in self.states)]
        initial += [_new_list(count, first) for first, _ in listed]
        types = [(value.dtype, value.shape) for value in initial]
        current = make("Loop", initial, {"counters": {0}}, name, types).outputs
        time, lists = current[0], current[1 + len(self.states) :]
        body = {key: key[0] for key in self.invariant} | dict(
            zip(self.states, current[1:], strict=False)
        )
        body |= {key: _item(self.columns[key], time) for key in fed}
        copies: dict[Op, Op] = {}
        for key in order:
            op = key[0].op
            if op not in copies:
                inputs = [body[source] for source in self.inputs[key]]
                is_fixed = self.invariant.issuperset(self.inputs[key])
                is_random = op.kind.startswith(("Random", "Truncated", "Dropout", "Multinomial"))
                copies[op] = with_inputs(
                    op, inputs, (time,) if is_fixed and is_random else op.after
                )
            body[key] = copies[op].outputs[key[0].index]
        following = [build("Add", time, 1), *(body[source] for source in self.states.values())]
        following += [
            build("ListSet", items, time, body[key], name=key[0].op.name, grows=False)
            for items, key in zip(lists, listed, strict=True)
        ]
        going = build("Less", time, count, dtype="bool")
        final = make("While", [going, *current, *following], {}, name, types).outputs
        replacements, known = {}, {}
        for key, items in zip(listed, final[1 + len(self.states) :], strict=True):
            for index, value in enumerate(self.columns[key]):
                replacements[value] = _get(items, constant(index), value)
            whole = build("ListStack", items, name=key[0].op.name, dtype=key[0].dtype)
            known[self.columns[key]] = swapped(whole) if (whole.rank or 0) > 1 else whole
        for source, end in zip(self.states.values(), final[1:], strict=False):
            replacements.update(dict.fromkeys(self.columns[source][count - 1 :], end))
        whole_columns = {column: x for column, x in known.items() if len(column) == count}
        return replacements | dict(rejoined(self.program, whole_columns))


def _key(column: Column) -> Key:
    return column[0], column[1]


def _new_list(count: int, item: Value) -> Value:
    shape = None if item.shape is None else (None, *item.shape)
    return build("ListNew", count, name=item.op.name, dtype="list", shape=shape, grows=False)


def _item(column: Column, time: Value) -> Value:
    """A step's input, out of the sequence that it was cut from or of all steps' stacked."""
    first, whole = column[0], source_of(column)
    steps = swapped(whole) if whole else build("Pack", *column, name=first.op.name, axis=0)
    return _get(build("ListUnstack", steps, name=first.op.name, dtype="list"), time, first)


def _get(items: Value, index: Value, like: Value) -> Value:
    return build("ListGet", items, index, name=like.op.name, dtype=like.dtype, shape=like.shape)
