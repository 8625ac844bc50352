"""Loops that only run cells over sequences, such as `dynamic_rnn`'s and Keras's."""

from collections.abc import Mapping, Sequence

from torchport.translation.inference import with_inputs
from torchport.translation.ir import Op, Program, Value, loop_parts, same, uniform
from torchport.translation.lifting.recurrent.cells import Step, steps_to
from torchport.translation.lifting.recurrent.fused import lift_fused_lstm
from torchport.translation.lifting.recurrent.gates import orders
from torchport.translation.lifting.recurrent.sequences import (
    RECURRENCE,
    across,
    batch_major_mask,
    first_steps,
    held,
    is_mask,
    is_reduction,
    is_zero,
    joined,
    last_step,
    recurrence,
    skipped,
    swapped,
)
from torchport.translation.lifting.recurrent.sums import is_last_axis
from torchport.translation.normalize.builder import build, simplified
from torchport.translation.normalize.sizes import dim, is_size_of

_MOST_DEPTH = 100


def lift_loops(program: Program) -> dict[Value, Value]:
    """Replacements for the results of each such loop."""
    readers = followers(program)
    replacements: dict[Value, Value] = {}
    for op in program.ops:
        if op.kind == "While" and (results := _Loop(op, readers).results()):
            replacements.update(zip(op.outputs, results, strict=True))
        elif op.kind == "BlockLSTM":
            replacements.update(lift_fused_lstm(op, program.users))
    return replacements


def followers(program: Program) -> dict[Op, list[Op]]:
    """The operations that directly depend on each."""
    found: dict[Op, list[Op]] = {op: [] for op in program.ops}
    for op in program.ops:
        for value in (*op.inputs, *op.after):
            found[value.op].append(op)
    return found


class _Loop:
    """Tries to say each value of a loop's body for all turns at once."""

    def __init__(self, end: Op, readers: Mapping[Op, Sequence[Op]]) -> None:
        self.end, self.parts = end, loop_parts(end)
        self.body, pending = {end}, [self.parts.current[0].op]
        while pending:
            if (op := pending.pop()) not in self.body:
                self.body.add(op)
                pending += readers[op]
        choices = [held(value) or skipped(value) for value in self.parts.next]
        self.lengths = next((choice.lengths for choice in choices if choice), None)
        self.mask = (
            batch_major_mask(self.lengths) if self.lengths and is_mask(self.lengths) else None
        )
        self.counter = self.count = self.parts.current[0]
        self.sequences: dict[Value, Value | None] = {}
        self.finals: dict[Value, Value] = {}
        self.splits: dict[Op, Sequence[Value]] = {}

    def results(self) -> list[Value] | None:
        """What the loop's variables end as, if all of them can be said."""
        if not self._find_count() or (self.lengths and self.lengths.op in self.body):
            return None
        variables = list(zip(*self.parts[:3], strict=True))
        for initial, current, following in variables:
            if current.dtype == "list" and (items := self._collected(initial, current, following)):
                kept = swapped(items)
                if following.op.inputs[1] is not self.counter:
                    kept = build("Pack", last_step(items), axis=0)
                self.finals[current] = build("ListUnstack", kept, dtype="list")
            elif new := self._new(following, current):
                for part in new.op.inputs[:-1] if new.kind == "ConcatV2" else [new]:
                    self._sequence(part)
        if not any(value.dtype != "list" for value in self.finals):
            return None
        self.finals[self.counter] = self.parts.condition.op.inputs[1]
        ends = [self._final(current, following) for _, current, following in variables]
        return [end for end in ends if end] if all(ends) else None

    def _find_count(self) -> bool:
        """Whether a counter goes from 0 to a bound, or to the longest sequence's end."""
        if self.parts.condition.kind != "Less":
            return False
        self.counter, bound = self.parts.condition.op.inputs
        if self.counter not in self.parts.current or bound.op in self.body:
            return False
        steps = orders(self.parts.next[self.counter.index], "Add")
        counts = any(first is self.counter and uniform(second) == 1 for first, second in steps)
        bounds = [each for each in _least_of(bound) if not self._is_longest(each)]
        if not (counts and bounds and uniform(self.parts.initial[self.counter.index]) == 0):
            return False
        self.count = bounds[0]
        return all(same(each, self.count) for each in bounds)

    def _is_longest(self, bound: Value) -> bool:
        return bool(self.lengths and is_reduction(bound, "Max", self.lengths))

    def _new(self, value: Value, old: Value | None) -> Value | None:
        """What a value is within the sequences. Past them it must be `old`, or zero."""
        if self.lengths is None:
            return value
        choice = held(value) or skipped(value)
        if not choice or (choice.lengths, choice.time) != (self.lengths, self.counter):
            return None
        return choice.new if (choice.old is old if old else is_zero(choice.old)) else None

    def _collected(self, initial: Value, current: Value, following: Value) -> Value | None:
        if initial.kind != "ListNew" or following.kind != "ListSet":
            return None
        items, index, item = following.op.inputs
        (size,) = initial.op.inputs
        is_last = (uniform(size), uniform(index)) == (1, 0)  # Keras keeps no more than it returns
        if items is not current or not (
            is_last or (index is self.counter and same(size, self.count))
        ):
            return None
        if self.mask:
            return self._collected_under(self.mask, item)
        new = self._new(item, None)
        whole = new and self._sequence(new)
        return _masked(whole, self.lengths) if whole and self.lengths else whole

    def _collected_under(self, mask: Value, item: Value) -> Value | None:
        """A masked step gives zeros, or else the output before it, which starts as zeros."""
        before = item.op.inputs[2] if item.kind in ("Select", "SelectV2") else item
        if before not in self.parts.current:
            whole = (new := self._new(item, None)) and self._sequence(new)
            kept, zero = build("ExpandDims", mask, -1), build("Cast", 0, dtype=item.dtype)
            return whole and build(
                "SelectV2", kept, whole, zero, name=item.op.name, dtype=item.dtype
            )
        new = self._new(item, before)
        repeats = new is self._new(self.parts.next[before.index], before)
        starts_at_zero = is_zero(self.parts.initial[before.index])
        whole = self._sequence(new) if new and repeats and starts_at_zero else None
        if not whole or whole.kind != RECURRENCE:
            return None
        self.finals.setdefault(before, last_step(whole))
        return whole

    def _final(self, current: Value, following: Value) -> Value | None:
        if current in self.finals:
            return self.finals[current]
        new = self._new(following, current)
        if new and new.kind == "ConcatV2" and all(x in self.finals for x in new.op.inputs[:-1]):
            return joined([self.finals[part] for part in new.op.inputs[:-1]])
        return None

    def _sequence(self, value: Value, depth: int = 0) -> Value | None:
        """A value in all turns. It is only right within `lengths`."""
        if value not in self.sequences:
            is_known = value.op in self.body and depth < _MOST_DEPTH
            self.sequences[value] = self._work_out(value, depth + 1) if is_known else None
        return self.sequences[value]

    def _work_out(self, value: Value, depth: int) -> Value | None:
        op = value.op
        if op.kind == "ListGet":
            items, index = op.inputs
            if index is not self.counter or items.kind != "ListUnstack" or items.op in self.body:
                return None
            source = items.op.inputs[0]
            if (source.rank or 0) < 2:
                return None
            is_whole = is_size_of(self.count, source, 0, trust_hints=True)
            return swapped(source) if is_whole else first_steps(swapped(source), self.count)
        for step in steps_to(value):
            initial = [self._initial(old, new) for old, new in zip(step.old, step.new, strict=True)]
            if all(initial):
                return self._run(step, [state for state in initial if state], depth)
        varies = [each.op in self.body for each in op.inputs]
        return across(op, varies, lambda index: self._sequence(op.inputs[index], depth))

    def _initial(self, old: Value, new: Value) -> Value | None:
        """What a state starts as, if the loop carries it from `new` to the next turn's `old`."""
        is_part = old.kind == "Split" and is_last_axis(old.op.inputs[0], old)
        current = old.op.inputs[1] if is_part else old
        if current not in self.parts.current:
            return None
        initial = self.parts.initial[current.index]
        following = self._new(self.parts.next[current.index], current)
        if not is_part:
            return initial if following is new else None
        # `state_is_tuple=False` keeps the states side by side.
        parts = following.op.inputs[:-1] if following and following.kind == "ConcatV2" else ()
        if len(parts) != len(old.op.outputs) or parts[old.index] is not new:
            return None
        if old.op not in self.splits:
            self.splits[old.op] = simplified(with_inputs(old.op, [old.op.inputs[0], initial]))
        return self.splits[old.op][old.index]

    def _run(self, step: Step, initial: Sequence[Value], depth: int) -> Value | None:
        parts = [self._sequence(part, depth) for part in step.parts]
        if not all(parts) or any(mask.op in self.body for mask in step.cell.masks):
            return None
        x = joined([part for part in parts if part])
        outputs, *states = recurrence(
            step.cell, x, self.mask or self.lengths, initial, self.end.name
        )
        for old, new, state in zip(step.old, step.new, states, strict=True):
            self.finals[old if old in self.parts.current else new] = state
        return outputs


def _least_of(bound: Value) -> list[Value]:
    found, pending = list[Value](), [bound]
    while pending and len(found) < _MOST_DEPTH:
        value = pending.pop()
        if value.kind == "Minimum":
            pending += value.op.inputs
        elif value.kind == "Maximum" and uniform(value.op.inputs[0]) == 1:
            pending.append(value.op.inputs[1])  # there is a turn even if all sequences are empty
        else:
            found.append(value)
    return found + pending


def _masked(x: Value, lengths: Value) -> Value:
    """Zeros past each sequence's end."""
    source = x.op.inputs[0] if x.kind == "Dropout" else x
    if source.kind == RECURRENCE:
        return x
    name = x.op.name
    times = build("Range", 0, dim(x, 1, name), 1, name=name)
    ends = build("ExpandDims", build("Cast", lengths, dtype="int32"), 1, name=name)
    mask = build("Less", times, ends, name=f"{name}/mask", dtype="bool")
    for _ in range(2, x.rank or 0):
        mask = build("ExpandDims", mask, -1, name=mask.op.name)
    return build("SelectV2", mask, x, build("Cast", 0, dtype=x.dtype), name=name, dtype=x.dtype)
