"""An LSTM cell whose products are convolutions."""

from collections.abc import Sequence

from torch import Tensor, nn

from torchport.nn.activations import Activation, find_activation
from torchport.nn.cells import Step
from torchport.nn.conv import Conv1d, Conv2d, Conv3d
from torchport.nn.padding import Ints
from torchport_compat.errors import ConfigError

_CONVOLUTIONS = {1: Conv1d, 2: Conv2d, 3: Conv3d}


class ConvLSTMCell(nn.Module):
    """The cell of Keras's `ConvLSTM2D` and its kin. A step is `[batch, channels, *space]`.

    Args:
        in_channels: The number of channels in a step of the input.
        filters: The number of channels in the output, and in each of the states `[h, c]`.
        kernel_size: The window of both convolutions.
        size: The output's size along each axis of space, of which there are one to three.
        stride, padding, dilation: Those of the input's convolution.
        bias: Whether there is a bias.
        activation, recurrent_activation: As for `LSTMCell`.

    Example:
        >>> from torchport.nn import RNN
        >>> layer = RNN(ConvLSTMCell(1, 4, 3, (8, 8), padding="same"))
        >>> layer(torch.zeros(2, 5, 1, 8, 8)).shape
        torch.Size([2, 4, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        filters: int,
        kernel_size: Ints,
        size: Sequence[int],
        *,
        stride: Ints = 1,
        padding: str = "valid",
        dilation: Ints = 1,
        bias: bool = True,
        activation: str | Activation | None = "tanh",
        recurrent_activation: str | Activation = "sigmoid",
    ) -> None:
        super().__init__()
        if len(size) not in _CONVOLUTIONS:
            raise ConfigError(f"size must have one to three numbers, but is {size!r}.")
        conv, gates = _CONVOLUTIONS[len(size)], 4 * filters
        self.input_conv = conv(
            in_channels, gates, kernel_size, stride, padding, dilation, bias=bias
        )
        self.state_conv = conv(filters, gates, kernel_size, padding="same", bias=False)
        self.activation = find_activation(activation)
        self.recurrent_activation = find_activation(recurrent_activation)
        self.state_size = [(filters, *size)] * 2

    def forward(self, inputs: Tensor, states: Sequence[Tensor]) -> Step:
        """Take one step. Returns the output and the new states."""
        (hidden, memory), gate = states, self.recurrent_activation
        i, f, g, o = (self.input_conv(inputs) + self.state_conv(hidden)).chunk(4, dim=1)
        memory = gate(f) * memory + gate(i) * self.activation(g)
        hidden = gate(o) * self.activation(memory)
        return hidden, [hidden, memory]
