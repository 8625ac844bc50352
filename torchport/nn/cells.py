"""Recurrent cells with Keras's parameters: one bias vector, and kernels laid out `[in, out]`.

A cell is any module with a `state_size` whose `forward(inputs, states)` returns
`(output, new_states)`, for one time step.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any, ClassVar, TypeGuard

import torch
from torch import Tensor, nn

from torchport.nn.activations import Activation, find_activation, hard_sigmoid
from torchport.nn.initializers import Initializer, initialize
from torchport.nn.regularizers import Regularizer, add_regularizers
from torchport_compat import checks
from torchport_compat.errors import ConfigError
from torchport_compat.torch_utils.clipping import clip
from torchport_compat.torch_utils.torch_internals import has_forward_hooks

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
        elif (
            gate is hard_sigmoid
        ):  # a step's time goes by the number of calls, and this makes three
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


class GRUCell(Cell):
    """A GRU cell with the gates z, r, h. The new state is `z * old + (1 - z) * candidate`.

    It takes the arguments of `RNNCell`, and these:

    Args:
        recurrent_activation: The gates' activation. `tf.keras` in TensorFlow 1 had "hard_sigmoid".
        reset_after: Apply the reset gate after the recurrent product, as torch, cuDNN and
            TensorFlow 2 do. `bias` then has two rows: the input's and the state's.
        gate_recurrent_bias: Whether the state's bias covers z and r too. If not, as in
            `CudnnCompatibleGRUCell`, `bias` has one row and the state's is `candidate_bias`.

    Example:
        >>> output, (state,) = GRUCell(3, 8)(torch.zeros(2, 3), [torch.zeros(2, 8)])
        >>> state.shape
        torch.Size([2, 8])
    """

    gates = 3
    gate_recurrent_bias = True

    def __init__(
        self,
        input_size: int,
        units: int,
        bias: bool = True,
        *,
        recurrent_activation: str | Activation = "sigmoid",
        reset_after: bool = False,
        gate_recurrent_bias: bool = True,
        **options: Any,
    ) -> None:
        if not (gate_recurrent_bias or (reset_after and bias)):
            raise ConfigError("gate_recurrent_bias=False needs reset_after=True and a bias.")
        self.reset_after, self.gate_recurrent_bias = reset_after, gate_recurrent_bias
        super().__init__(input_size, units, bias, **options)
        self.recurrent_activation = find_activation(recurrent_activation)
        if not gate_recurrent_bias:
            self.candidate_bias = nn.Parameter(torch.empty(units))
            initialize(self.candidate_bias, self.bias_initializer)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        initialize(getattr(self, "candidate_bias", None), self.bias_initializer)

    def biases(self) -> tuple[Tensor, Tensor]:
        if not self.gate_recurrent_bias:
            return super().biases()[0], nn.functional.pad(self.candidate_bias, (2 * self.units, 0))
        if self.reset_after and self.bias is not None:
            return self.bias[0], self.bias[1]
        return super().biases()

    def advance(self, projected: Tensor, states: Sequence[Tensor], masks: Masks = ()) -> Step:
        return self._advance(self._recurrent_weights(), self._split(projected), states, masks)

    def steps(self, inputs: Tensor) -> tuple[Advance, Iterable[Any]]:
        gates, candidates = self._split(self.project(inputs))
        pairs = zip(gates.unbind(1), candidates.unbind(1), strict=True)
        return partial(self._advance, self._recurrent_weights()), pairs

    def _advance(
        self,
        weights: Sequence[Tensor],
        projected: Sequence[Tensor],
        states: Sequence[Tensor],
        masks: Masks = (),
    ) -> Step:
        (hidden,), (gates, candidate) = states, projected
        if self.reset_after:
            bias, kernel = weights
            own_gates, own_candidate = self._split(add_product(bias, hidden, kernel, masks))
            z, r = self.recurrent_activation(gates + own_gates).chunk(2, dim=1)
            candidate = candidate.addcmul(r, own_candidate)
        else:
            gate_kernel, candidate_kernel = weights
            gates = add_product(gates, hidden, gate_kernel, masks[:2])
            z, r = self.recurrent_activation(gates).chunk(2, dim=1)
            candidate = add_product(candidate, r * hidden, candidate_kernel, masks[2:])
        candidate = self.activation(candidate)
        if candidate.dtype == hidden.dtype == z.dtype:
            hidden = candidate.lerp(hidden, z)
        else:  # under autocast, where the state keeps its precision
            hidden = z * hidden + (1 - z) * candidate
        return hidden, [hidden]

    def _recurrent_weights(self) -> Sequence[Tensor]:
        if self.reset_after:
            return self.biases()[1], self.recurrent_kernel
        return self._split(self.recurrent_kernel)

    def _split(self, columns: Tensor) -> Sequence[Tensor]:
        """The two gates' part, and the candidate's."""
        return columns.split_with_sizes([2 * self.units, self.units], dim=-1)

    def _empty_bias(self) -> Tensor:
        has_rows = self.reset_after and self.gate_recurrent_bias
        return torch.empty(2, 3 * self.units) if has_rows else super()._empty_bias()


class StackedRNNCells(nn.Module):
    """Several cells that act as one, with each feeding the next.

    Args:
        cells: The cells. Their states form one flat list, in the same order.

    Example:
        >>> stack = StackedRNNCells([RNNCell(3, 8), RNNCell(8, 4)])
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
        """Deal a flat list of states out to the cells."""
        remaining = iter(states)
        return [list(islice(remaining, len(state_shapes(cell)))) for cell in self.cells]


def add_product(base: Tensor, x: Tensor, kernel: Tensor, masks: Masks) -> Tensor:
    """`base + x @ kernel`. With masks, each equal block of columns sees `x` through its own."""
    if not masks:
        return torch.addmm(base, x, kernel)
    pairs = zip(masks, kernel.chunk(len(masks), dim=1), strict=True)
    return base + torch.cat([(x * mask) @ block for mask, block in pairs], dim=-1)


def state_shapes(cell: nn.Module) -> list[tuple[int, ...]]:
    """The shape of each of a cell's states, without the batch."""
    sizes: Any = getattr(cell, "state_size", None)
    if not isinstance(cell, nn.Module) or not isinstance(sizes, int | Sequence):
        raise ConfigError(
            f"{type(cell).__name__} is not a cell. Use torchport.nn's RNNCell, LSTMCell or "
            "GRUCell, or a module with a state_size whose forward(inputs, states) returns "
            "(output, states)."
        )
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return [tuple(size) if isinstance(size, Sequence) else (size,) for size in sizes]


def call_cell(cell: Callable[..., Any], inputs: Tensor, states: Sequence[Tensor]) -> Step:
    """Take one step with any cell, and check what it returns."""
    result = cell(inputs, list(states))
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Tensor):
        new_states = [result[1]] if isinstance(result[1], Tensor) else list(result[1])
        if len(new_states) == len(states):
            return result[0], new_states
    raise ConfigError(
        f"{type(cell).__name__}.forward must return (output, states), with {len(states)} "
        "state(s) as its state_size says."
    )


def is_unmodified(cell: nn.Module, *kinds: type[nn.Module]) -> bool:
    """Whether `cell` computes just what one of `kinds` does, so that a shortcut may bypass it."""
    if has_forward_hooks(cell) or "forward" in vars(cell):
        return False
    return type(cell) in kinds or any(
        isinstance(cell, kind)
        and all(
            getattr(type(cell), method, None) is getattr(kind, method, None)
            for method in ("forward", "project", "advance")
        )
        for kind in kinds
    )


def is_built_in(cell: nn.Module) -> TypeGuard[Cell]:
    """Whether `cell` is a plain, LSTM or GRU cell that no subclass or hook has changed."""
    return is_unmodified(cell, RNNCell, LSTMCell, GRUCell)
