"""The GRU cell, with the reset gate before or after the recurrent product."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchport.nn.activations import Activation, find_activation
from torchport.nn.cells.base import Advance, Cell, Masks, Step, add_product
from torchport.nn.initializers import initialize
from torchport_compat.errors import ConfigError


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
