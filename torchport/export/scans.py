"""Any recurrence as ONNX's Scan."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from torchport.nn.cells import Step, call_cell
from torchport.nn.replacing import Replacing
from torchport.nn.sequences import hold_finished, running_mask
from torchport_compat.torch_utils import torch_internals
from torchport_compat.torch_utils.state import own_tensors


def scan_cell(
    cell: nn.Module, inputs: Tensor, states: list[Tensor], lengths: Tensor | None
) -> Step:
    """Run any cell over `[batch, time, ...]` as one Scan."""
    tensors: dict[str, Tensor] = {
        f"{path}.{name}".lstrip("."): value
        for path, layer in cell.named_modules()
        for name, value in (own_tensors(layer) | vars(layer)).items()
        if isinstance(value, Tensor)
    }

    def step(state: list[Tensor], features: list[Tensor], own: list[Tensor]) -> Step:
        # The body of a scan sees only the tensors that are passed to it.
        swapped = dict(zip(tensors, own, strict=True))
        with Replacing({torch.tensor: _literal, torch.as_tensor: _literal}):
            result = call_cell(
                lambda *args: functional_call(cell, swapped, args, tie_weights=False),
                features[0],
                state,
            )
        return result if lengths is None else hold_finished(result, state, features[1])

    sequences = [inputs] if lengths is None else [inputs, running_mask(inputs, lengths)]
    sequences = [sequence.transpose(0, 1) for sequence in sequences]
    outputs, final = scan(step, states, sequences, list(tensors.values()))
    return outputs.transpose(0, 1), final


def scan(
    step: Callable[[list[Tensor], list[Tensor], list[Tensor]], Step],
    states: list[Tensor],
    sequences: list[Tensor],
    constants: list[Tensor],
) -> Step:
    """Scan along axis 0. torch's `scan` would compile the step with Dynamo, and limit its code."""

    def unaliased(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]

    def body(*tensors: Tensor) -> list[Tensor]:
        first, second = len(states), len(states) + len(sequences)
        output, new_states = step([*tensors[:first]], [*tensors[first:second]], [*tensors[second:]])
        return unaliased([*new_states, output])

    for sequence in sequences:  # the trace cannot know this of what a loop has stacked
        torch_internals.assume(sequence.shape[0] > 0)
        torch_internals.assume(sequence.shape[0] == sequences[0].shape[0])
    *final, outputs = torch_internals.scan(body, unaliased(states), sequences, unaliased(constants))
    return outputs, final


def _literal(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    """`torch.tensor(numbers)` built from operations: a scan's body cannot hold a constant."""
    if isinstance(data, Tensor):
        return data.to(dtype=dtype)
    values = np.asarray(data)
    numbers = [torch.full((1,), number, dtype=dtype) for number in values.ravel().tolist()]
    return torch.cat(numbers).view(values.shape)
