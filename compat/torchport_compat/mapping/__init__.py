"""Matching a checkpoint's variables to a module's parameters.

`sources` and `targets` describe the two sides as layers, `pairing` decides which is which,
`binding` works out the transforms, and `planner` returns it all as a `Plan`, which is only data.
"""

from torchport_compat.mapping.transforms import to_tensorflow, to_torch

__all__ = ["to_tensorflow", "to_torch"]
