"""`BlockLSTM`, the one op that runs an LSTM over a whole sequence."""

from collections.abc import Iterator, Mapping, Sequence

from torchport.translation.ir import Op, Value
from torchport.translation.lifting.recurrent.cells import block_lstm
from torchport.translation.lifting.recurrent.sequences import recurrence, swapped, uncast
from torchport.translation.lifting.recurrent.sums import constant_index
from torchport.translation.normalize.sizes import is_size_of


def lift_fused_lstm(op: Op, users: Mapping[Value, Sequence[Op]]) -> Iterator[tuple[Value, Value]]:
    """`LSTMBlockFusedCell`, with the ops by which it finds its outputs and final states."""
    step = next(block_lstm(op), None)
    if step is None or step.parts[0].rank != 3:
        return
    count, (x,), (outputs, memories) = uncast(op.inputs[0]), step.parts, step.new
    lengths = uncast(count.op.inputs[0]) if count.kind == "Max" else None
    if lengths:
        masked = (user for user in users.get(outputs, ()) if _is_masking(user, lengths))
        outputs = next((user.outputs[0] for user in masked), outputs)
    if outputs is step.new[0] and not is_size_of(count, x, 0, trust_hints=True):
        return
    sequence, *finals = recurrence(step.cell, swapped(x), lengths, step.old, op.name)
    yield outputs, swapped(sequence)
    for states, initial, final in zip((outputs, memories), step.old, finals, strict=True):
        for user in users.get(states, ()):
            if not lengths and constant_index(user.outputs[0]) == [-1]:
                yield user.outputs[0], final
            elif lengths and user.kind == "ConcatV2" and _starts_with(user, initial):
                picks = users.get(user.outputs[0], ())
                yield from ((pick.outputs[0], final) for pick in picks if _at_ends(pick, lengths))


def _is_masking(op: Op, lengths: Value) -> bool:
    mask = op.inputs[1] if op.kind == "Mul" else op.outputs[0]
    for kind in ("Tile", "ExpandDims", "Transpose", "Cast", "Less"):
        if mask.kind != kind:
            return False
        mask = mask.op.inputs[1 if kind == "Less" else 0]
    mask = uncast(mask)
    return mask.kind == "ExpandDims" and uncast(mask.op.inputs[0]) is lengths


def _starts_with(op: Op, initial: Value) -> bool:
    first = op.inputs[0]
    return len(op.inputs) == 3 and first.kind == "ExpandDims" and first.op.inputs[0] is initial


def _at_ends(op: Op, lengths: Value) -> bool:
    if op.kind != "GatherNd" or op.inputs[1].kind != "Pack":
        return False
    times, *rows = op.inputs[1].op.inputs
    return uncast(times) is lengths and [row.kind for row in rows] in (["Range"], ["Const"])
