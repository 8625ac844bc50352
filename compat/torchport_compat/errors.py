"""The errors that users are meant to read, and helpers for wording them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

__all__ = ["CheckpointError", "ConfigError", "TorchportError", "TorchportWarning"]


class TorchportError(Exception):
    """A fault in the input or the setup. The message names the cause and the remedy."""


class CheckpointError(TorchportError):
    """A checkpoint is missing, damaged or of a kind that cannot be read."""


class ConfigError(TorchportError, ValueError):
    """An argument or a configuration file holds something that cannot be used."""


class StoreError(TorchportError):
    """A disk or a bucket failed to give or to take a file."""


class TorchportWarning(UserWarning):
    """The work goes on, but its result may not be what the user expects."""


@contextmanager
def readable(path: object) -> Iterator[None]:
    """Turn the system's errors into one that names `path`."""
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot read {path}: {error.strerror or error}. Check the path and its permissions."
        ) from error


def printable(text: str, *, keep_lines: bool = False) -> str:
    """Escape control characters, so that text from a file cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(
        char if char.isprintable() or (keep_lines and char == "\n") else ascii(char)[1:-1]
        for char in text
    )


def suggest(name: object, choices: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest choice, or nothing if none is close."""
    close = get_close_matches(str(name), list(choices), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
