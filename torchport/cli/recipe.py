"""`torchport recipe convert` and `torchport recipe show`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from torchport.recipes import Recipe, Schedule, load_recipe, timeline
from torchport_compat.documents import parse_yaml
from torchport_compat.errors import ConfigError, printable
from torchport_compat.paths import as_path
from torchport_compat.recipes.quantization import Quantization


def configure(parser: argparse.ArgumentParser) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument(
        "recipe", type=as_path, help="a SparseML (YAML or Markdown) or native recipe"
    )
    shared.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="override one of the recipe's variables; may be repeated",
    )
    shared.add_argument(
        "--side",
        choices=["tensorflow", "pytorch"],
        help="which of SparseML's implementations the recipe was written for (default: inferred)",
    )
    shared.add_argument(
        "--skip-unsupported", action="store_true", help="leave out unsupported modifiers"
    )
    shared.add_argument(
        "--quantization-form",
        choices=["legacy", "scheme"],
        help="how to read a QuantizationModifier whose keys fit both forms (default: legacy)",
    )
    shared.add_argument("--force", action="store_true", help="replace an existing output file")
    actions = parser.add_subparsers(required=True, metavar="ACTION")

    convert = actions.add_parser(
        "convert", parents=[shared], help="write the recipe in torchport's own format"
    )
    convert.set_defaults(action=_convert)
    convert.add_argument(
        "-o", "--output", type=as_path, help="the file to write (default: standard output)"
    )
    convert.add_argument(
        "--model",
        metavar="FILE.py:FACTORY",
        help="replace names and patterns with this module's parameter names",
    )
    convert.add_argument(
        "--checkpoint",
        type=as_path,
        help="the TensorFlow run whose names the recipe uses (default: the recipe's folder)",
    )
    convert.add_argument("--map", type=as_path, help="a name map, as for `torchport convert`")

    show = actions.add_parser(
        "show", parents=[shared], help="print the learning rate and the sparsity for each epoch"
    )
    show.set_defaults(action=_show)
    show.add_argument(
        "--steps-per-epoch",
        type=int,
        default=100,
        metavar="N",
        help="the length of an epoch (default: 100)",
    )
    show.add_argument(
        "--plot",
        type=as_path,
        nargs="?",
        const=Path("recipe.png"),
        metavar="FILE",
        help="also draw the schedule into this file (default: recipe.png); needs torchport[plot]",
    )


def run(args: argparse.Namespace) -> None:
    recipe = load_recipe(
        args.recipe,
        variables=dict(map(_variable, args.set)),
        side=args.side,
        skip_unsupported=args.skip_unsupported,
        quantization_form=args.quantization_form,
    )
    args.action(recipe, args)


def _convert(recipe: Recipe, args: argparse.Namespace) -> None:
    if args.model:
        from torchport.cli.factory import build_model
        from torchport.recipes.renaming import rename_for_model

        recipe = rename_for_model(
            recipe, build_model(args.model), args.checkpoint, name_map=args.map
        )
    elif args.checkpoint or args.map:
        raise ConfigError(
            "--checkpoint and --map need --model, since they map names to its parameters."
        )
    if args.output is None:
        print(_describe(recipe), file=sys.stderr)
        print(recipe.to_yaml(), end="")
        return
    if args.output.resolve() == args.recipe.resolve():
        raise ConfigError(f"{args.output} is the recipe itself. Choose another name.")
    recipe.save(args.output, overwrite=args.force)
    print(f"{_describe(recipe)}\nWrote {printable(str(args.output))}")


def _show(recipe: Recipe, args: argparse.Namespace) -> None:
    schedule = Schedule(recipe, args.steps_per_epoch)
    table = timeline.format_table(schedule)
    if args.plot:
        timeline.plot(schedule, args.plot, overwrite=args.force)
    print(f"{_describe(recipe)}\nWith {schedule.steps_per_epoch} steps per epoch:\n\n{table}")
    if args.plot:
        print(f"\nWrote {printable(str(args.plot))}")


def _describe(recipe: Recipe) -> str:
    count = len(recipe.modifiers)
    side = {"tensorflow": "TensorFlow", "pytorch": "PyTorch"}[recipe.side]
    summary = (
        f"{recipe.source}: {count} modifier{'' if count == 1 else 's'}, "
        f"for SparseML's {side} side ({recipe.side_reason})."
    )
    forms = [f"{timeline.describe_form(each)}." for each in recipe.of_type(Quantization)]
    return "\n".join(map(printable, [summary, *forms]))


def _variable(assignment: str) -> tuple[str, Any]:
    name, equals, value = assignment.partition("=")
    if not equals:
        raise ConfigError(f"--set takes NAME=VALUE, as in --set num_epochs=20, not {assignment!r}.")
    return name.strip(), parse_yaml(value, f"--set {name}")
