"""The `.npz` file of what TensorFlow computed.

`record_outputs.py` writes the keys `input/NAME`, `layer/NAME` and `output/NAME`, and a JSON
`manifest` that says which operations made each tensor. Steps of training add
`training/losses`, `training/batch/NAME` and `training/variable/NAME`. A file written by hand may
use plain names.
"""

import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchport.migrate.record_outputs import FORMAT_VERSION
from torchport_compat.errors import ConfigError, suggest
from torchport_compat.expansion import expands_too_far
from torchport_compat.files import StrPath
from torchport_compat.paths import local_file
from torchport_compat.printing import listed

_LOSSES = "training/losses"
_KINDS = ("input", "layer", "output")


@dataclass(frozen=True)
class Recorded:
    """One of TensorFlow's tensors.

    Attributes:
        kind: "input", "layer" or "output", or None where the file does not say.
        after: The nearest recorded tensors that it was computed from.
        ops: The operations since those, last first, each with its `type` and its settings.
        automatic: Whether the recorder chose it, so that a correct port may have no such tensor.
    """

    name: str
    value: NDArray[Any]
    kind: str | None = None
    after: tuple[str, ...] = ()
    ops: tuple[dict[str, Any], ...] = ()
    automatic: bool = False


@dataclass(frozen=True)
class RecordedTraining:
    """Some steps of TensorFlow's training.

    Attributes:
        losses: The loss of each step, before its update.
        batches: The values of each input, with the steps along the first axis.
        variables: A sample of each variable's elements, at the start and after each step.
    """

    losses: NDArray[Any]
    batches: dict[str, NDArray[Any]]
    variables: dict[str, NDArray[Any]]


def read_arrays(source: StrPath | Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of an `.npz` file, or of a mapping with the same keys."""
    return dict(source) if isinstance(source, Mapping) else _load(source)


def read_training(arrays: Mapping[str, Any]) -> RecordedTraining | None:
    """The steps of training in a recording, if it has any."""
    if _LOSSES not in arrays:
        return None
    losses = np.asarray(arrays[_LOSSES])
    batches, variables = (
        {k.removeprefix(start): np.asarray(v) for k, v in arrays.items() if k.startswith(start)}
        for start in ("training/batch/", "training/variable/")
    )
    fits = losses.ndim == 1 and losses.size > 0
    fits = fits and all(x.shape[:1] == losses.shape for x in batches.values())
    if not fits or any(x.shape[:-1] != (losses.size + 1,) for x in variables.values()):
        raise ConfigError("The recording's steps of training are damaged. Record it again.")
    return RecordedTraining(losses, batches, variables)


def read_recording(source: StrPath | Mapping[str, Any]) -> list[Recorded]:
    """The inputs, layers and outputs of a recording, in their stored order."""
    arrays = read_arrays(source)
    if _LOSSES in arrays:
        arrays = {key: value for key, value in arrays.items() if not key.startswith("training/")}
    facts = _manifest(arrays.pop("manifest")) if "manifest" in arrays else {}
    recording = []
    for key, value in arrays.items():
        kind, _, name = key.partition("/")
        if kind not in _KINDS or not name:
            recording.append(Recorded(key, np.asarray(value)))
        else:
            known = facts.get(name, {}) if kind != "input" else {}
            recording.append(Recorded(name, np.asarray(value), kind, **known))
    return recording


def named(recording: list[Recorded], name: str, kind: str) -> Recorded:
    """The tensor that a user calls `name`, preferring one of the given kind."""
    found = [tensor for tensor in recording if tensor.name in (name, name.removesuffix(":0"))]
    if not found:
        names = [tensor.name for tensor in recording if tensor.kind in (kind, None)]
        hint = suggest(name, names) or f" It holds: {listed(names, 20)}."
        raise ConfigError(f"The recording has no {name!r}.{hint}")
    return max(found, key=lambda tensor: tensor.kind == kind)


def _load(path: StrPath) -> dict[str, NDArray[Any]]:
    try:
        with local_file(path) as file, zipfile.ZipFile(file) as archive:
            members = [item for item in archive.infolist() if item.filename.endswith(".npy")]
            if expands_too_far(file.stat().st_size, sum(item.file_size for item in members)):
                raise ValueError("it would expand past the limit")
            return {item.filename[:-4]: _array(archive, item) for item in members}
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, MemoryError) as error:
        raise ConfigError(
            f"{path} is not a usable .npz recording: {error}. Record it again; "
            "`torchport verify --recorder` writes the script."
        ) from error


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        array: NDArray[Any] = np.lib.format.read_array(file, allow_pickle=False)
    return array


def _manifest(stored: Any) -> dict[str, dict[str, Any]]:
    try:
        manifest = json.loads(np.asarray(stored).item())
        version = int(manifest["version"])
        if version <= FORMAT_VERSION:
            return {
                name: {
                    "after": tuple(map(str, facts["after"])),
                    "ops": tuple({**op, "type": str(op["type"])} for op in facts["ops"]),
                    "automatic": facts.get("automatic") is True,
                }
                for name, facts in manifest["tensors"].items()
            }
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ConfigError("The recording's manifest is damaged. Record it again.") from error
    raise ConfigError(
        f"The recording has format version {version}, and this torchport reads up to "
        f"{FORMAT_VERSION}. Upgrade torchport."
    )
