"""A small TensorFlow run and its data, for the demo, the examples and the manual."""

from torchport.demo.digits import load_digits
from torchport.demo.run import DigitsNet, copy_run

__all__ = ["DigitsNet", "copy_run", "load_digits"]
