"""Packed sequences during a trace: they stay padded, and ONNX's operators take their lengths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchport.export.recurrent_operators import run_stock_kernel
from torchport.nn.sequences import running_mask

_KERNELS: dict[str, Callable[..., Any]] = {
    "LSTM": torch.lstm,
    "GRU": torch.gru,
    "RNN_TANH": torch.rnn_tanh,
    "RNN_RELU": torch.rnn_relu,
}


class StillPadded(NamedTuple):
    """Stands in for a `PackedSequence`, whose layout depends on the values of the lengths."""

    padded: Tensor  # [time, batch, features]
    lengths: Tensor


def pack_padded_sequence(
    input: Tensor, lengths: Tensor, batch_first: bool = False, enforce_sorted: bool = True
) -> StillPadded:
    return StillPadded(input.transpose(0, 1) if batch_first else input, torch.as_tensor(lengths))


def pad_packed_sequence(
    sequence: StillPadded,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    padded, lengths = sequence.padded.transpose(0, 1), sequence.lengths.long()
    padded = torch.where(running_mask(padded, lengths)[..., None], padded, padding_value)
    if total_length is None:
        longest: Any = lengths.max().item()
        torch._check(longest >= 1)
        torch._check(longest <= padded.shape[1])
        padded = padded.narrow(1, 0, longest)
    else:
        padded = nn.functional.pad(
            padded, (0, 0, 0, total_length - padded.shape[1]), value=padding_value
        )
    return padded if batch_first else padded.transpose(0, 1), lengths


def run_stock_layer(layer: Any, input: Any, *args: Any, **kwargs: Any) -> Any:
    """The `forward` of `nn.LSTM`, `nn.GRU` or `nn.RNN`."""
    if not isinstance(input, StillPadded):
        return type(layer).forward(layer, input, *args, **kwargs)
    hidden = args[0] if args else kwargs.get("hx")
    if hidden is None:
        count = layer.num_layers * (1 + layer.bidirectional)
        zeros = input.padded.new_zeros(count, input.padded.shape[1], layer.hidden_size)
        hidden = (zeros, zeros) if layer.mode == "LSTM" else zeros
    weights = [getattr(layer, name) for name in layer._flat_weights_names]
    outputs, *states = run_stock_kernel(
        _KERNELS[layer.mode], input.padded, hidden, weights, layer.bias, layer.num_layers,
        0.0, False, layer.bidirectional, False, input.lengths,
    )  # fmt: skip
    return StillPadded(outputs, input.lengths), tuple(states) if layer.mode == "LSTM" else states[0]
