"""Which Keras saved a model. One configuration means different things in different versions."""

import re
from typing import Any, NamedTuple

from torchport_compat.mapping.keras_config import texts_in


class Version(NamedTuple):
    """A version of Keras.

    Attributes:
        number: Such as (2, 4).
        is_standalone: Whether it is the package `keras` up to 2.3, which was not TensorFlow's.
        is_tensorflow_1: Whether it is the `tf.keras` of TensorFlow 1.
    """

    number: tuple[int, int]
    is_standalone: bool = False
    is_tensorflow_1: bool = False

    def since(self, major: int, minor: int = 0) -> bool:
        return self.number >= (major, minor)


def find_version(text: str | None, config: Any) -> Version:
    """Read a file's `keras_version`. A file that has none is judged by its configuration."""
    if not (found := re.match(r"(\d{1,3})\.(\d{1,3})", text or "")):
        is_third = {"DTypePolicy", "__keras_tensor__"} & set(texts_in(config))
        return Version((3, 0) if is_third else (2, 4))
    number, is_bundled = (int(found[1]), int(found[2])), "-tf" in (text or "")
    # TensorFlow 1.15 and 2.0 both write "2.2.4-tf".
    is_first = is_bundled and (
        number < (2, 2) or (number == (2, 2) and _has_typed_initializers(config))
    )
    return Version(number, number < (2, 4) and not is_bundled, is_first)


def _has_typed_initializers(config: Any) -> bool:
    pending = [config]
    while pending:
        item = pending.pop()
        if isinstance(item, dict):
            for key, part in item.items():
                is_initializer = key.endswith("_initializer") and isinstance(part, dict)
                if is_initializer and "dtype" in part.get("config", ()):
                    return True
        if isinstance(item, dict | list):
            pending += item.values() if isinstance(item, dict) else item
    return False
