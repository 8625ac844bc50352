"""From any way of naming a model to its graph's file and its checkpoint."""

from pathlib import Path

from torchport_compat.checkpoint import Checkpoint, holds_checkpoint, open_checkpoint
from torchport_compat.checkpoint.locate import locate, natural_key
from torchport_compat.errors import CheckpointError, printable
from torchport_compat.files import StrPath
from torchport_compat.paths import is_file, is_folder, model_path, with_ending

_SAVED_MODEL_GRAPHS = ("saved_model.pb", "saved_model.pbtxt")
_GRAPH_SUFFIXES = (".meta", ".pb", ".pbtxt", ".prototxt", ".graphdef")
_MOST_LISTED = 20


class KerasFileError(CheckpointError):
    """A graph was looked for in a Keras file, which describes its model as layers instead."""


def locate_graph(path: StrPath) -> tuple[Path, Path | None]:
    """Return the graph's file, and the checkpoint's path if that is what was named."""
    given = model_path(path)
    if (
        is_file(given)
        and given.suffix.lower() in _GRAPH_SUFFIXES
        and not is_file(with_ending(given, ".index"))
    ):
        return given, None
    for name in _SAVED_MODEL_GRAPHS:
        if is_file(given / name):
            return given / name, None
    if is_folder(given) and not holds_checkpoint(given) and _graph_files(given):
        return _only_graph(given, f"{given} holds"), None
    try:
        source = locate(path)
    except CheckpointError:
        if (
            is_file(given)
            and given.suffix not in (".index", ".tflite")
            and given.stem != "checkpoint"
        ):
            return given, None  # a graph under some other name; reading it will tell
        if is_file(meta := with_ending(given, ".meta")):
            return meta, None
        raise
    if source.format in ("hdf5", "keras"):
        raise KerasFileError(printable(f"{given} is a Keras file, and holds no graph."))
    graph = source.graph_path()
    return graph or _only_graph(
        source.path.parent, f"The folder of {source.path} holds"
    ), source.path


def checkpoint_beside(graph: Path) -> Checkpoint | None:
    """The checkpoint that belongs to a graph's file, or None."""
    folder = graph.parent
    if graph.name in _SAVED_MODEL_GRAPHS:
        return open_checkpoint(folder) if holds_checkpoint(folder) else None
    if graph.suffix == ".meta":
        prefix = graph.with_suffix("")
        if any(file != graph and _is_part(file.name, prefix.name) for file in folder.iterdir()):
            return open_checkpoint(prefix)
    if not holds_checkpoint(folder):
        return None
    source = locate(folder)
    # Another step's weights must not stand in for those that were named.
    is_other_step = graph.suffix == ".meta" and source.graph_path() not in (graph, None)
    return None if is_other_step else open_checkpoint(source.path)


def _is_part(name: str, prefix: str) -> bool:
    return name in (prefix, f"{prefix}.index") or name.startswith(
        (f"{prefix}.data-", f"{prefix}-00000-of-")
    )


def _graph_files(folder: Path) -> list[str]:
    names = (file.name for file in folder.iterdir() if not file.name.startswith("."))
    return sorted((name for name in names if name.endswith(_GRAPH_SUFFIXES)), key=natural_key)


def _only_graph(folder: Path, subject: str) -> Path:
    names = _graph_files(folder)
    if len(names) == 1:
        return folder / names[0]
    if names:
        listed = ", ".join(names[-_MOST_LISTED:])
        raise CheckpointError(printable(f"{subject} several graphs. Give one of them: {listed}."))
    raise CheckpointError(
        printable(
            f"{subject} no .meta, graph.pbtxt or saved_model.pb, so the network is unknown. Copy "
            "that file too, or write the module by hand and use `load_tf_checkpoint`."
        )
    )
