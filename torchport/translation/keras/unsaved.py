"""What an `.h5` file leaves out of a model's configuration, but shows in its tensors.

Keras itself loses these things when it loads the file. The run that saved it had them.
"""

import numpy as np

from torchport.translation.keras.config import MODELS, KerasLayer
from torchport.translation.keras.weights import Keys, in_order
from torchport_compat.checkpoint import Checkpoint
from torchport_compat.printing import listed


def join_shared(model: KerasLayer, keys: Keys, checkpoint: Checkpoint) -> list[str]:
    """Make one layer of those that several inner models share, and return any warning.

    The file has a copy for each. Copies that train, and have the same weights, were one layer.
    """

    def tensors(layer: KerasLayer) -> list[np.ndarray]:
        return [checkpoint[key] for part in layer.walk() for key in keys.get(part, {}).values()]

    def is_one(first: KerasLayer, second: KerasLayer) -> bool:
        ours, theirs = tensors(first), tensors(second)
        is_equal = len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))
        is_by_chance = all((x == x.flat[:1]).all() for x in ours)  # as all new batch norms are
        return is_equal and not is_by_chance and bool(in_order(first, keys)[0])

    joined = model.join_copies(is_one)
    if not joined or checkpoint.keras_optimizer_values():  # separate copies would have parted
        return []
    return [
        f"The file has equal copies of {listed(joined)} in several inner models, so the port takes "
        "each for one shared layer. If they should train apart, give them different names in Keras."
    ]


def freeze_untrained(model: KerasLayer, keys: Keys, checkpoint: Checkpoint) -> None:
    """Freeze the inner models for which the optimizer has no slots.

    Before TensorFlow 2, Keras did not save an inner model's `trainable`.
    """
    shapes = (checkpoint.info(key).shape for key in checkpoint.keras_optimizer_values())
    slots = [shape for shape in shapes if shape]
    trained = in_order(model, keys)[0]

    def fits(frozen: frozenset[KerasLayer]) -> bool:
        rest = [checkpoint.info(keys[x][name]).shape for x, name in trained if x not in frozen]
        return _has_slots_for(rest, slots)

    inner = [x for x in model.walk() if x.kind in MODELS and x is not model]
    choices = {frozenset(filter(keys.get, layer.walk())) for layer in inner}
    fitting = list(filter(fits, {*choices, frozenset().union(*choices)}))
    if len(fitting) == 1 and not fits(frozenset()):  # or the training warns that slots do not fit
        for layer in fitting[0]:
            layer.settings.values = {**layer.settings.values, "trainable": False}


def _has_slots_for(weights: list[tuple[int, ...]], slots: list[tuple[int, ...]]) -> bool:
    """An optimizer has up to three kinds of slots. Those that Adam does not use are (1,)."""
    return bool(weights) and slots in (
        *(weights * count for count in (1, 2, 3)),
        weights * 2 + [(1,)] * len(weights),
    )
