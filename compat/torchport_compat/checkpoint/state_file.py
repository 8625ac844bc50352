"""The text file called `checkpoint`, in which TensorFlow names a run's newest checkpoint."""

import re
from contextlib import suppress
from pathlib import Path

from torchport_compat.errors import ConfigError
from torchport_compat.files import read_text

STATE_FILE = "checkpoint"

# TensorFlow's own escapes, or else a bare backslash, as in a Windows path that was typed in.
_BACKSLASH = re.compile(r"""(\\[0-3][0-7]{2}|\\[\\'"])|\\""")


def read_latest(file: Path) -> str | None:
    """The path that a state file names, or None if `file` is no state file."""
    from google.protobuf import text_format

    from torchport_compat.checkpoint.protos import CheckpointState

    try:
        lines = read_text(file).splitlines()
    except ConfigError:
        return None
    # Line by line, so that a fault in the list of older checkpoints does not hide the newest.
    for line in (line for line in lines if "model_checkpoint_path" in line):
        state = CheckpointState()
        with suppress(text_format.ParseError):
            text_format.Merge(_BACKSLASH.sub(lambda found: found[1] or r"\\", line), state)
        if state.model_checkpoint_path:
            return str(state.model_checkpoint_path, errors="replace")
    return None


def local_paths(named: str, folder: Path) -> list[Path]:
    """Where in `folder` a named path may lie, wherever and on whatever system it was written."""
    parts = [part for part in re.split(r"[/\\]", named) if part not in ("", ".")]
    tails = [parts[start:] for start in reversed(range(len(parts)))][:8]
    if not re.match(r"[/\\]|[A-Za-z]+:", named):
        tails.insert(0, parts)  # as written, a relative path starts from the state file
    return [folder.joinpath(*tail) for tail in tails if tail and ".." not in tail]
