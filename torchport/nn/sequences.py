"""Running one cell along `[batch, time, features]`, on torch's fused kernels where they agree."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchport.nn.cells import (
    Cell,
    GRUCell,
    LSTMCell,
    Step,
    add_product,
    call_cell,
    is_built_in,
    state_shapes,
)


def run_cell(
    cell: nn.Module,
    inputs: Tensor,
    states: list[Tensor] | None,
    lengths: Tensor | None,
    *,
    unroll: bool = False,
) -> Step:
    """Return every step's output and the final states. Missing states are zeros."""
    if not is_built_in(cell):
        return _loop(partial(call_cell, cell), inputs, states or zero_states(cell, inputs), lengths)
    kernel = None if unroll or lengths is not None else _fused_kernel(cell)
    if kernel is None:
        states = states or zero_states(cell, inputs)
        return _loop(cell.advance, cell.project(inputs), states, lengths)
    if states:
        hidden = [state.unsqueeze(0).contiguous() for state in states]  # as cuDNN requires
    else:
        hidden = [inputs.new_zeros(1, inputs.shape[0], cell.units)] * 2
    outputs, *hidden = kernel(
        inputs,
        hidden if isinstance(cell, LSTMCell) else hidden[0],
        _torch_weights(cell),
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=True,
    )
    return outputs, [state.squeeze(0) for state in hidden]


def run_with_dropout(
    cell: Cell,
    inputs: Tensor,
    states: list[Tensor] | None,
    lengths: Tensor | None,
    rates: tuple[float, float],
    shared: bool,
) -> Step:
    """`run_cell`, with masks on the input and on the state that last for the whole sequence."""

    def masks(like: Tensor, rate: float) -> list[Tensor]:
        count = 1 if shared or not rate else cell.gates
        drawn = [nn.functional.dropout(torch.ones_like(like), rate) for _ in range(count)]
        return drawn * (cell.gates // count)

    states = states or zero_states(cell, inputs)
    projected = add_product(cell.biases()[0], inputs, cell.kernel, masks(inputs[:, :1], rates[0]))
    advance = partial(cell.advance, masks=masks(states[0], rates[1]) if rates[1] else ())
    return _loop(advance, projected, states, lengths)


def compact(sequences: Tensor, mask: Tensor) -> Tensor:
    """Move the steps that a `[batch, time]` mask keeps to the front, in their order."""
    times = torch.arange(mask.shape[1], device=mask.device)
    return take_steps(sequences, torch.where(mask, times, times + mask.shape[1]).argsort(dim=1))


def spread(outputs: Tensor, mask: Tensor) -> Tensor:
    """Undo `compact`. A step that is masked repeats the output before it, which starts as zeros."""
    padded = torch.cat([torch.zeros_like(outputs[:, :1]), outputs], dim=1)
    return take_steps(padded, mask.long().cumsum(dim=1))


def zero_states(cell: nn.Module, inputs: Tensor) -> list[Tensor]:
    """The states that a sequence starts from."""
    # A cell that embeds its own input is given integers.
    dtype = inputs.dtype if inputs.is_floating_point() else torch.get_default_dtype()
    return [inputs.new_zeros(inputs.shape[0], *shape, dtype=dtype) for shape in state_shapes(cell)]


def hold_finished(step: Step, states: Sequence[Tensor], running: Tensor) -> Step:
    """Give the sequences that have ended a zero output and their old states."""

    def choose(new: Tensor, old: Tensor | float) -> Tensor:
        return torch.where(running.view(-1, *[1] * (new.dim() - 1)), new, old)

    output, new_states = step
    return choose(output, 0.0), [choose(*pair) for pair in zip(new_states, states, strict=True)]


def running_mask(inputs: Tensor, lengths: Tensor) -> Tensor:
    """Which of the `[batch, time]` steps lie within their sequence."""
    return torch.arange(inputs.shape[1], device=inputs.device) < lengths[:, None]


def reverse(sequences: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverse each sequence in time. Padding stays at the end."""
    if lengths is None:
        return sequences.flip(1)
    times = torch.arange(sequences.shape[1], device=sequences.device)
    ends = lengths[:, None]
    return take_steps(sequences, torch.where(times < ends, ends - 1 - times, times))


def take_steps(sequences: Tensor, times: Tensor) -> Tensor:
    """Pick the steps `times`, a `[batch, steps]` index, from each sequence."""
    index = times[(..., *[None] * (sequences.dim() - 2))]
    return sequences.gather(1, index.expand(-1, -1, *sequences.shape[2:]))


def reorder_gates(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """Rearrange the equal blocks along the first axis."""
    units = tensor.shape[0] // len(order)
    return torch.cat([tensor.narrow(0, gate * units, units) for gate in order])


def _loop(
    advance: Callable[[Tensor, list[Tensor]], Step],
    inputs: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
) -> Step:
    running = None if lengths is None else running_mask(inputs, lengths)
    outputs = []
    for time, features in enumerate(inputs.unbind(1)):
        step = advance(features, states)
        output, states = step if running is None else hold_finished(step, states, running[:, time])
        outputs.append(output)
    return torch.stack(outputs, dim=1), states


def _fused_kernel(cell: Cell) -> Callable[..., Any] | None:
    if not isinstance(cell, LSTMCell | GRUCell):
        plain = {torch.tanh: torch.rnn_tanh, torch.relu: torch.rnn_relu}
        return next((kernel for act, kernel in plain.items() if act is cell.activation), None)
    if cell.activation is not torch.tanh or cell.recurrent_activation is not torch.sigmoid:
        return None
    if isinstance(cell, LSTMCell):
        return torch.lstm if cell.is_standard else None
    return torch.gru if cell.reset_after else None


def _torch_weights(cell: Cell) -> list[Tensor]:
    weights = [cell.kernel.T, cell.recurrent_kernel.T, *cell.biases()]
    if isinstance(cell, GRUCell):
        weights = [reorder_gates(weight, (1, 0, 2)) for weight in weights]
    if not cell.kernel.is_cuda:
        return [weight.contiguous() for weight in weights]
    # cuDNN wants all of them in one block of memory, and warns at every call otherwise.
    pieces = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
    return [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True)]
