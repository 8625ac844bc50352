"""`torchport demo`: migrate the bundled run, and say how it went."""

import argparse
import shutil
import sys
from itertools import count
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

from torchport_compat.errors import ConfigError, TorchportError
from torchport_compat.figures import image_format
from torchport_compat.files import atomic_folder
from torchport_compat.paths import as_path, is_local
from torchport_compat.printing import table

if TYPE_CHECKING:
    from torchport.demo.migration import Outcome

_RECORDING = "recording.npz"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=as_path, help="a new folder to write into (default: torchport-demo)"
    )
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument(
        "--plot", type=as_path, metavar="IMAGE", help="draw both loss curves; needs torchport[plot]"
    )
    extent.add_argument(
        "--files-only",
        action="store_true",
        help="only copy the TensorFlow run, its TFRecords and a recording, for the tutorial",
    )


def run(args: argparse.Namespace) -> None:
    names = (Path("torchport-demo" + (f"-{n}" if n > 1 else "")) for n in count(1))
    folder = args.output or next(name for name in names if not name.exists())
    if not is_local(folder):
        raise ConfigError(f"The demo runs the source that it writes, so {folder} must be local.")
    if folder.exists():
        raise ConfigError(f"{folder} exists already. Choose a new folder.")
    if args.files_only:
        _copy_files(folder)
        return
    if args.plot:
        image_format(args.plot)
    print("Loading PyTorch and Lightning", file=sys.stderr)
    from torchport.demo.migration import TOLERANCE, migrate

    stages = count(1)
    try:
        outcome = migrate(folder, lambda text: print(f"[{next(stages)}/4] {text}", file=sys.stderr))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    print(_summary(outcome, folder))
    if args.plot:
        outcome.plot(args.plot)
        print(f"\nWrote {args.plot}")
    if not outcome.agrees:
        raise TorchportError(
            f"The port differs from TensorFlow by more than {TOLERANCE:g}. Please report this."
        )


def _copy_files(folder: Path) -> None:
    bundled = Path(__file__).parents[1] / "demo/data"  # importing its package would import torch
    with atomic_folder(folder) as partial:
        (partial / "tf_run").mkdir()
        for path in (*bundled.glob("tf_run/*"), *bundled.glob("*.tfrecord"), bundled / _RECORDING):
            shutil.copyfile(path, partial / path.relative_to(bundled))
    print(f"Wrote tf_run/, train.tfrecord, test.tfrecord and {_RECORDING} into {folder}.")


def _summary(outcome: "Outcome", folder: Path) -> str:
    from torchport.demo.migration import COMPARED_STEPS, TOLERANCE

    before, after, tensorflow = outcome.before, outcome.after, outcome.tensorflow
    losses = outcome.loss_differences
    differences = [
        (f"outputs on {len(tensorflow['logits'])} test images", f"{outcome.output_difference:.1e}"),
        (f"next {COMPARED_STEPS} losses, relative", f"{losses[:COMPARED_STEPS].max():.1e}"),
    ]
    close = next((n for n, d in enumerate(losses) if not d <= TOLERANCE), len(losses))
    parting = (
        f"\n  The losses stay within {TOLERANCE:.0e} for {close} of the {len(losses)} steps left."
    )
    progress = [
        ("", f"step {before.step}", f"step {after.step}"),
        *(
            (f"sparsity of {name}", f"{share:.1%}", f"{after.sparsity[name]:.1%}")
            for name, share in before.sparsity.items()
        ),
        ("test accuracy", f"{before.accuracy:.1%}", f"{after.accuracy:.1%}"),
        (
            "TensorFlow's test accuracy",
            f"{tensorflow['accuracy']:.1%}",
            f"{tensorflow['final_accuracy']:.1%}",
        ),
    ]
    files = [
        (f"{folder / 'run'}/", "TensorFlow's files, unchanged"),
        (str(folder / "port/model.py"), "the network, beside its weights"),
        (str(folder / "port/training.py"), "its loss, optimizer and recipe"),
        (f"{folder / 'training'}/", "the last checkpoint, and TensorBoard summaries"),
        (str(outcome.export.path), f"within {outcome.export.difference:.1e} of PyTorch"),
    ]
    sections = [
        outcome.translation.summary(),
        "Largest difference from TensorFlow 1.15\n" + indent(table(differences), "  ") + parting,
        "Training\n" + indent(table(progress, right=(1, 2)), "  "),
        "Files\n" + indent(table(files), "  "),
        "Data: UCI handwritten digits (E. Alpaydin and C. Kaynak, CC BY 4.0), from scikit-learn.",
    ]
    return "\n" + "\n\n".join(sections)
