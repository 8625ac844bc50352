"""Matching a checkpoint's variables to a module's parameters.

Both sides are described as `layers`, paired, and then joined tensor by tensor:

1. `sources` describes the checkpoint, from its `names`, its `checkpoint_metadata` and its
   `forward_graph` or `keras_flow`.
2. `targets` describes the module. A `trace` of it shows the order of its layers, and an `observer`
   follows the `axes` of its activations to see how it flattens.
3. The user's `rules` become `overrides`; `pairing` decides the rest with `match_by_name`, the
   `flow` of data and `ordering`.
4. `match_tensors` works out the `transforms` of each pair.

`planner` runs these steps and returns a `plan`, which is only data. `values` carries it out.
"""

from torchport_compat.mapping.transforms import to_tensorflow, to_torch

__all__ = ["to_tensorflow", "to_torch"]
