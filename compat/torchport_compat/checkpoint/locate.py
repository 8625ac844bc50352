"""From any way of naming a checkpoint to its files."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from torchport_compat.checkpoint.damage import Damage, head, is_lfs_pointer, reading
from torchport_compat.checkpoint.state_file import STATE_FILE, local_paths, read_latest
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.files import StrPath
from torchport_compat.paths import as_path, is_file, is_folder, is_local, model_path, with_ending
from torchport_compat.printing import listed

TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_ZIP_MAGIC = b"PK\x03\x04"
_KERAS_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".keras": "keras"}
_SAVED_MODEL_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_COMPANION = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})", re.DOTALL)
_V1_SHARD = re.compile(r"(.+)(?<!\.data)-[\d?]{5}-of-(\d{5})", re.DOTALL)
_MOST_LISTED = 20


class CheckpointSource(NamedTuple):
    """A checkpoint on disk: its format, its prefix or file, and the files to open first."""

    format: str
    path: Path
    files: tuple[Path, ...]

    def graph_path(self) -> Path | None:
        """The file that holds the graph of these variables, if it is there."""
        if self.format in _KERAS_SUFFIXES.values():
            return None
        folder = self.path.parent
        choices = [with_ending(self.path, ".meta")]
        if self.path.name == "variables":
            above = (Path(os.path.abspath(folder)) if is_local(folder) else folder).parent
            choices += [above / name for name in _SAVED_MODEL_GRAPHS]
        # Many programs write the graph once, beside a prefix that has no step.
        stem = re.sub(r"-\d+$", "", self.path.name)
        choices += [folder / f"{stem}.meta", folder / "graph.pbtxt"]
        return next(filter(is_file, choices), None)


def locate(path: StrPath) -> CheckpointSource:
    """Find the one checkpoint that `path` means, or raise CheckpointError."""
    given = model_path(path)
    with reading(given):
        if is_file(with_ending(given, ".index")):
            return _bundle(given)
        if is_folder(given):
            return _in_folder(given)
        if is_file(given):
            return _from_file(given)
        return _from_prefix(given)


def holds_checkpoint(folder: StrPath) -> bool:
    """Look for TensorFlow's files in a folder.

    Args:
        folder: The folder. It need not exist.

    Returns:
        Whether it holds a TensorFlow run or a SavedModel, even a damaged one.

    Example:
        >>> from torchport.demo import copy_run
        >>> holds_checkpoint(copy_run("tf_run")), holds_checkpoint("elsewhere")
        (True, False)
    """
    path = as_path(folder)
    return is_folder(path) and bool(
        _has_state_file(path)
        or _variables_folder(path)
        or any(source.format in ("bundle", "v1") for source in _sources(path))
    )


def is_prefix(path: Path) -> bool:
    """Whether `path` is how the names of a checkpoint's files begin, with or without their step."""
    state = path.parent / STATE_FILE
    named = (is_file(state) and read_latest(state)) or ""
    is_named = re.search(rf"(^|[/\\]){re.escape(path.name)}(-\d+)?(-[\d?]+-of-\d+)?$", named)
    return bool(named and is_named) or is_file(with_ending(path, ".index"))


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """A sort key that puts `weights_2` before `weights_10`."""
    runs = re.findall(r"(\D*)0*(\d*)", name)
    return [(text, len(digits), digits) for text, digits in runs]


def _bundle(prefix: Path) -> CheckpointSource:
    return CheckpointSource("bundle", prefix, (with_ending(prefix, ".index"),))


def _v1_shards(prefix: Path, count: int) -> CheckpointSource:
    files = (with_ending(prefix, f"-{shard:05d}-of-{count:05d}") for shard in range(max(count, 1)))
    return CheckpointSource("v1", prefix, tuple(files))


def _in_folder(folder: Path) -> CheckpointSource:
    if _has_state_file(folder):
        return _from_state_file(folder / STATE_FILE)
    if variables := _variables_folder(folder):
        return _from_prefix(variables / "variables")
    sources = _sources(folder)
    if len(sources) == 1:
        return sources[0]
    if sources:
        raise _error(f"{folder} holds several checkpoints.{_present(folder)}")
    if any(is_file(folder / name) for name in _SAVED_MODEL_GRAPHS):
        raise _error(
            f"{folder} is a SavedModel with no variables/variables.index. Copy that folder too; "
            "if the graph was frozen, use the checkpoint that it was made from."
        )
    raise _error(f"{folder} holds no TensorFlow checkpoint.{_present(folder)}")


def _from_file(file: Path) -> CheckpointSource:
    if companion := _COMPANION.fullmatch(file.name):
        return _from_prefix(file.with_name(companion[1]))
    if file.name in (*_SAVED_MODEL_GRAPHS, "graph.pbtxt", "keras_metadata.pb"):
        return _in_folder(file.parent)
    if source := _self_contained(file):
        return source
    if file.name == STATE_FILE or read_latest(file):
        return _from_state_file(file)
    if head(file).startswith(_ZIP_MAGIC):  # a Keras archive, or a file of PyTorch's
        return CheckpointSource("keras", file, (file,))
    if file.suffix in (".pb", ".pbtxt", ".tflite"):
        raise _error(f"{file} is a graph. Give the checkpoint or SavedModel it was made from.")
    raise Damage("it is cut short, or is not a TensorFlow checkpoint or a Keras file")


def _from_prefix(prefix: Path) -> CheckpointSource:
    if source := _at_prefix(prefix):
        return source
    raise _error(f"There is no checkpoint at {prefix}.{_present(prefix.parent)}")


def _at_prefix(prefix: Path) -> CheckpointSource | None:
    if is_file(with_ending(prefix, ".index")):
        return _bundle(prefix)
    if is_file(prefix):
        return _self_contained(prefix) or CheckpointSource("v1", prefix, (prefix,))
    if shard := _V1_SHARD.fullmatch(prefix.name):  # a state file writes -?????-of-00002
        prefix = prefix.with_name(shard[1])
    return next((source for source in _sources(prefix.parent) if source.path == prefix), None)


def _from_state_file(file: Path) -> CheckpointSource:
    named = read_latest(file)
    if named is None:
        if len(sources := _sources(file.parent)) == 1:
            return sources[0]
        raise _error(f"The state file {file} names no checkpoint.{_present(file.parent)}")
    for prefix in local_paths(named, file.parent):
        if source := _at_prefix(prefix):
            return source
    raise _error(f"{file} names {named!r}, which is not in that folder.{_present(file.parent)}")


def _has_state_file(folder: Path) -> bool:
    return is_file(folder / STATE_FILE) and not _is_table(folder / STATE_FILE)


def _variables_folder(folder: Path) -> Path | None:
    variables = folder / "variables"
    return variables if is_folder(variables) and _at_prefix(variables / "variables") else None


def _self_contained(file: Path) -> CheckpointSource | None:
    """The V1 checkpoint or the Keras file that `file` is, or is a shard of."""
    shard = _V1_SHARD.fullmatch(file.name)
    if _is_table(file) or (shard and is_lfs_pointer(file)):
        if shard:
            return _v1_shards(file.with_name(shard[1]), int(shard[2]))
        return CheckpointSource("v1", file, (file,))
    magic = head(file)
    if magic.startswith(_HDF5_MAGIC):
        return CheckpointSource("hdf5", file, (file,))
    if kind := _KERAS_SUFFIXES.get(file.suffix.lower()):
        return CheckpointSource("keras" if magic.startswith(_ZIP_MAGIC) else kind, file, (file,))
    return None


def _sources(folder: Path) -> list[CheckpointSource]:
    """Every checkpoint in a folder, with those that have lost a file."""
    found: dict[Path, CheckpointSource] = {}
    for name in _names(folder):
        file, companion = folder / name, _COMPANION.fullmatch(name)
        if companion is None:
            if source := _self_contained(file):
                found.setdefault(source.path, source)
        elif companion[2] != "meta" and (
            companion[2] != "index" or _is_table(file) or is_lfs_pointer(file)
        ):
            found[folder / companion[1]] = _bundle(folder / companion[1])
    return list(found.values())


def _names(folder: Path) -> list[str]:
    """A folder's entries, less hidden ones and those that TensorFlow was still writing."""
    names = [path.name for path in folder.iterdir()] if is_folder(folder) else []
    return [name for name in names if not name.startswith(".") and ".tempstate" not in name]


def _is_table(file: Path) -> bool:
    if not is_file(file):
        return False
    try:
        with file.open("rb") as stream:
            stream.seek(-len(TABLE_MAGIC), os.SEEK_END)
            return stream.read() == TABLE_MAGIC
    except OSError:
        return False


def _present(folder: Path) -> str:
    """A sentence that lists what could be opened instead."""
    if sources := _sources(folder):
        return f" Give one of those in {folder}: {_listed(s.path.name for s in sources)}."
    signs = (STATE_FILE, *_SAVED_MODEL_GRAPHS)
    if runs := [name for name in _names(folder) if any(is_file(folder / name / s) for s in signs)]:
        return f" Give one of these folders in {folder}: {_listed(runs)}."
    return " Give a model directory, a checkpoint prefix, a SavedModel or a Keras file."


def _listed(names: Iterable[str]) -> str:
    return listed(sorted(names, key=natural_key), _MOST_LISTED, from_end=True)


def _error(message: str) -> CheckpointError:
    return CheckpointError(printable(message))
