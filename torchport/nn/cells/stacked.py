"""Several cells as one."""

from collections.abc import Iterable, Sequence
from itertools import islice

from torch import Tensor, nn

from torchport.nn.cells.base import Step
from torchport.nn.cells.calling import call_cell, state_shapes
from torchport_compat.errors import ConfigError


class StackedRNNCells(nn.Module):
    """Several cells that act as one, with each feeding the next.

    Args:
        cells: The cells. Their states form one flat list, in the same order.

    Example:
        >>> stack = StackedRNNCells([torchport.nn.RNNCell(3, 8), torchport.nn.RNNCell(8, 4)])
        >>> torchport.nn.RNN(stack)(torch.zeros(2, 5, 3)).shape
        torch.Size([2, 4])
    """

    def __init__(self, cells: Iterable[nn.Module]) -> None:
        super().__init__()
        self.cells = nn.ModuleList(cells)
        if not self.cells:
            raise ConfigError("StackedRNNCells needs at least one cell.")
        self.state_size = [shape for cell in self.cells for shape in state_shapes(cell)]

    def forward(self, inputs: Tensor, states: Sequence[Tensor]) -> Step:
        new_states = []
        for cell, own in zip(self.cells, self.split(states), strict=True):
            inputs, own = call_cell(cell, inputs, own)
            new_states += own
        return inputs, new_states

    def split(self, states: Sequence[Tensor]) -> list[list[Tensor]]:
        """Split a flat list of states among the cells."""
        remaining = iter(states)
        return [list(islice(remaining, len(state_shapes(cell)))) for cell in self.cells]
