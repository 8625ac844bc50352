"""Running generated source in memory."""

from typing import Any

import torch
from torch import nn

from torchport.translation.writing.model_file import CLASS_NAME


def run_source(text: str) -> dict[str, Any]:
    """Run the source of a `model.py`, and return its globals."""
    namespace: dict[str, Any] = {"__name__": "torchport_model", "__source__": text}
    exec(compile(text, "<model.py>", "exec"), namespace)
    return namespace


def construct(namespace: dict[str, Any]) -> nn.Module:
    """The network, with no weights yet. The random state is left as it was."""
    with torch.random.fork_rng([]), torch.inference_mode(False):
        module: nn.Module = namespace[CLASS_NAME]()
    return module
