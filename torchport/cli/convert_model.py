"""`torchport convert --model`: a checkpoint mapped onto the user's module."""

import argparse
from pathlib import Path

from torchport.cli.factory import build_model
from torchport.cli.mapping import add_mapping_options, mapping_options
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.checkpoint.damage import head
from torchport_compat.checks import optional_count
from torchport_compat.errors import ConfigError, printable
from torchport_compat.files import write_text
from torchport_compat.paths import as_path, with_ending


def configure(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("loading into your own module")
    add = group.add_argument
    add(
        "--model",
        metavar="FILE.py:FACTORY",
        help="a class or function that returns the nn.Module or LightningModule",
    )
    add(
        "--input-shape",
        action="append",
        metavar="N,H,W,C[:DTYPE]",
        help="the shape of an example input; repeat it for each argument of forward",
    )
    add(
        "--write-map",
        metavar="FILE",
        help="if loading fails, save a draft of a name map for you to correct",
    )
    add("--lenient", action="store_true", help="load the variables that match, and list the rest")
    add(
        "--steps-per-epoch",
        type=int,
        metavar="N",
        help="the length of an epoch, to work out which epoch to resume at",
    )
    add_mapping_options(parser)


def given_options(args: argparse.Namespace) -> list[str]:
    """Those of the options above that were used, since they mean nothing without `--model`."""
    parser = argparse.ArgumentParser()
    configure(parser)
    defaults = vars(parser.parse_args([])).items()
    return [f"--{key.replace('_', '-')}" for key, value in defaults if vars(args)[key] is not value]


def run(args: argparse.Namespace) -> None:
    output = as_path(args.output)
    _check_arguments(args, output)
    from torchport.cli.examples import make_example, parse_shape

    shapes = [parse_shape(text) for text in args.input_shape or ()]

    from torchport.convert import write_resumable, write_weights
    from torchport.migrate import MappingError
    from torchport.migrate.in_place import loading_in_place

    module = build_model(args.model)
    inputs = tuple(map(make_example, shapes)) or None
    options = mapping_options(args) | ({"strict": False} if args.lenient else {})
    try:
        with loading_in_place():  # the module is of no use after a failure
            if output.suffix == ".safetensors":
                report = write_weights(module, args.path, output, inputs, **options)
            else:
                steps = args.steps_per_epoch
                report = write_resumable(module, args.path, output, inputs, steps, **options)
    except MappingError as error:
        if not args.write_map:
            raise
        write_text(args.write_map, error.draft)
        raise ConfigError(f"{error}\n\nThe map is in {args.write_map}.") from error
    report.warnings = []  # they have been shown on standard error
    print(report)
    print(printable(f"Wrote {output}"))


def _check_arguments(args: argparse.Namespace, output: Path) -> None:
    """Find every fault that needs no torch, before importing it takes seconds."""
    if output.suffix not in (".ckpt", ".safetensors"):
        raise ConfigError(f"The output must end in .ckpt or .safetensors, and {output} does not.")
    if args.weights_only and output.suffix == ".ckpt":
        raise ConfigError("For the weights alone, give an output that ends in .safetensors.")
    if args.write_map and as_path(args.write_map).suffix not in (".yaml", ".yml"):
        raise ConfigError(f"--write-map must end in .yaml, and {args.write_map} does not.")
    optional_count("--steps-per-epoch", args.steps_per_epoch)
    open_checkpoint(args.path).close()
    is_foreign = output.suffix == ".ckpt" and head(output, 2) not in (b"", b"PK")
    if is_foreign or with_ending(output, ".index").exists():
        raise ConfigError(
            f"{output} is not a Lightning file and may be TensorFlow's checkpoint, which is never "
            "replaced. Choose another name."
        )
    for path in filter(None, (output, args.write_map)):
        if as_path(path).exists() and not args.force:
            raise ConfigError(f"{path} exists. Choose another name, or replace it with --force.")
