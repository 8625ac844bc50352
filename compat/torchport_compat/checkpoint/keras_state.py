"""Which of an optimizer's stored values is what. Most files give only their order."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.roles import Kind, classify

AVERAGE = "average"  # the slot of `use_ema`

# Under the names of TensorFlow 2.0. Since Keras 2.11, the first two alternate.
_SLOTS = {
    "SGD": ("momentum",),
    "RMSprop": ("rms", "momentum", "mg"),
    "Adagrad": ("accumulator",),
    "Adadelta": ("accum_grad", "accum_var"),
    "Adam": ("m", "v", "vhat"),
    "AdamW": ("m", "v", "vhat"),
    "Adamax": ("m", "v"),
    "Nadam": ("m", "v"),
}
_SWITCHES = {"momentum": "momentum", "mg": "centered", "vhat": "amsgrad"}
_SCALING_VALUES = 4  # that Keras 3's LossScaleOptimizer has ahead of the inner optimizer's


class KerasOptimizerState(NamedTuple):
    """What a file holds of its optimizer.

    Attributes:
        iterations: Its count of updates. Keras before 2.3 stored none for some optimizers.
        learning_rate: The rate, which only Keras 3 keeps among these values.
        momentum_product: Nadam's, where it was stored.
        slots: For each weight's tensor, the tensor of each slot. None if they do not fit.
        is_stored: Whether the file has any of this.
    """

    iterations: int | None = None
    learning_rate: float | None = None
    momentum_product: float | None = None
    slots: Mapping[str, Mapping[str, str]] | None = None
    is_stored: bool = False


def optimizer_kind(settings: Mapping[str, Any]) -> str | None:
    """The class of the stock optimizer that `Checkpoint.keras_optimizer` describes, or None."""
    name = str(settings.get("class_name"))
    if "jit_compile" in settings:  # Keras 2.11 to 2.13 registered their own as custom
        name = name.removeprefix("Custom>").removeprefix("experimental")
    if len(settings) == 1:  # compiled by name
        return next((kind for kind in _SLOTS if kind.lower() == name.lower()), None)
    return name if name in _SLOTS else None


def has_alternating_slots(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> bool:
    """Whether the optimizer is of the kind that Keras has had since 2.11."""
    return "use_ema" in settings or (len(settings) == 1 and checkpoint.format == "keras")


def read_optimizer_state(checkpoint: Checkpoint, trained: Sequence[str]) -> KerasOptimizerState:
    """Find the state of a Keras file's optimizer. Slots are taken only if every shape fits.

    Args:
        checkpoint: The file.
        trained: The tensors of the model's `trainable_weights`, in their order.
    """
    settings, names = checkpoint.keras_optimizer(), checkpoint.keras_optimizer_values()
    kind = optimizer_kind(settings)
    if not names or kind is None:
        return KerasOptimizerState()
    version = checkpoint.keras_version() or ""
    is_keras_3 = version.startswith("3.") or "loss_scale_factor" in settings
    if settings.get("is_loss_scaled") and is_keras_3:
        names = names[_SCALING_VALUES:]
    if version in {f"2.0.{patch}" for patch in range(6)}:  # it sorted them by name
        trained = sorted(trained, key=lambda name: name.split("/", 2)[-1])
    slots = _slots_by_name(checkpoint, kind) or _slots_by_order(
        checkpoint, names, trained, _layouts(checkpoint, kind, settings)
    )
    taken = {name for own in (slots or {}).values() for name in own.values()}
    scalars = (name for name in names if name not in taken and checkpoint.info(name).shape == ())
    numbers = [checkpoint[name].item() for name in scalars]
    iterations = int(numbers.pop(0)) if numbers else None
    has_rate = is_keras_3 and not isinstance(settings.get("learning_rate"), dict)
    rate = float(numbers.pop(0)) if numbers and has_rate else None
    product = float(numbers[0]) if numbers and kind == "Nadam" else None
    return KerasOptimizerState(iterations, rate, product, slots, is_stored=True)


def _slots_by_name(checkpoint: Checkpoint, kind: str) -> dict[str, dict[str, str]] | None:
    """TensorFlow 1.14 to 2.10 named each slot after its weight, and skipped unused weights."""
    slots: dict[str, dict[str, str]] = {}
    for name, role in classify(checkpoint).items():
        if role.kind is Kind.SLOT:
            if not role.owner or role.slot not in _SLOTS[kind]:
                return None
            if slots.setdefault(role.owner, {}).setdefault(role.slot, name) != name:
                return None
    return slots


def _layouts(
    checkpoint: Checkpoint, kind: str, settings: Mapping[str, Any]
) -> Iterator[list[tuple[str, ...]]]:
    """The possible layouts: runs over all the weights, each with the slots that alternate in it."""
    slots = [s for s in _SLOTS[kind] if s not in _SWITCHES or settings.get(_SWITCHES[s])]
    runs: list[tuple[str, ...]] = [(slot,) for slot in slots]
    if has_alternating_slots(checkpoint, settings) and kind != "RMSprop":
        runs[:2] = [tuple(slots[:2])]
    runs[:0] = [(AVERAGE,)] * bool(settings.get("use_ema"))
    yield runs
    if kind in ("SGD", "Adam"):  # some versions stored momenta or `vhat` that they did not use
        yield [*runs, ("",)]


def _slots_by_order(
    checkpoint: Checkpoint,
    names: Sequence[str],
    trained: Sequence[str],
    layouts: Iterator[list[tuple[str, ...]]],
) -> dict[str, dict[str, str]] | None:
    shapes = [checkpoint.info(name).shape for name in names]
    for runs in layouts:
        wanted = [(weight, slot) for run in runs for weight in trained for slot in run]
        spare = len(names) - len(wanted)
        # The scalars come first, but for the last of Keras 3's Nadam.
        for start in range(spare, max(spare - 2, -1), -1):
            stop = start + len(wanted)
            fits = all(
                shape == checkpoint.info(weight).shape or not slot
                for (weight, slot), shape in zip(wanted, shapes[start:stop], strict=True)
            )
            if fits and not any([*shapes[:start], *shapes[stop:]]):
                slots: dict[str, dict[str, str]] = {weight: {} for weight in trained}
                for (weight, slot), name in zip(wanted, names[start:stop], strict=True):
                    slots[weight] |= {slot: name} if slot else {}
                return slots
    return None
