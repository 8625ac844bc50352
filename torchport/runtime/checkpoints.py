"""The public functions on native checkpoint files."""

from torchport.runtime.checkpointing.files import (
    FORMAT_VERSION,
    checkpoint_path,
    is_native,
    list_checkpoints,
    read_checkpoint,
    read_newest,
    write_checkpoint,
)

__all__ = [
    "FORMAT_VERSION",
    "checkpoint_path",
    "is_native",
    "list_checkpoints",
    "read_checkpoint",
    "read_newest",
    "write_checkpoint",
]
