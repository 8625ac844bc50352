"""Running the lifts, one pass each."""

from collections.abc import Callable, Collection

from torchport.translation.inference import rewrite
from torchport.translation.ir import MALFORMED, Op, Program, Value, sources
from torchport.translation.lifting.activations import lift_activation, lift_dropout
from torchport.translation.lifting.attention import lift_attention
from torchport.translation.lifting.context import Context
from torchport.translation.lifting.convolutions import lift_convolution
from torchport.translation.lifting.dense import lift_dense
from torchport.translation.lifting.einsum_dense import lift_einsum_dense
from torchport.translation.lifting.embeddings import lift_embedding, lift_table
from torchport.translation.lifting.fused_layer_norm import lift_fused_layer_norm
from torchport.translation.lifting.images import lift_flatten, lift_padding, lift_pool, lift_resize
from torchport.translation.lifting.layout import propagate_layout
from torchport.translation.lifting.losses import lift_loss
from torchport.translation.lifting.normalizations import (
    drop_updates,
    lift_batch_norm,
    lift_layer_norm,
)
from torchport.translation.lifting.recurrent import lift_recurrent, roll_loops
from torchport.translation.lifting.sizes import trace_sizes
from torchport.translation.normalize.builder import simplified
from torchport.translation.normalize.tidying import merge_twins

Lift = Callable[[Op, Context], dict[Value, Value] | None]
Pass = Callable[[Program, Context], Program]  # it gives the same program if it finds nothing


def each_op(function: Lift) -> Pass:
    """The pass that offers each operation to a lift."""

    def run(program: Program, context: Context) -> Program:
        replacements = _search(function, context)
        return rewrite(program, replacements, simplified) if replacements else program

    return run


# Larger patterns come first, before smaller ones take their parts.
LIFTS: dict[str, Pass] = {
    "recurrent layers": lift_recurrent,
    "loops over unrolled steps": lambda program, _: roll_loops(program),
    "batch norms": lambda program, context: drop_updates(
        each_op(lift_batch_norm)(program, context)
    ),
    "layer norms": each_op(lift_layer_norm),
    "fused layer norms": each_op(lift_fused_layer_norm),
    "attention": each_op(lift_attention),
    "activations": each_op(lift_activation),
    "losses": each_op(lift_loss),
    "embeddings": each_op(lift_embedding),
    "convolutions": each_op(lift_convolution),
    "dense layers": each_op(lift_dense),
    "dense layers with heads": each_op(lift_einsum_dense),
    "tables of positions": each_op(lift_table),
    "pools": each_op(lift_pool),
    "resizing": each_op(lift_resize),
    "changes of layout": lambda program, _: merge_twins(propagate_layout(program)),
    "flatten layers": each_op(lift_flatten),
    "padding layers": each_op(lift_padding),
    "dropout layers": each_op(lift_dropout),
    "shared sizes": lambda program, _: trace_sizes(program),
}
STEPS = tuple(f"Finding {name}" for name in LIFTS)


def lift(
    context: Context,
    without: Collection[str] = (),
    progress: Callable[[str], None] = lambda step: None,
) -> list[str]:
    """Replace what the lifts find in `context.program`, and return the names of those that did."""
    used = []
    for (name, run), step in zip(LIFTS.items(), STEPS, strict=True):
        progress(step)
        before = context.program
        try:
            context.program = before if name in without else run(before, context)
        except MALFORMED as error:  # a pattern that is missed costs only readability
            reason = f"{type(error).__name__}: {str(error)[:160]}"
            context.notes[
                f"The {name} are translated as plain ops, since a node is unusual ({reason})."
            ] = None
        if context.program.results != before.results:
            used.append(name)
    return used


def _search(function: Lift, context: Context) -> dict[Value, Value]:
    """Offer each operation that is still needed, from the results backwards."""
    program, replacements = context.program, dict[Value, Value]()
    old = set(program.ops)
    live = {value.op for values in program.results.values() for value in values}
    for op in reversed(program.ops):
        if op not in live or not op.outputs:
            continue
        # A gradient that the loss reads uses weights backwards, and must not name their layers.
        if "_grad/" not in op.name and not any(value in replacements for value in op.outputs):
            replacements.update(function(op, context) or {})
        pending = [replacements[value].op for value in op.outputs if value in replacements]
        if len(pending) < len(op.outputs):
            pending += sources(op)
        while pending:
            if (needed := pending.pop()) not in live:
                live.add(needed)
                pending += [] if needed in old else sources(needed)
    return replacements
