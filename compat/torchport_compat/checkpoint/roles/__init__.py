"""What each tensor of a checkpoint is for: a weight, an optimizer's slot, a mask and so on."""

from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.roles.keras import classify_keras
from torchport_compat.checkpoint.roles.names import NamedVariables
from torchport_compat.checkpoint.roles.objects import ObjectVariables
from torchport_compat.checkpoint.roles.role import VALUE_SUFFIX, Kind, Role

__all__ = ["VALUE_SUFFIX", "Kind", "Role", "classify"]


def classify(checkpoint: Checkpoint) -> dict[str, Role]:
    """The role of every tensor, from names, shapes and the object graph. No weight is read.

    A variable that nothing marks as training state counts as a weight, so that it cannot be
    dropped unnoticed.
    """
    if checkpoint.format in ("hdf5", "keras"):
        return classify_keras(checkpoint)
    if (graph := checkpoint.object_graph()) is not None:
        return ObjectVariables(checkpoint, graph).classify()
    return NamedVariables({name: checkpoint.info(name) for name in checkpoint}).classify()
