"""`torchport convert`: a checkpoint's tensors as they are, or mapped onto a model."""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torchport.cli import convert_model
from torchport_compat.checkpoint import Checkpoint, open_checkpoint
from torchport_compat.checkpoint.roles import Kind, classify
from torchport_compat.checkpoint.safetensors_file import can_store, write_safetensors
from torchport_compat.errors import ConfigError, printable
from torchport_compat.paths import as_path
from torchport_compat.printing import byte_size, counted, listed

_MOST_NAMED = 5


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a model directory, checkpoint, SavedModel or Keras file")
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        help="the .safetensors file to write; with --model it can also be a .ckpt file",
    )
    parser.add_argument("--force", action="store_true", help="replace the output if it exists")
    parser.add_argument(
        "--weights-only",
        action="store_true",
        help="leave out optimizer slots, moving averages, masks and counters",
    )
    convert_model.configure(parser)


def run(args: argparse.Namespace) -> None:
    if args.model:
        convert_model.run(args)
    elif options := convert_model.given_options(args):
        raise ConfigError(f"{', '.join(options)} can only be used with --model file.py:factory.")
    else:
        _write_as_stored(args)


def _write_as_stored(args: argparse.Namespace) -> None:
    output = as_path(args.output)
    if output.suffix != ".safetensors":
        raise ConfigError(
            f"Without --model the output must end in .safetensors, and {output} does not. "
            "For a Lightning .ckpt, add --model file.py:factory."
        )
    with open_checkpoint(args.path) as checkpoint:
        if output.resolve() == checkpoint.path.resolve():
            raise ConfigError(f"{output} is the checkpoint itself. Choose another name.")
        names, left_out = _select(checkpoint, args.weights_only)
        size = sum(checkpoint.info(name).nbytes for name in names)
        with _progress_bar(size) as advance:
            write_safetensors(checkpoint, names, output, overwrite=args.force, on_progress=advance)
    print(printable(f"Wrote {counted(len(names), 'tensor')} ({byte_size(size)}) to {output}"))
    for reason, skipped in left_out.items():
        shown = listed(skipped, _MOST_NAMED)
        print(printable(f"Left out {counted(len(skipped), 'tensor')} ({reason}): {shown}"))
    if Kind.MASK in left_out:
        print("The weights are as stored, with no mask applied. --model applies the masks.")


def _select(checkpoint: Checkpoint, weights_only: bool) -> tuple[list[str], dict[str, list[str]]]:
    """The names to write, and the others under the reason for leaving each out."""
    roles = classify(checkpoint) if weights_only else {}
    names, left_out = [], defaultdict[str, list[str]](list)
    for name in checkpoint:
        if not can_store(checkpoint, name):
            left_out[f"{checkpoint.info(name).dtype} that safetensors cannot hold"].append(name)
        elif weights_only and roles[name].kind is not Kind.WEIGHT:
            left_out[roles[name].kind].append(name)
        else:
            names.append(name)
    return names, left_out


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None] | None]:
    """On a terminal, yield the function that moves a bar on by some bytes."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(True), progress.TimeRemainingColumn()
    with progress.Progress(*columns, console=Console(stderr=True)) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
