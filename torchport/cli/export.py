"""`torchport export`: a checkpoint and its module as a checked ONNX file."""

import argparse
from typing import Any

from torchport.cli.examples import make_example, parse_shape, read_examples
from torchport.cli.factory import RUN_RECORD, build_model, resolve
from torchport.cli.mapping import add_mapping_options, mapping_options
from torchport.cli.translated_folder import TranslatedFolder
from torchport_compat.errors import ConfigError, printable
from torchport_compat.paths import as_path, model_path, with_ending


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        help="a folder from `torchport translate` or `torchport fit`; or, with --model, a "
        "checkpoint or a .safetensors file",
    )
    add("-o", "--output", required=True, help="the .onnx file to write")
    add("--force", action="store_true", help="replace the output if it exists")
    add(
        "--model",
        metavar="FILE.py:FACTORY",
        help="a class or function that returns the module or Estimator",
    )
    add(
        "-c",
        "--config",
        type=as_path,
        help="a `torchport fit` configuration to build the model from, instead of --model",
    )

    add = parser.add_argument_group(
        "example inputs (default: example_input_array, or the shapes that the folder records)"
    ).add_argument
    add(
        "--input-shape",
        action="append",
        default=[],
        metavar="[NAME=]N,C,H,W[:DTYPE]",
        help="an input's shape; repeat it for each argument of forward or each key of its "
        "dictionary",
    )
    add(
        "--inputs",
        metavar="FILE.npz",
        help="a file of real examples, matched to the inputs by name or by order",
    )

    add = parser.add_argument_group("the ONNX model").add_argument
    add(
        "--dynamic-axes",
        action="append",
        default=[],
        metavar="INPUT=AXIS[:NAME],...",
        help="axes besides the batch that may have any size, as in x=1:time or image=2,3",
    )
    add("--fixed-batch", action="store_true", help="fix the batch size at the example's")
    add(
        "--channels-last",
        nargs="*",
        metavar="NAME",
        help="use TensorFlow's layout for these inputs and outputs; without names, for all images",
    )
    add("--input-names", nargs="+", metavar="NAME", help="a new name for each input")
    add("--output-names", nargs="+", metavar="NAME", help="a new name for each output")
    add("--opset", type=int, metavar="N", help="the ONNX opset, from 11 to 23 (default: 18)")
    add(
        "--tolerance",
        type=float,
        metavar="X",
        help="the largest difference from torch that the check allows (default: 1e-4)",
    )

    add_mapping_options(parser)


def run(args: argparse.Namespace) -> None:
    port = _check_arguments(args)
    options = _without_none(
        dynamic_axes=dict(map(_parse_axes, args.dynamic_axes)),
        dynamic_batch=not args.fixed_batch,
        channels_last=None if args.channels_last is None else args.channels_last or True,
        input_names=args.input_names,
        output_names=args.output_names,
        opset=args.opset,
        tolerance=args.tolerance,
        overwrite=args.force,
    )
    mapping = mapping_options(args)
    examples = _examples(args)
    if port:
        from torchport.export.arguments import positional_examples

        args.path, factory = port.files()
        network = build_model(factory)
        if isinstance(examples, dict) and not any(name in examples for name, *_ in port.inputs):
            examples = tuple(examples.values())  # they may have TensorFlow's names
        examples = positional_examples(network, examples or port.example_inputs(network))
        options["dynamic_axes"] = options["dynamic_axes"] or port.free_axes(args.input_names)
        options["dynamic_batch"] &= port.takes_any_batch(network, examples)
        report = _export(network, args, examples, mapping, options)
    elif args.model:
        report = _export(resolve(args.model), args, examples, mapping, options)
    else:
        from torchport.cli.saved_run import SavedRun, configured_module

        saved = SavedRun.find(model_path(args.path))
        with configured_module(args.config, saved) as module:
            if examples is None and module.example_input_array is None and saved:
                examples = saved.example_inputs()
            report = _export(module, args, examples, mapping, options)
    print(printable(str(report), keep_lines=True))


def _export(
    source: Any,
    args: argparse.Namespace,
    examples: Any,
    mapping: dict[str, Any],
    options: dict[str, Any],
) -> object:
    from torch import nn

    from torchport.export import export_onnx
    from torchport.export.arguments import positional_examples
    from torchport.runtime import StepModule
    from torchport.runtime.weights import load_weights

    if callable(source) and not isinstance(source, nn.Module):
        source = source()
    if isinstance(source, nn.Module):
        if examples is None:
            examples = getattr(source, "example_input_array", None)
        if examples is None:
            raise ConfigError("Give the shape of an example input, as in --input-shape 1,3,28,28.")
        examples = positional_examples(source, examples)
        step = load_weights(source, args.path, examples, **mapping)
        if isinstance(source, StepModule):  # a front end says what its network gets of the features
            examples = source.example_inputs(source.batch_of(examples))
        return export_onnx(source, args.output, examples, step=step, **options)
    if not hasattr(source, "export"):
        raise ConfigError(
            f"{args.model} gave a {type(source).__name__}, not an nn.Module or an Estimator."
        )
    if examples is None or mapping:
        raise ConfigError(
            "An Estimator needs --input-shape or --inputs, and takes none of the options for "
            "matching a TensorFlow checkpoint."
        )
    return source.export(args.output, examples, checkpoint_path=args.path, **options)


def _check_arguments(args: argparse.Namespace) -> TranslatedFolder | None:
    """Find every fault that needs no torch, before importing it takes seconds.

    Returns:
        The translation at the path, if nothing else says what the module is.
    """
    output, path = as_path(args.output), model_path(args.path)
    if output.suffix != ".onnx":
        raise ConfigError(f"The output must end in .onnx, and {output} does not.")
    if output.exists() and not args.force:
        raise ConfigError(f"{output} exists. Choose another name, or replace it with --force.")
    if not path.exists() and not with_ending(path, ".index").exists():
        from torchport_compat import open_checkpoint

        open_checkpoint(path).close()  # it knows the other forms of a prefix, and what to suggest
    is_saved_run = ((path if path.is_dir() else path.parent) / RUN_RECORD).exists()
    has_module = args.model or args.config or is_saved_run
    port = None if has_module else TranslatedFolder.find(path)
    if (args.model and args.config) or not (has_module or port):
        raise ConfigError(
            "A checkpoint holds weights but no code. Name the module with either "
            "--model file.py:factory or --config, the file given to `torchport fit`. If it is "
            "TensorFlow's, you can instead export the folder that `torchport translate` writes."
        )
    if args.inputs and args.input_shape:
        raise ConfigError("Give either --input-shape or --inputs, not both.")
    return port


def _examples(args: argparse.Namespace) -> Any:
    """A tuple of examples, a dictionary if they have names, or None."""
    if args.inputs:
        arrays = read_examples(args.inputs)
        return tuple(arrays.values()) if "arr_0" in arrays else arrays
    shapes = [parse_shape(text) for text in args.input_shape]
    names = {shape.name for shape in shapes}
    if not any(names):
        return tuple(map(make_example, shapes)) or None
    if "" in names or len(names) < len(shapes):
        raise ConfigError("Give every --input-shape a different name, or none of them a name.")
    return {shape.name: make_example(shape) for shape in shapes}


def _parse_axes(text: str) -> tuple[str, dict[int, str]]:
    name, _, listed = text.rpartition("=")
    axes = [axis.partition(":") for axis in listed.split(",")]
    if not name or not all(number.removeprefix("-").isdecimal() for number, _, _ in axes):
        raise ConfigError(f"--dynamic-axes takes x=1, x=1:time or image=2,3, not {text!r}.")
    return name, {int(number): label for number, _, label in axes}


def _without_none(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
