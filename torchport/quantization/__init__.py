"""Layers that round their tensors as integer kernels will, while they go on training in floats."""

from torchport.quantization.layers import restore_quantizers

__all__ = ["restore_quantizers"]
