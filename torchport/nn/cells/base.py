"""What the built-in cells share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from torchport.nn.activations import Activation, find_activation
from torchport.nn.initializers import Initializer, initialize
from torchport.nn.regularizers import Regularizer, add_regularizers
from torchport_compat import checks

Step = tuple[Tensor, list[Tensor]]
Advance = Callable[[Any, list[Tensor]], Step]
Masks = Sequence[Tensor]  # of dropout, one for each gate


class Cell(nn.Module):
    """What the built-in cells share. Its first state is also its output."""

    gates: ClassVar[int]
    bias: nn.Parameter | None

    def __init__(
        self,
        input_size: int,
        units: int,
        bias: bool = True,
        *,
        activation: str | Activation | None = "tanh",
        kernel_initializer: Initializer = "glorot_uniform",
        recurrent_initializer: Initializer = "orthogonal",
        bias_initializer: Initializer = "zeros",
        kernel_regularizer: Regularizer | None = None,
        recurrent_regularizer: Regularizer | None = None,
        bias_regularizer: Regularizer | None = None,
    ) -> None:
        super().__init__()
        input_size, units = checks.count("input_size", input_size), checks.count("units", units)
        self.input_size, self.units = input_size, units
        self.activation = find_activation(activation)
        self.kernel_initializer = kernel_initializer
        self.recurrent_initializer = recurrent_initializer
        self.bias_initializer = bias_initializer
        self.kernel = nn.Parameter(torch.empty(input_size, self.gates * units))
        self.recurrent_kernel = nn.Parameter(torch.empty(self.output_size, self.gates * units))
        self.register_parameter("bias", nn.Parameter(self._empty_bias()) if bias else None)
        self.reset_parameters()
        add_regularizers(
            self,
            kernel=kernel_regularizer,
            recurrent_kernel=recurrent_regularizer,
            bias=bias_regularizer,
        )

    @property
    def output_size(self) -> int:
        return self.units

    @property
    def state_size(self) -> int | tuple[int, ...]:
        return self.units

    def reset_parameters(self) -> None:
        initialize(self.kernel.T, self.kernel_initializer)
        initialize(self.recurrent_kernel.T, self.recurrent_initializer)
        initialize(self.bias, self.bias_initializer)

    def forward(self, inputs: Tensor, states: Sequence[Tensor]) -> Step:
        """Take one step: `[batch, input_size]` and the states give an output and new states."""
        return self.advance(self.project(inputs), states)

    def project(self, inputs: Tensor) -> Tensor:
        """The part of a step that needs no state, and so can be done for all steps at once."""
        return nn.functional.linear(inputs, self.kernel.T, self.biases()[0])

    def advance(self, projected: Tensor, states: Sequence[Tensor], masks: Masks = ()) -> Step:
        """The rest of the step. With `masks`, each gate sees the state through its own."""
        raise NotImplementedError

    def steps(self, inputs: Tensor) -> tuple[Advance, Iterable[Any]]:
        """`advance`, and its input at each step of `[batch, time, input_size]`.

        What is the same at every step is done here, once.
        """
        return self.advance, self.project(inputs).unbind(1)

    def biases(self) -> tuple[Tensor, Tensor]:
        """All that is added to the input's product, and to the state's."""
        zeros = self.kernel.new_zeros(self.gates * self.units)
        return zeros if self.bias is None else self.bias, zeros

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.units}"

    def _empty_bias(self) -> Tensor:
        return torch.empty(self.gates * self.units)


def add_product(base: Tensor, x: Tensor, kernel: Tensor, masks: Masks) -> Tensor:
    """`base + x @ kernel`. With masks, each equal block of columns sees `x` through its own."""
    if not masks:
        return torch.addmm(base, x, kernel)
    pairs = zip(masks, kernel.chunk(len(masks), dim=1), strict=True)
    return base + torch.cat([(x * mask) @ block for mask, block in pairs], dim=-1)
