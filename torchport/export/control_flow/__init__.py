"""Python's `if`, `for` and `while` as ONNX's If and Loop, where they depend on sizes or values.

A trace follows one path. So the module's methods are run a statement at a time, and both branches,
or one turn of a loop, are traced between markers. Afterwards what lies between the markers moves
into subgraphs. torch's own `cond` and `while_loop` would need the code rewritten as functions.
"""

from torchport.export.control_flow.statements import follow_control_flow, has_control_flow
from torchport.export.control_flow.subgraphs import nest_subgraphs

__all__ = ["follow_control_flow", "has_control_flow", "nest_subgraphs"]
