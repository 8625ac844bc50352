"""The text file called `checkpoint`, in which TensorFlow names a run's newest checkpoint."""

import re
from pathlib import Path

from torchport_compat.errors import ConfigError
from torchport_compat.files import read_text

STATE_FILE = "checkpoint"

_LATEST = re.compile(r"""^\s*model_checkpoint_path\s*:\s*(["'])(.+)\1""", re.MULTILINE)
_ESCAPE = re.compile(rb"""\\([0-3][0-7]{2}|[\\'"])""")


def read_latest(file: Path) -> str | None:
    """The path that a state file names, or None if `file` is no state file."""
    try:
        found = _LATEST.search(read_text(file))
    except ConfigError:
        return None
    return _ESCAPE.sub(_unescape, found[2].encode()).decode(errors="replace") if found else None


def local_paths(named: str, folder: Path) -> list[Path]:
    """Where in `folder` a named path may lie, wherever and on whatever system it was written."""
    parts = [part for part in re.split(r"[/\\]", named) if part not in ("", ".")]
    tails = [parts[start:] for start in reversed(range(len(parts)))][:8]
    if not re.match(r"[/\\]|[A-Za-z]+:", named):
        tails.insert(0, parts)  # as written, a relative path starts from the state file
    return [folder.joinpath(*tail) for tail in tails if tail and ".." not in tail]


def _unescape(match: re.Match[bytes]) -> bytes:
    return bytes([int(match[1], 8)]) if len(match[1]) == 3 else match[1]
