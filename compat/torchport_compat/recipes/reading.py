"""What the translators of SparseML's modifiers share."""

from typing import Any, NamedTuple

from torchport_compat.recipes import fields
from torchport_compat.recipes.document import Entry
from torchport_compat.recipes.modifiers import Side
from torchport_compat.recipes.quantization import Form
from torchport_compat.recipes.sides import modifier_name

# SparseML takes these, but they only steer its own logging.
_LOGGING_KEYS = ("constant_logging", "log_types")


class Dialect(NamedTuple):
    """Which meaning to take, where the same words had several in SparseML."""

    side: Side
    quantization_form: Form | None = None


def read_modifier(
    entry: Entry, required: str, optional: str = "", ignored: str = "", /, **readers: fields.Reader
) -> dict[str, Any]:
    """The checked values of `entry`, without those that change no result."""
    readers |= dict.fromkeys(_LOGGING_KEYS, bool)
    dropped = [*ignored.split(), *_LOGGING_KEYS]
    values = fields.read_fields(
        entry, modifier_name(entry), required.split(), [*optional.split(), *dropped], readers
    )
    return {"where": entry.where} | {key: values[key] for key in values if key not in dropped}
