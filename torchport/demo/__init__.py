"""A small TensorFlow run and its data, for the demo, the examples and the manual."""

from torchport.demo.digits import load_digits

__all__ = ["load_digits"]
