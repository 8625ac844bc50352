"""Packed sequences during a trace: they stay padded, and ONNX's operators take their lengths.

A real `PackedSequence`'s layout depends on the values of the lengths. In a traced one, `data` is
`[time, batch, features]`, and `batch_sizes` holds the lengths as its only row.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from torchport.export.recurrent_operators import run_stock_kernel
from torchport.nn.sequences import running_mask
from torchport_compat.torch_utils.torch_internals import assume

_KERNELS: dict[str, Callable[..., Any]] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


def pack(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Stands in for the kernel of `pack_padded_sequence`."""
    return input.transpose(0, 1) if batch_first else input, lengths[None]


def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """Stands in for the kernel of `pad_packed_sequence`."""
    padded, lengths = data.transpose(0, 1), batch_sizes[0]
    padded = torch.where(running_mask(padded, lengths)[..., None], padded, value)
    if type(total_length) is int and total_length == 1:  # torch's default: the rows of batch_sizes
        longest: Any = lengths.max().item()
        assume(longest >= 1)
        assume(longest <= padded.shape[1])
        padded = padded.narrow(1, 0, longest)
    else:
        padded = nn.functional.pad(padded, (0, 0, 0, total_length - padded.shape[1]), value=value)
    return padded if batch_first else padded.transpose(0, 1), lengths


def run_stock_layer(layer: Any, input: Any, hx: Any = None) -> Any:
    """The `forward` of `nn.LSTM`, `nn.GRU` or `nn.RNN`."""
    if not isinstance(input, PackedSequence):
        return type(layer).forward(layer, input, hx)
    if hx is None:
        count = layer.num_layers * (1 + layer.bidirectional)
        zeros = input.data.new_zeros(count, input.data.shape[1], layer.hidden_size)
        hx = (zeros, zeros) if layer.mode == "LSTM" else zeros
    else:
        hx = layer.permute_hidden(hx, input.sorted_indices)
    weights = [weight for group in layer.all_weights for weight in group]
    outputs, *states = run_stock_kernel(
        _KERNELS[layer.mode], input.data, hx, weights, layer.bias, layer.num_layers,
        0.0, False, layer.bidirectional, False, input.batch_sizes[0],
    )  # fmt: skip
    final = tuple(states) if layer.mode == "LSTM" else states[0]
    return PackedSequence(outputs, *input[1:]), layer.permute_hidden(final, input.unsorted_indices)
