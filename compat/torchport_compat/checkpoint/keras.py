"""Keras's files: `.h5`, `.weights.h5` and `.keras`. Tensors are named by their dataset's path.

Keras 1 and 2 list their layers and weights in attributes. Keras 3, and the `.keras` files of Keras
2, number each object's variables instead: `layers/dense/vars/0`.
"""

import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from torchport_compat.checkpoint import archive, hdf5, limits
from torchport_compat.checkpoint.base import Checkpoint
from torchport_compat.checkpoint.damage import Damage, Unsupported, head, reading
from torchport_compat.checkpoint.keras_json import optimizer_settings, parse_config
from torchport_compat.checkpoint.locate import CheckpointSource, natural_key
from torchport_compat.checkpoint.roles.keras import NUMBERED_VARIABLE, is_training_state
from torchport_compat.paths import copy_file, is_local


class KerasCheckpoint(Checkpoint):
    """A Keras file. Zipped or remote weights lie in a temporary file until `close`."""

    def __init__(self, source: CheckpointSource) -> None:
        super().__init__(source)
        self._file, self._texts = self.path, dict[str, bytes]()
        self._remove: Callable[[], object] = lambda: None
        with reading(self.path):
            if source.format == "keras" or not is_local(self.path):
                folder = tempfile.mkdtemp(prefix="torchport-")
                self._remove = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
                self._file = Path(folder, archive.WEIGHTS)
            if source.format == "keras":
                self._texts = archive.unpack(self.path, self._file)
            elif self._file != self.path:
                copy_file(self.path, self._file)
            self._datasets, self._attributes = hdf5.list_contents(self._file)
            self._infos = {name: self._datasets[name].info for name in sorted(self._datasets)}
            self._layers = self._listed_layers() or self._numbered_layers()

    def keras_config(self) -> dict[str, Any] | None:
        return self._json("model_config") or self._archived(archive.CONFIG)

    def keras_compile_config(self) -> dict[str, Any] | None:
        compiled = self._json("training_config") or (self.keras_config() or {}).get(
            "compile_config"
        )
        return compiled if compiled and isinstance(compiled, dict) else None

    def keras_optimizer(self) -> dict[str, Any]:
        return optimizer_settings(self.keras_compile_config())

    def keras_optimizer_values(self) -> list[str]:
        listed = self._attribute("optimizer_weights", "weight_names")
        names = [re.sub("/+", "/", f"optimizer_weights/{name}") for name in listed]
        numbered = filter(re.compile(r"optimizer[/\\]vars/\d+").fullmatch, self)
        return [name for name in names if name in self] or sorted(numbered, key=natural_key)

    def keras_version(self) -> str | None:
        listed = "".join(self._attribute("", "keras_version"))
        return (
            listed or str((self._archived(archive.METADATA) or {}).get("keras_version", "")) or None
        )

    def keras_backend(self) -> str | None:
        return "".join(self._attribute("", "backend")) or None

    def keras_layers(self) -> dict[str, list[str]]:
        return {layer: list(names) for layer, names in self._layers.items() if names}

    def keras_names(self) -> dict[str, str]:
        return {
            group.removesuffix("vars").rstrip("/\\").replace("\\", "/"): found["name"][0]
            for group, found in self._attributes.items()
            if re.search(r"(^|[/\\])vars$", group) and found.get("name")
        }

    def close(self) -> None:
        self._remove()

    def _read(self, name: str) -> NDArray[Any]:
        with reading(self.path, name):
            if self._file != self.path and not self._file.exists():
                raise Unsupported("the file has been closed. Read it inside the `with` block")
            return hdf5.read_dataset(self._file, self._datasets[name])

    def _json(self, key: str) -> dict[str, Any] | None:
        return parse_config("".join(self._attribute("", key)), self.path)

    def _archived(self, name: str) -> dict[str, Any] | None:
        """One of an archive's JSON files, also once the archive has been unpacked."""
        if self.path.name == archive.WEIGHTS:
            return parse_config(head(self.path.with_name(name), limits.MAX_CONFIG_BYTES), self.path)
        return parse_config(self._texts.get(name, b""), self.path)

    def _attribute(self, group: str, key: str) -> list[str]:
        """A list of texts. Keras cuts one that is too long into `key0`, `key1`..."""
        found = self._attributes.get(group, {})
        pieces = takewhile(found.__contains__, (f"{key}{number}" for number in count()))
        return found.get(key) or [text for piece in pieces for text in found[piece]]

    def _listed_layers(self) -> dict[str, list[str]]:
        root = "model_weights/" if "model_weights" in self._attributes else ""
        layers = {}
        for layer in [*self._attribute(root[:-1], "layer_names"), "top_level_model_weights"]:
            weights = self._attribute(root + layer, "weight_names")
            layers[layer] = [re.sub("/+", "/", f"{root}{layer}/{weight}") for weight in weights]
            if absent := [name for name in layers[layer] if name not in self]:
                raise Damage(f"the weight {absent[0]!r} is listed, but is not there")
        return layers if any(layers.values()) else {}

    def _numbered_layers(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for name in sorted(self, key=natural_key):
            if not is_training_state(name):
                numbered = NUMBERED_VARIABLE.fullmatch(name)
                groups[numbered[1] if numbered else name.rpartition("/")[0]].append(name)
        if all(NUMBERED_VARIABLE.fullmatch(names[0]) for names in groups.values()):
            # Nothing lists these layers. Addresses suit a listing, but HDF5 reuses freed space.
            return dict(sorted(groups.items(), key=lambda item: self._datasets[item[1][0]].address))
        return dict(groups)  # before Keras 1.0: layer_0/param_0
