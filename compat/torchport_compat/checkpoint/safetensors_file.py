"""Streaming tensors into a `.safetensors` file.

The safetensors library wants every tensor in memory at once. The format is only a JSON header and
then the bytes, so it is written here, a piece at a time.
"""

import errno
import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping

from torchport_compat.checkpoint import dtypes
from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.tensor_info import TensorInfo
from torchport_compat.errors import CheckpointError
from torchport_compat.files import StrPath, atomic_path

_METADATA_KEY = "__metadata__"
_MAX_HEADER_BYTES = 100_000_000  # the library refuses more
_ALIGNMENT = 8
_BUFFER_BYTES = 2**18


def can_store(checkpoint: Checkpoint, name: str) -> bool:
    """Whether safetensors can hold a tensor. It has no strings, variants or complex128."""
    dtype = dtypes.describe(checkpoint.info(name).dtype)
    return dtype.safetensors is not None and name != _METADATA_KEY


def write_safetensors(
    checkpoint: Checkpoint,
    names: Iterable[str],
    path: StrPath,
    *,
    overwrite: bool = False,
    on_progress: Callable[[int], object] | None = None,
) -> None:
    """Write the named tensors atomically, verifying each on the way.

    Args:
        checkpoint: Where the tensors come from.
        names: Tensors for which `can_store` holds.
        path: The file to write.
        overwrite: Whether a file that is already there may be replaced.
        on_progress: Called with the size of each piece written.
    """
    checkpoint.check_files()
    metadata = {"source_format": checkpoint.format}
    if checkpoint.step is not None:
        metadata["global_step"] = str(checkpoint.step)

    def stream(ordered: list[str]) -> Iterator[bytes | memoryview]:
        for chunk in checkpoint.stream(ordered):
            yield chunk
            if on_progress:
                on_progress(len(chunk))

    infos = {name: checkpoint.info(name) for name in names}
    write_tensors(infos, stream, path, metadata, overwrite=overwrite)


def write_tensors(
    infos: Mapping[str, TensorInfo],
    stream: Callable[[list[str]], Iterable[bytes | memoryview]],
    path: StrPath,
    metadata: Mapping[str, str],
    *,
    overwrite: bool,
) -> None:
    """Write tensors atomically. `stream` gives the bytes of the named ones, in order."""
    # With the widest types first, every tensor is aligned and can be mapped into memory.
    ordered = sorted(infos, key=lambda name: -dtypes.describe(infos[name].dtype).itemsize)
    header = _header({name: infos[name] for name in ordered}, metadata, path)
    # The source outlives a power cut, so there is no need to wait for the disk.
    with (
        atomic_path(path, overwrite=overwrite, sync=False) as partial,
        open(partial, "wb", buffering=_BUFFER_BYTES) as file,
    ):
        _reserve(file.fileno(), 8 + len(header) + sum(info.nbytes for info in infos.values()))
        file.write(len(header).to_bytes(8, "little") + header)
        file.writelines(stream(ordered))


def _reserve(descriptor: int, size: int) -> None:
    """Claim the space at once, which is faster than by pages and finds a full disk early."""
    if sys.platform == "linux":
        try:
            os.posix_fallocate(descriptor, 0, size)
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise


def _header(infos: Mapping[str, TensorInfo], metadata: Mapping[str, str], path: StrPath) -> bytes:
    entries: dict[str, object] = {_METADATA_KEY: metadata}
    end = 0
    for name, info in infos.items():
        start, end = end, end + info.nbytes
        if (dtype := dtypes.describe(info.dtype).safetensors) is None:
            raise CheckpointError(f"{path} cannot hold {name}: safetensors has no {info.dtype}.")
        entries[name] = {"dtype": dtype, "shape": info.shape, "data_offsets": (start, end)}
    header = json.dumps(entries, separators=(",", ":"), check_circular=False).encode()
    if len(header) > _MAX_HEADER_BYTES:
        raise CheckpointError(
            f"The names in {path} need a header of {len(header):,} bytes, and "
            f"safetensors allows {_MAX_HEADER_BYTES:,}. Try --weights-only."
        )
    return header + b" " * (-len(header) % _ALIGNMENT)
