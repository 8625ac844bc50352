"""The names that templates may use, and the import that gives each."""

IMPORTS = {
    "math": "import math",
    "Callable": "from collections.abc import Callable",
    "Iterable": "from collections.abc import Iterable",
    "Sequence": "from collections.abc import Sequence",
    "Path": "from pathlib import Path",
    "Any": "from typing import Any",
    "torch": "import torch",
    "load_file": "from safetensors.torch import load_file",
    "Tensor": "from torch import Tensor",
    "F": "from torch.nn import functional as F",
    "torchport": "import torchport",
    "nn": "from torchport import nn",
    "ops": "from torchport import ops",
}
