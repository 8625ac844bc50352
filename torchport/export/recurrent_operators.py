"""Recurrent layers as ONNX's LSTM, GRU and RNN, which take sequences of any length."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx.ops import symbolic_multi_out

from torchport.export.errors import ExportError
from torchport.export.scans import scan, scan_cell
from torchport.nn.activations import hard_sigmoid, linear
from torchport.nn.cells import Cell, GRUCell, LSTMCell, Step, is_built_in
from torchport.nn.sequences import hold_finished, reorder_gates, zero_states

# ONNX's name for an activation, and its alpha and beta if it has them.
_ACTIVATIONS: dict[Any, tuple[str, tuple[float, float] | None]] = {
    torch.tanh: ("Tanh", None),
    torch.sigmoid: ("Sigmoid", None),
    torch.relu: ("Relu", None),
    hard_sigmoid: ("HardSigmoid", (0.2, 0.5)),
    linear: ("Affine", (1.0, 0.0)),
}
# ONNX orders an LSTM's gates i, o, f, g and a GRU's z, r, h.
_LSTM_GATES = (0, 3, 1, 2)
STOCK_KERNELS: dict[Callable[..., Any], tuple[str, tuple[int, ...], dict[str, Any]]] = {
    torch.lstm: ("LSTM", _LSTM_GATES, {}),
    torch.gru: ("GRU", (1, 0, 2), {"linear_before_reset": 1}),
    torch.rnn_tanh: ("RNN", (0,), {"activations": ["Tanh"]}),
    torch.rnn_relu: ("RNN", (0,), {"activations": ["Relu"]}),
}


def run_cell(
    cell: nn.Module, inputs: Tensor, states: list[Tensor] | None, lengths: Tensor | None
) -> Step:
    """The ONNX form of `torchport.nn.sequences.run_cell`."""
    if not is_built_in(cell) or (form := _cell_form(cell)) is None:
        return scan_cell(cell, inputs, states or zero_states(cell, inputs), lengths)
    operator, gates, attributes = form
    weights = [cell.kernel.T, cell.recurrent_kernel.T, *cell.biases()]
    initial = [state.unsqueeze(0) for state in states or ()]
    outputs, final = _recur(
        operator, gates, attributes, inputs.transpose(0, 1), [weights], initial, lengths
    )
    step = outputs.transpose(0, 1), [state.squeeze(0) for state in final]
    if states and lengths is not None:
        # ONNX Runtime gives an empty sequence zeros, and not its initial state.
        return step[0], hold_finished(step, states, lengths > 0)[1]
    return step


def run_stock_kernel(
    kernel: Callable[..., Any],
    inputs: Tensor,
    hidden: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    _dropout: float,
    _train: bool,
    bidirectional: bool,
    batch_first: bool,
    lengths: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """The ONNX form of `torch.lstm` and its kin, which `nn.LSTM`, `nn.GRU` and `nn.RNN` call."""
    hidden = [hidden] if isinstance(hidden, Tensor) else hidden
    directions = 1 + bidirectional
    count = len(parameters) // (layers * directions)
    groups = [list(parameters[i : i + count]) for i in range(0, len(parameters), count)]
    if not has_biases:
        for group in groups:
            group[2:2] = [group[0].new_zeros(group[0].shape[0])] * 2
    run: Callable[..., Step] = partial(_recur, *STOCK_KERNELS[kernel], lengths=lengths)
    if len(groups[0]) == 5:
        if lengths is not None:
            raise ExportError("An LSTM with proj_size cannot be exported on packed sequences.")
        run = _projected_lstm
    sequences, finals = inputs.transpose(0, 1) if batch_first else inputs, []
    for start in range(0, len(groups), directions):
        own = slice(start, start + directions)
        sequences, final = run(sequences, groups[own], [state[own] for state in hidden])
        finals.append(final)
    states = [torch.cat(states) for states in zip(*finals, strict=True)]
    return sequences.transpose(0, 1) if batch_first else sequences, *states


def _cell_form(cell: Cell) -> tuple[str, tuple[int, ...], dict[str, Any]] | None:
    attributes: dict[str, Any] = {}
    gates: tuple[int, ...]
    if isinstance(cell, LSTMCell):
        if not cell.is_standard:
            return None
        operator, gates = "LSTM", _LSTM_GATES
        functions = [cell.recurrent_activation, cell.activation, cell.activation]
    elif isinstance(cell, GRUCell):
        operator, gates, functions = "GRU", (0, 1, 2), [cell.recurrent_activation, cell.activation]
        attributes["linear_before_reset"] = int(cell.reset_after)
    else:
        operator, gates, functions = "RNN", (0,), [cell.activation]
    if not all(function in _ACTIVATIONS for function in functions):
        return None
    attributes["activations"] = [_ACTIVATIONS[function][0] for function in functions]
    if constants := [pair for function in functions if (pair := _ACTIVATIONS[function][1])]:
        attributes["activation_alpha"] = [alpha for alpha, _ in constants]
        attributes["activation_beta"] = [beta for _, beta in constants]
    return operator, gates, attributes


def _recur(
    operator: str,
    gates: Sequence[int],
    attributes: dict[str, Any],
    inputs: Tensor,
    weights: Sequence[Sequence[Tensor]],
    states: Sequence[Tensor],
    lengths: Tensor | None = None,
) -> Step:
    """One operator on `[time, batch, features]`, with torch's four weights for each direction."""
    kernel, recurrent_kernel, *biases = [
        torch.stack([reorder_gates(weight, gates) for weight in each_direction])
        for each_direction in zip(*weights, strict=True)
    ]
    (time, batch, _), (directions, _, units) = inputs.shape, recurrent_kernel.shape
    attributes = {**attributes, "hidden_size": units}
    if directions == 2:
        attributes["direction"] = "bidirectional"
        if "activations" in attributes:
            attributes["activations"] = attributes["activations"] * 2
    optional = [None if lengths is None else lengths.int(), *states]
    shapes = [[time, directions, batch, units]]
    shapes += [[directions, batch, units]] * (2 if operator == "LSTM" else 1)
    outputs, *final = symbolic_multi_out(
        operator,
        [inputs, kernel, recurrent_kernel, torch.cat(biases, dim=1), *optional],
        attributes,
        dtypes=[inputs.dtype] * len(shapes),
        shapes=shapes,
    )
    return outputs.squeeze(1) if directions == 1 else outputs.transpose(1, 2).flatten(2), final


def _projected_lstm(
    inputs: Tensor, weights: Sequence[Sequence[Tensor]], states: Sequence[Tensor]
) -> Step:
    """`nn.LSTM` with `proj_size`, which ONNX's LSTM lacks."""

    def step(state: list[Tensor], features: list[Tensor], own: list[Tensor]) -> Step:
        hidden, memory = state
        i, f, g, o = (features[0] + hidden @ own[0].T).chunk(4, dim=1)
        memory = f.sigmoid() * memory + i.sigmoid() * g.tanh()
        hidden = (o.sigmoid() * memory.tanh()) @ own[1].T
        return hidden, [hidden, memory]

    outputs, finals = [], []
    for backward, (kernel, recurrent_kernel, bias, other_bias, projection) in enumerate(weights):
        projected = nn.functional.linear(inputs, kernel, bias + other_bias)
        output, final = scan(
            step,
            [state[backward] for state in states],
            [projected.flip(0) if backward else projected],
            [recurrent_kernel, projection],
        )
        outputs.append(output.flip(0) if backward else output)
        finals.append(final)
    return torch.cat(outputs, dim=2), [torch.stack(pair) for pair in zip(*finals, strict=True)]
