"""A `state_dict` as a `.safetensors` file.

The library's writer refuses tied weights, makes a file that only its owner may read, and reports a
full disk without a name or a code.
"""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from torchport_compat.checkpoint.safetensors_file import write_tensors
from torchport_compat.checkpoint.tensor_info import TensorInfo
from torchport_compat.files import StrPath


def write_state(state: Mapping[str, Tensor], path: StrPath, **metadata: str) -> None:
    """Write the tensors atomically, copying at most one at a time."""

    def stream(names: Iterable[str]) -> Iterator[memoryview]:
        for name in names:
            values = state[name].detach().cpu().contiguous().view(-1)
            yield values.view(torch.uint8).numpy().data if len(values) else memoryview(b"")

    infos = {
        name: TensorInfo(tuple(value.shape), str(value.dtype).removeprefix("torch."))
        for name, value in state.items()
    }
    write_tensors(infos, stream, path, {"format": "pt", **metadata}, overwrite=True)
