"""Record single ops of TensorFlow 1.15 for tests/translation, with their outputs and gradients.

A case is `<Op>-<n>.pb`, a graph from `in_0`, ... to `out_0`, ..., and `<Op>-<n>.npz` with those
tensors. `grad_0`, ... are the gradients of `_graphs.ops.weighted_sum` of the outputs, and are left
out where TensorFlow defines none.
"""

from _graphs import ops_arrays, ops_layers, ops_math  # noqa: F401
from _graphs.ops import record_all

if __name__ == "__main__":
    record_all("../translation/ops.tar.xz")
