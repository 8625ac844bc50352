"""A rule that gives back the weights that a graph for a phone stores in eight bits."""

import numpy as np

from torchport.translation.ir import Op, Value, constant
from torchport.translation.normalize.builder import simplifies


@simplifies("Dequantize")
def _dequantize(op: Op, x: Value, low: Value, high: Value) -> Value | None:
    if x.const is None or low.const is None or high.const is None or low.const.size != 1:
        return None
    limits, least, most = np.iinfo(x.const.dtype), low.const.reshape(()), high.const.reshape(())
    step = (most - least) / np.float32(limits.max - limits.min)
    levels = x.const.astype(np.float32)
    if op.attrs["mode"] == "MIN_COMBINED":
        values = (levels - limits.min) * step + least
    elif op.attrs["mode"] == "MIN_FIRST":
        # The range moves, until 0 is one of the levels.
        start = np.sign(least) * np.floor(np.abs(least / step) + 0.5) * step if step else least
        values = (levels - limits.min) * step + start
    else:
        return None
    return constant(values, "float32", op.name)
