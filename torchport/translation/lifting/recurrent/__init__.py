"""Recurrent cells as layers, however the graph runs them.

Loops and unrolled chains first become recurrences over whole sequences. Only then is it clear
which layers they need: in which directions, and with which of their results.
"""

from torchport.translation.inference import rewrite
from torchport.translation.ir import Program
from torchport.translation.lifting.context import Context
from torchport.translation.lifting.recurrent.layers import make_layers
from torchport.translation.lifting.recurrent.loops import lift_loops
from torchport.translation.lifting.recurrent.rolling import roll_loops
from torchport.translation.lifting.recurrent.tidying import tidied
from torchport.translation.lifting.recurrent.unrolled import lift_chains

__all__ = ["lift_recurrent", "roll_loops"]


def lift_recurrent(program: Program, context: Context) -> Program:
    """The program, with layers for its stock cells."""
    lifted = program
    for find in (lift_loops, lift_chains):
        if replacements := find(lifted):
            lifted = rewrite(lifted, replacements, tidied)
    layers = make_layers(lifted, context)
    return rewrite(lifted, layers) if layers else program
