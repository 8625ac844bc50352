"""What each tensor of a checkpoint is for: a weight, an optimizer's slot, a mask and so on."""

from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.roles.keras import classify_keras
from torchport_compat.checkpoint.roles.names import NamedVariables
from torchport_compat.checkpoint.roles.objects import ObjectVariables, is_object_key
from torchport_compat.checkpoint.roles.role import WEIGHT, Kind, Role
from torchport_compat.checkpoint.tensor_info import VALUE_SUFFIX

__all__ = ["VALUE_SUFFIX", "Kind", "Role", "classify"]


def classify(checkpoint: Checkpoint) -> dict[str, Role]:
    """Work out what each tensor is for, from names, shapes and the object graph.

    No weight is read. A variable that nothing marks as training state counts as a weight, so that
    it cannot be dropped unnoticed.

    Args:
        checkpoint: An open checkpoint.

    Returns:
        The role of each tensor, by name.

    Example:
        >>> from torchport.demo import copy_run
        >>> from torchport_compat import open_checkpoint
        >>> with open_checkpoint(copy_run("tf_run")) as checkpoint:
        ...     classify(checkpoint)["net/conv1/kernel"].kind.value
        'weight'
    """
    if checkpoint.format in ("hdf5", "keras"):
        return classify_keras(checkpoint)
    named = {name: checkpoint.info(name) for name in checkpoint if not is_object_key(name)}
    roles = NamedVariables(named).classify()
    if len(named) < len(checkpoint):
        graph = checkpoint.object_graph()
        roles |= ObjectVariables(checkpoint, () if graph is None else graph.nodes).classify()
    # What an optimizer trains is a weight, even under a name like "step" or "loss".
    trained = {role.owner for role in roles.values() if role.kind is Kind.SLOT}
    return {
        name: WEIGHT if name in trained and roles[name].owner is None else roles[name]
        for name in checkpoint
    }
