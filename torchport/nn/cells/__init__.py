"""Recurrent cells with Keras's parameters: one bias vector, and kernels laid out `[in, out]`.

A cell is any module with a `state_size` whose `forward(inputs, states)` returns
`(output, new_states)`, for one time step.
"""

from torchport.nn.cells.base import Advance as Advance
from torchport.nn.cells.base import Cell as Cell
from torchport.nn.cells.base import Step as Step
from torchport.nn.cells.base import add_product as add_product
from torchport.nn.cells.calling import call_cell as call_cell
from torchport.nn.cells.calling import is_built_in as is_built_in
from torchport.nn.cells.calling import is_unmodified as is_unmodified
from torchport.nn.cells.calling import state_shapes as state_shapes
from torchport.nn.cells.gru import GRUCell as GRUCell
from torchport.nn.cells.lstm import LSTMCell as LSTMCell
from torchport.nn.cells.plain import RNNCell as RNNCell
from torchport.nn.cells.stacked import StackedRNNCells as StackedRNNCells
