"""An integer convolution as a product of matrices, whose rows are the input's patches.

ONNX Runtime's ConvInteger takes three times as long as its MatMulInteger on the same numbers.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from torchport.export.opsets import constant

_MAX_KERNEL = 7  # each position along an axis takes a node, and a copy of the input
_END = 2**62


def suits(conv: ir.Node, kernel: Sequence[int]) -> bool:
    return conv.attributes.get_string("auto_pad", "NOTSET") == "NOTSET" and (
        max(kernel) <= _MAX_KERNEL
    )


def patch_product(
    tape: ir.tape.Tape, conv: ir.Node, shape: Sequence[int], inputs: Sequence[ir.Value | None]
) -> ir.Value:
    """The sums of `conv`, whose weight has this `shape`, with the channels last.

    Args:
        inputs: Those of a ConvInteger: the codes, the weight, and the zero of each.
    """
    codes, weight, zero, weight_zero = inputs
    outputs, _, *kernel = shape
    axes = range(1, len(kernel) + 1)
    channels_last = {"perm": [0, *(axis + 1 for axis in axes), 1]}
    strides, dilations = (
        conv.attributes.get_ints(name) or [1] * len(kernel) for name in ("strides", "dilations")
    )
    patches = tape.op("Transpose", [codes], channels_last)
    if any(pads := conv.attributes.get_ints("pads") or ()):
        amounts = [0, *pads[: len(kernel)], 0, 0, *pads[len(kernel) :], 0]
        patches = tape.op("Pad", [patches, constant(tape, amounts, np.int64), zero])
    for axis, size, stride, dilation in reversed(
        [*zip(axes, kernel, strides, dilations, strict=True)]
    ):
        shifted = []
        for position in range(size):
            start, end = position * dilation, (position + 1 - size) * dilation or _END
            bounds = [constant(tape, [x], np.int64) for x in (start, end, axis, stride)]
            shifted.append(tape.op("Slice", [patches, *bounds]))
        patches = tape.op("Concat", shifted, {"axis": -1})
    # The file keeps the weight's own shape, and the runtime rearranges it once.
    rows = tape.op("Transpose", [weight], {"perm": [*channels_last["perm"][1:], 0]})
    matrix = tape.op("Reshape", [rows, constant(tape, [-1, outputs], np.int64)])
    return tape.op("MatMulInteger", [patches, matrix, zero, weight_zero])


def channels_first(tape: ir.tape.Tape, value: ir.Value, rank: int) -> ir.Value:
    return tape.op("Transpose", [value], {"perm": [0, rank - 1, *range(1, rank - 1)]})
