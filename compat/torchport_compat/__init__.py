"""TensorFlow's side of torchport: its checkpoints and recipes, read without TensorFlow."""

from torchport_compat.checkpoint import Checkpoint, open_checkpoint
from torchport_compat.errors import CheckpointError, TorchportError

__all__ = ["Checkpoint", "CheckpointError", "TorchportError", "open_checkpoint"]
