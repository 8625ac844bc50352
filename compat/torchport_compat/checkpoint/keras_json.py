"""The JSON in which Keras describes a model and how it was compiled."""

import json
from pathlib import Path
from typing import Any

from torchport_compat.checkpoint import limits, protos
from torchport_compat.checkpoint.damage import Damage, head, reading
from torchport_compat.paths import is_file

_METADATA = "keras_metadata.pb"


def parse_config(text: str | bytes, path: Path) -> dict[str, Any] | None:
    """A configuration from the file at `path`, or None if `text` holds none."""
    with reading(path):
        try:
            config = json.loads(text, object_hook=_without_tuples) if text else None
        except (ValueError, RecursionError) as error:
            raise Damage("the model's configuration is not valid JSON") from error
    return config if isinstance(config, dict) else None


def _without_tuples(entry: dict[str, Any]) -> Any:
    """A SavedModel spells a tuple out, where an HDF5 file has a list."""
    return entry["items"] if entry.get("class_name") == "__tuple__" and "items" in entry else entry


def saved_model_config(folder: Path) -> dict[str, Any] | None:
    """What Keras 2 wrote of the model beside a SavedModel's graph, with its `training_config`."""
    text = next((x.metadata for x in _described(folder) if x.node_path == b"root"), b"")
    return parse_config(text, folder / _METADATA)


def saved_model_objects(folder: Path) -> dict[int, bytes]:
    """The JSON that Keras 2 wrote of each layer, by its number in the SavedModel's object graph."""
    return {node.node_id: node.metadata for node in _described(folder)}


def _described(folder: Path) -> Any:
    path = folder / _METADATA
    if not is_file(path) or path.stat().st_size > limits.MAX_CONFIG_BYTES:
        return ()
    with reading(path):
        return protos.parse(protos.KerasMetadata, head(path, limits.MAX_CONFIG_BYTES)).nodes


def optimizer_settings(compiled: Any) -> dict[str, Any]:
    """The optimizer's part of the arguments of `compile`, with its `class_name`.

    Of a LossScaleOptimizer it is that of the optimizer inside, with `is_loss_scaled`.
    """
    if not isinstance(compiled, dict):
        return {}
    entry = compiled.get("optimizer_config") or compiled.get("optimizer")
    if not isinstance(entry, dict) or not isinstance(entry.get("config"), dict):
        return {"class_name": entry} if isinstance(entry, str) else {}
    inner = entry["config"].get("inner_optimizer") or entry["config"].get("optimizer")
    if "LossScaleOptimizer" in str(entry.get("class_name")) and isinstance(inner, dict):
        return optimizer_settings({"optimizer": inner}) | {"is_loss_scaled": True}
    return {**entry["config"], "class_name": str(entry.get("class_name"))}
