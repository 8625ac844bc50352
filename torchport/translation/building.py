"""From a program to a module in memory, by way of its source."""

import linecache
import secrets
from types import ModuleType
from typing import Any

import torch
from torch import nn

from torchport.translation.writing.model_file import CLASS_NAME


def run_source(text: str) -> dict[str, Any]:
    """Run generated source, and return its globals. Tracebacks show its lines."""
    name = f"torchport_model_{secrets.token_hex(4)}"
    path, module = f"<{name}>", ModuleType(name)
    linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
    exec(compile(text, path, "exec"), vars(module))
    return vars(module)


def construct(namespace: dict[str, Any]) -> nn.Module:
    """The network, with no weights yet. The random state is left as it was."""
    with torch.random.fork_rng([]), torch.inference_mode(False):
        module: nn.Module = namespace[CLASS_NAME]()
    return module
