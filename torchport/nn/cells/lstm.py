"""The LSTM cell, with the options of TensorFlow's and Keras's."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchport.nn.activations import Activation, find_activation, hard_sigmoid
from torchport.nn.cells.base import Cell, Masks, Step, add_product
from torchport.nn.initializers import initialize
from torchport_compat import checks
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.clipping import clip


class LSTMCell(Cell):
    """An LSTM cell with the gates i, f, g, o and the states `[h, c]`.

    It takes the arguments of `RNNCell`, and these:

    Args:
        recurrent_activation: The gates' activation. `tf.keras` in TensorFlow 1 had "hard_sigmoid".
        forget_bias: A constant added to the forget gate at every step, which no checkpoint stores.
            The cells of `tf.nn.rnn_cell` have 1.
        unit_forget_bias: Start the forget gate's own bias at 1, as Keras does. By default it does
            unless there is a `forget_bias`.
        peepholes: Let the gates see `c`, through `input_peephole`, `forget_peephole` and
            `output_peephole`.
        cell_clip: Hold `c` within this distance of 0.
        straight_through: Let the gradient pass `cell_clip` unchanged, as `LSTMBlockCell` does.
        proj_size: Project `h` to this size, by the matrix `projection`.
        proj_clip: Hold the projected `h` within this distance of 0.
        recurrent_bias: Give `bias` a second row, for the state's product, as `CuDNNLSTM` has.

    Example:
        >>> output, (h, c) = LSTMCell(3, 8)(torch.zeros(2, 3), [torch.zeros(2, 8)] * 2)
        >>> c.shape
        torch.Size([2, 8])
    """

    gates = 4
    peepholes = straight_through = recurrent_bias = False
    cell_clip: float | None = None
    proj_size: int | None = None
    proj_clip: float | None = None

    def __init__(
        self,
        input_size: int,
        units: int,
        bias: bool = True,
        *,
        recurrent_activation: str | Activation = "sigmoid",
        forget_bias: float = 0.0,
        unit_forget_bias: bool | None = None,
        peepholes: bool = False,
        cell_clip: float | None = None,
        straight_through: bool = False,
        proj_size: int | None = None,
        proj_clip: float | None = None,
        recurrent_bias: bool = False,
        **options: Any,
    ) -> None:
        limits = {"cell_clip": cell_clip, "proj_size": proj_size, "proj_clip": proj_clip}
        for name, limit in limits.items():
            checks.optional_amount(name, limit)
        if proj_clip and not proj_size:
            raise ConfigError("proj_clip clips a projection. Give a proj_size too.")
        self.peepholes, self.straight_through = peepholes, straight_through
        self.cell_clip, self.proj_size, self.proj_clip = cell_clip, proj_size, proj_clip
        self.forget_bias, self.recurrent_bias = forget_bias, recurrent_bias
        self.unit_forget_bias = not forget_bias if unit_forget_bias is None else unit_forget_bias
        super().__init__(input_size, units, bias, **options)
        self.recurrent_activation = find_activation(recurrent_activation)
        if peepholes:
            self.input_peephole = nn.Parameter(torch.empty(units))
            self.forget_peephole = nn.Parameter(torch.empty(units))
            self.output_peephole = nn.Parameter(torch.empty(units))
        if proj_size:
            self.projection = nn.Parameter(torch.empty(units, proj_size))
        self._reset_extras()

    @property
    def output_size(self) -> int:
        return self.proj_size or self.units

    @property
    def state_size(self) -> tuple[int, int]:
        return self.output_size, self.units

    @property
    def is_standard(self) -> bool:
        """Whether it is the LSTM that torch and ONNX have kernels for."""
        return not (self.peepholes or self.cell_clip or self.proj_size)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        self._reset_extras()
        if self.unit_forget_bias and self.bias is not None:
            initialize(self.bias.view(-1)[self.units : 2 * self.units], "ones")

    def biases(self) -> tuple[Tensor, Tensor]:
        bias, zeros = super().biases()
        bias = bias.sum(dim=0) if bias.dim() == 2 else bias
        if self.forget_bias:
            forget = zeros.new_full((self.units,), self.forget_bias)
            bias = bias + nn.functional.pad(forget, (self.units, 2 * self.units))
        return bias, zeros

    def advance(self, projected: Tensor, states: Sequence[Tensor], masks: Masks = ()) -> Step:
        hidden, memory = states
        gate = self.recurrent_activation
        sums = add_product(projected, hidden, self.recurrent_kernel, masks)
        i, f, g, o = sums.chunk(4, dim=1)
        if self.peepholes:
            i = gate(i.addcmul(self.input_peephole, memory))
            f = gate(f.addcmul(self.forget_peephole, memory))
        elif gate is hard_sigmoid:
            # A step's time goes by the number of calls, and this one serves three gates.
            i, f, _, o = gate(sums).chunk(4, dim=1)
        else:
            i, f, o = gate(i), gate(f), gate(o)
        memory = torch.addcmul(f * memory, i, self.activation(g))
        if self.cell_clip:
            clipped = clip(memory, -self.cell_clip, self.cell_clip)
            memory = memory + (clipped - memory).detach() if self.straight_through else clipped
        if self.peepholes:
            o = gate(o.addcmul(self.output_peephole, memory))
        hidden = o * self.activation(memory)
        if self.proj_size:
            hidden = hidden @ self.projection
        if self.proj_clip:
            hidden = clip(hidden, -self.proj_clip, self.proj_clip)
        return hidden, [hidden, memory]

    def _empty_bias(self) -> Tensor:
        return torch.empty(2, 4 * self.units) if self.recurrent_bias else super()._empty_bias()

    def _reset_extras(self) -> None:
        for name, parameter in self.named_parameters(recurse=False):
            if name == "projection":
                initialize(parameter.T, self.kernel_initializer)
            elif name.endswith("_peephole"):
                initialize(parameter, "glorot_uniform")
