"""TensorFlow's and Keras's files as named arrays.

NumPy, protobuf and h5py load on first use, so importing this package costs almost nothing.
"""

from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.locate import holds_checkpoint, locate
from torchport_compat.checkpoint.tensor_info import TensorInfo
from torchport_compat.files import StrPath

__all__ = ["Checkpoint", "TensorInfo", "holds_checkpoint", "open_checkpoint"]


def open_checkpoint(path: StrPath) -> Checkpoint:
    """Open a checkpoint as a lazy mapping from TensorFlow's names to NumPy arrays.

    Args:
        path: A model directory, a SavedModel, a Keras file, a checkpoint prefix, or any one of a
            checkpoint's files: `.index`, `.meta`, a shard or the `checkpoint` state file.

    Returns:
        The checkpoint. Close it afterwards, or use it in a `with` statement.

    Raises:
        CheckpointError: If there is no checkpoint, several could be meant, or it is damaged.
            Damage to a tensor's data is found when that tensor is read.

    Example:
        >>> from torchport.demo import copy_run
        >>> with open_checkpoint(copy_run("tf_run")) as checkpoint:
        ...     checkpoint.step, checkpoint["net/logits/bias"].shape
        (120, (10,))
    """
    source = locate(path)
    if source.format == "bundle":
        from torchport_compat.checkpoint.bundle import BundleCheckpoint

        return BundleCheckpoint(source)
    if source.format == "v1":
        from torchport_compat.checkpoint.v1 import V1Checkpoint

        return V1Checkpoint(source)
    from torchport_compat.checkpoint.keras import KerasCheckpoint

    return KerasCheckpoint(source)
