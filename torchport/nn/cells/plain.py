"""The cell of a plain RNN."""

from collections.abc import Sequence

from torch import Tensor

from torchport.nn.cells.base import Cell, Masks, Step, add_product


class RNNCell(Cell):
    """A plain cell: `h = activation(x @ kernel + h @ recurrent_kernel + bias)`.

    Args:
        input_size: The number of features in a step of the input.
        units: The size of the state and the output.
        bias: Whether there is a bias.
        activation: "tanh", "relu", "sigmoid", "hard_sigmoid", "linear" or a function.
        kernel_initializer, recurrent_initializer, bias_initializer: As for `Dense`.
        kernel_regularizer, recurrent_regularizer, bias_regularizer: As for `Dense`.

    Example:
        >>> output, (state,) = RNNCell(3, 8)(torch.zeros(2, 3), [torch.zeros(2, 8)])
        >>> output.shape
        torch.Size([2, 8])
    """

    gates = 1

    def advance(self, projected: Tensor, states: Sequence[Tensor], masks: Masks = ()) -> Step:
        hidden = self.activation(add_product(projected, states[0], self.recurrent_kernel, masks))
        return hidden, [hidden]
