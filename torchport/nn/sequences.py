"""Running one cell along `[batch, time, features]`, on torch's fused kernels where they agree."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchport.nn.cells import (
    Advance,
    Cell,
    GRUCell,
    LSTMCell,
    Step,
    add_product,
    call_cell,
    is_built_in,
    state_shapes,
)

_FEWEST_FUSED_STEPS = 4  # fewer take less time than laying out the weights for a fused kernel
_SATURATING = 30_000.0  # a gate's sigmoid is exactly 0 or 1 long before this, and float16 holds it


def run_cell(
    cell: nn.Module,
    inputs: Tensor,
    states: list[Tensor] | None,
    lengths: Tensor | None,
    *,
    unroll: bool = False,
) -> Step:
    """Return every step's output and the final states. Missing states are zeros."""
    states = states or zero_states(cell, inputs)
    running = None if lengths is None else running_mask(inputs, lengths)
    if not is_built_in(cell):
        return _loop(partial(call_cell, cell), inputs.unbind(1), states, running)
    is_short = inputs.is_cpu and inputs.shape[1] < _FEWEST_FUSED_STEPS
    kernel = None if unroll or is_short else _fused_kernel(cell)
    # Past a sequence's end, a state with no bound could overflow and spoil the gradients.
    if kernel is None or (running is not None and kernel is torch.rnn_relu):
        return _loop(*cell.steps(inputs), states, running)
    if running is None:
        return _run_fused(kernel, cell, inputs, cell.kernel, states)
    return _run_fused_on_padding(kernel, cell, inputs, states, running)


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
    running = None if lengths is None else running_mask(inputs, lengths)
    return _loop(advance, projected.unbind(1), states, running)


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
    output, new_states = step
    held = [_choose(running, *pair) for pair in zip(new_states, states, strict=True)]
    return _choose(running, output, 0.0), held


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
    advance: Advance, steps: Iterable[Any], states: list[Tensor], running: Tensor | None
) -> Step:
    outputs, masks = [], () if running is None else running[..., None].unbind(1)
    for time, features in enumerate(steps):
        output, new_states = advance(features, states)
        outputs.append(output)
        if masks:
            new_states = [_choose(masks[time], *x) for x in zip(new_states, states, strict=True)]
        states = new_states
    stacked = torch.stack(outputs, dim=1)
    return stacked if running is None else _choose(running, stacked, 0.0), states


def _choose(running: Tensor, new: Tensor, old: Tensor | float) -> Tensor:
    """`torch.where`, by a mask over the first axes."""
    if running.dim() != new.dim():
        running = running.reshape([*running.shape, *[1] * new.dim()][: new.dim()])
    return torch.where(running, new, old)


def _run_fused(
    kernel: Callable[..., Any],
    cell: Cell,
    inputs: Tensor,
    input_kernel: Tensor,
    states: list[Tensor],
) -> Step:
    hidden = [state.unsqueeze(0).contiguous() for state in states]  # as cuDNN requires
    outputs, *hidden = kernel(
        inputs,
        hidden if isinstance(cell, LSTMCell) else hidden[0],
        _torch_weights(cell, input_kernel),
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=True,
    )
    return outputs, [state.squeeze(0) for state in hidden]


def _run_fused_on_padding(
    kernel: Callable[..., Any], cell: Cell, inputs: Tensor, states: list[Tensor], running: Tensor
) -> Step:
    """Run on past each sequence's end, on zeros, and take its state from its last output.

    Packing would need the lengths on the host, and has no fused kernel on a CPU.
    """
    inputs, input_kernel = _choose(running, inputs, 0.0), cell.kernel
    if isinstance(cell, LSTMCell):
        # No output shows the memory, so one more feature holds it: it shuts the input gate and
        # opens the forget gate once the sequence has ended.
        ones = input_kernel.new_ones(1, cell.units)
        row = _SATURATING * torch.cat([-ones, ones, 0 * ones, 0 * ones], dim=1)
        inputs = torch.cat([inputs, (~running[..., None]).to(inputs.dtype)], dim=2)
        input_kernel = torch.cat([input_kernel, row])  # type: ignore[assignment]
    outputs, (_, *memory) = _run_fused(kernel, cell, inputs, input_kernel, states)
    last = take_steps(outputs, (running.sum(1, keepdim=True) - 1).clamp(min=0)).squeeze(1)
    return _choose(running, outputs, 0.0), [_choose(running[:, 0], last, states[0]), *memory]


def _fused_kernel(cell: Cell) -> Callable[..., Any] | None:
    if not isinstance(cell, LSTMCell | GRUCell):
        plain = {torch.tanh: torch.rnn_tanh, torch.relu: torch.rnn_relu}
        return next((kernel for act, kernel in plain.items() if act is cell.activation), None)
    if cell.activation is not torch.tanh or cell.recurrent_activation is not torch.sigmoid:
        return None
    if isinstance(cell, LSTMCell):
        return torch.lstm if cell.is_standard else None
    return torch.gru if cell.reset_after else None


def _torch_weights(cell: Cell, input_kernel: Tensor) -> list[Tensor]:
    weights = [input_kernel.T, cell.recurrent_kernel.T, *cell.biases()]
    if isinstance(cell, GRUCell):
        weights = [reorder_gates(weight, (1, 0, 2)) for weight in weights]
    if not cell.kernel.is_cuda:
        return [weight.contiguous() for weight in weights]
    # cuDNN wants all of them in one block of memory, and warns at every call otherwise.
    pieces = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
    return [piece.view_as(weight) for piece, weight in zip(pieces, weights, strict=True)]
