"""Functions that ONNX has no operator for, as algorithms made of the operators that it has.

They compute in float64, and their loops are ONNX's, so every size may be dynamic.
"""

from torchport.export.algorithms.bits import BITS
from torchport.export.algorithms.ctc import CTC
from torchport.export.algorithms.decompositions import DECOMPOSITIONS
from torchport.export.algorithms.elimination import ELIMINATION
from torchport.export.algorithms.special import SPECIAL
from torchport.nn.replacing import Replacements

ALGORITHMS: Replacements = {**BITS, **CTC, **DECOMPOSITIONS, **ELIMINATION, **SPECIAL}

__all__ = ["ALGORITHMS"]
