"""`torchport translate`: a TensorFlow model as PyTorch source, with its weights."""

import argparse
import json
from typing import Any

from torchport_compat.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        help="a model directory, a checkpoint with its .meta, a SavedModel, a frozen graph, or a "
        "Keras model in an .h5 or .keras file",
    )
    add("-o", dest="folder", required=True, metavar="FOLDER", help="the folder to write")
    add("--input", action="append", metavar="TENSOR", help="an input tensor; repeat it, in order")
    add("--output", action="append", metavar="TENSOR", help="an output tensor; repeat it, in order")
    add(
        "--fix",
        action="append",
        default=[],
        metavar="TENSOR=VALUE",
        help="replace a tensor with a constant",
    )
    add("--signature", metavar="KEY", help="which signature of a SavedModel to translate")
    training = parser.add_mutually_exclusive_group()
    training.add_argument("--train-op", metavar="OP", help="the graph's training op")
    training.add_argument(
        "--no-training",
        dest="train_op",
        action="store_const",
        const=False,
        help="translate only the network",
    )
    add(
        "--loss",
        metavar="TENSOR",
        help="the tensor to report as the loss (default: the one that is minimized)",
    )
    add("--recipe", metavar="FILE", help="a SparseML recipe, so that pruning continues")
    add("--steps-per-epoch", type=int, metavar="N", help="the length of the recipe's epochs")
    add(
        "--allow-missing",
        action="store_true",
        help="write an empty function for each unsupported op, for you to fill in",
    )
    add("--no-check", action="store_true", help="skip the self-check of the layers")
    add("--force", action="store_true", help="write into a folder that is not empty")
    parser.epilog = (
        "Anything that you do not name is chosen from the graph. `torchport inspect --graph` "
        "shows the choices."
    )


def run(args: argparse.Namespace) -> None:
    fixed = dict(map(_fixed_value, args.fix))
    from torchport.translating import translate

    report = translate(
        args.path,
        args.folder,
        inputs=args.input,
        outputs=args.output,
        fixed=fixed,
        train_op=args.train_op,
        loss=args.loss,
        signature=args.signature,
        recipe=args.recipe,
        steps_per_epoch=args.steps_per_epoch,
        allow_missing=args.allow_missing,
        check=not args.no_check,
        overwrite=args.force,
        progress=True,
    )
    print(report)


def _fixed_value(text: str) -> tuple[str, Any]:
    tensor, _, value = (part.strip() for part in text.rpartition("="))
    for parse in (json.loads, float) if tensor else ():  # JSON has no ".5" or "1."
        try:
            return tensor, parse(value.lower())
        except (ValueError, RecursionError):
            continue
    raise ConfigError(
        f"Cannot read --fix {text[:80]!r}. Write a tensor and a number, true, false or a list, as "
        "in keep_prob=1 or 'size=[8, 8]'."
    )
