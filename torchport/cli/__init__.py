"""The `torchport` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import atexit
import gc
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from torchport import __version__
from torchport_compat.errors import TorchportError, printable
from torchport_compat.signals import leaving_cleanly

__all__ = ["main"]

_COMMANDS = {
    "demo": "translate a bundled TensorFlow run, finish its training and export it",
    "translate": "write a TensorFlow model and its training as PyTorch source",
    "inspect": "list what a checkpoint, a graph or a TFRecord file contains",
    "convert": "write a TensorFlow checkpoint as .safetensors or a Lightning .ckpt",
    "verify": "compare a module's outputs and losses with TensorFlow's",
    "fit": "train a module from a YAML configuration",
    "export": "write a model as ONNX",
    "recipe": "convert or show a SparseML recipe",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one `torchport` command. Set TORCHPORT_DEBUG=1 to see tracebacks.

    Args:
        argv: The arguments after the program's name. By default, those of this process.

    Returns:
        The exit status.

    Example:
        >>> main(["demo", "--files-only", "-o", "digits"])
        Wrote tf_run/, train.tfrecord, test.tfrecord and recording.npz into digits.
        0
    """
    try:
        with warnings.catch_warnings(), leaving_cleanly():
            warnings.showwarning = _show_warning
            if argv is None and sys.argv[1:2] == ["translate"]:
                _collect_rarely()
            return _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader left, as `head` does. Python would complain again while flushing at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if os.environ.get("TORCHPORT_DEBUG"):
            raise
        print(f"error: {printable(_describe(error), keep_lines=True)}", file=sys.stderr)
        return 1


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="torchport",
        description="Move a TensorFlow training run to PyTorch, and continue it there.",
    )
    parser.add_argument("--version", action="version", version=f"torchport {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        if argv[:1] == [name]:  # only the chosen command pays for its imports
            command = import_module(f"torchport.cli.{name}")
            command.configure(subparser)
    args, rest = parser.parse_known_args(argv)
    if hasattr(args, "overrides"):  # the command has a parser of its own for these
        args.overrides = rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return command.run(args) or 0


def _collect_rarely() -> None:
    """For a process of our own. Searching torch's objects for cycles is a third of a short run."""
    gc.set_threshold(500_000, 5)
    atexit.register(gc.freeze)


def _describe(error: Exception) -> str:
    if isinstance(error, TorchportError):
        return str(error)
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return f"{type(error).__name__}: {error} (TORCHPORT_DEBUG=1 shows the traceback)"


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message), keep_lines=True)}", file=sys.stderr)
