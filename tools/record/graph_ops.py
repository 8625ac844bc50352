"""Record single ops of TensorFlow 1.15 for tests/translation, with their outputs and gradients.

A case is `<Op>-<n>.pb`, a graph from `in_0`, ... to `out_0`, ..., and `<Op>-<n>.npz` with those
tensors. `grad_0`, ... are the gradients of `_graphs.ops.weighted_sum` of the outputs, and are left
out where TensorFlow defines none.
"""

import tempfile
from pathlib import Path

from _archive import pack
from _graphs import ops_arrays, ops_layers, ops_math  # noqa: F401
from _graphs.ops import CASES, record


def main():
    with tempfile.TemporaryDirectory() as root:
        for op, cases in CASES.items():
            for number, (build, inputs, gradients) in enumerate(cases):
                graph = record(build, inputs, Path(root, f"{op}-{number}"), gradients)
                assert any(node.op == op for node in graph.node), op
        pack(Path(root), "../translation/ops.tar.xz")


if __name__ == "__main__":
    main()
