"""`torchport verify`: a module's outputs beside those that TensorFlow recorded."""

import argparse
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from typing import Any

from torchport.cli.factory import build_model
from torchport.cli.mapping import add_mapping_options, mapping_options
from torchport.cli.translated_folder import TranslatedFolder
from torchport_compat.errors import ConfigError, TorchportError, printable
from torchport_compat.figures import image_format
from torchport_compat.files import write_text
from torchport_compat.paths import as_path, model_path
from torchport_compat.printing import listed

_RECORDER = "record_outputs.py"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "path",
        nargs="?",
        help="a folder from `torchport translate`; or, with --model, a TensorFlow checkpoint or a "
        "converted .ckpt or .safetensors",
    )
    add(
        "recording",
        nargs="?",
        help="the recorder's .npz file (default: compare with the graph's translation)",
    )
    add("--model", metavar="FILE.py:FACTORY", help="a class or function that returns the module")
    add("--tolerance", type=float, default=1e-4, help="the largest error allowed (default: 1e-4)")
    add("--inputs", nargs="+", metavar="NAME", help="the recorded tensors that forward takes")
    add(
        "--outputs",
        nargs="+",
        metavar="NAME[=KEY]",
        help="the recorded tensors that forward returns, in order",
    )
    add(
        "--layers",
        nargs="+",
        metavar="NAME=SUBMODULE",
        help="the submodule that should produce each recorded tensor",
    )
    add(
        "--channels",
        choices=["first", "last"],
        help="the layout of the module's feature maps (default: try both)",
    )
    add(
        "--batch-statistics",
        action="store_true",
        help="make batch norms use the batch's statistics, as a training graph does",
    )
    add(
        "--allow-unused",
        nargs="+",
        default=[],
        metavar="PATH",
        help="parameters or submodules that are allowed to have no effect",
    )
    add("--plot", metavar="IMAGE", help="draw both loss curves; needs torchport[plot]")
    add_mapping_options(parser)
    add(
        "--recorder",
        nargs="?",
        const=_RECORDER,
        metavar="FILE.py",
        help=f"only write the script that makes a recording in TensorFlow (default: {_RECORDER})",
    )


def run(args: argparse.Namespace) -> None:
    if args.recorder:
        _write_recorder(as_path(args.recorder))
        return
    port = TranslatedFolder.find(model_path(args.path)) if args.path and not args.model else None
    if not ((port and args.recording) or (args.path and args.model)):
        raise ConfigError(
            "Run `torchport verify FOLDER RECORDING.npz` on a translation, or `torchport verify "
            "CHECKPOINT RECORDING.npz --model file.py:factory`. To make the recording, get the "
            "script with `torchport verify --recorder`."
        )
    outputs = args.outputs
    if outputs and any("=" in text for text in outputs):
        outputs = _pairs(outputs, "--outputs")
    layers = _pairs(args.layers or [], "--layers")
    channels_first = args.channels and args.channels == "first"
    if args.plot:
        image_format(args.plot)

    from torchport.migrate.verification import recorded_arguments, verify
    from torchport.migrate.verification.recording import read_arrays, read_training
    from torchport.migrate.verification.reference import holds_graph, record_graph
    from torchport.runtime import StepModule
    from torchport.runtime.weights import holds_torch_weights, load_weights

    if not (args.recording or holds_graph(args.path)):
        raise ConfigError(f"{args.path} has no graph to compare with. Give a RECORDING.npz too.")
    recording = args.recording or args.path
    options = mapping_options(args)
    if holds_graph(recording):  # it is translated once, and the load need not compare with it too
        recording = record_graph(recording, args.inputs, outputs and list(outputs))
        options |= {} if port or holds_torch_weights(args.path) else {"compare": False}
    else:
        recording = read_arrays(recording)
    trains = isinstance(recording, dict) and read_training(recording) is not None
    if port:
        args.path, args.model = port.files(training=trains and port.has_training)
    module = build_model(args.model)
    trains = trains and isinstance(module, StepModule)
    if args.plot and not trains:
        raise ConfigError(
            "--plot draws losses, so it needs a recording made with --train-op and --loss, and a "
            "module that trains, such as a translation with a training.py."
        )
    examples = recorded_arguments(module, recording, args.inputs, channels_first, outputs)
    load_weights(module, args.path, examples, optimizers=trains, **options)
    report = verify(
        module,
        recording,
        tolerance=args.tolerance,
        inputs=args.inputs,
        outputs=outputs,
        layers=layers,
        channels_first=channels_first,
        batch_statistics=args.batch_statistics,
        allow_unused=args.allow_unused,
        train_step=_train_step(module) if trains else None,
    )
    print(report)
    if args.plot:
        report.plot(args.plot)
        print(printable(f"Wrote {args.plot}"))
    if first := report.first_divergence:
        raise TorchportError(f"The module differs from {report.reference}, first at {first.name}.")
    if report.unused:
        raise TorchportError(f"The recording does not exercise {listed(report.unused)}.")


def _train_step(module: Any) -> Callable[..., Any]:
    """One step by the engine itself, so that the module's own hooks and callbacks take part."""
    from torchport.estimator import Estimator

    estimator = Estimator(module)
    return lambda *batch: estimator.train([batch], steps=1).module.last_loss


def _pairs(texts: list[str], option: str) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text]:
        raise ConfigError(f"Write each of {option} as NAME=VALUE, not {wrong[0]!r}.")
    return dict(text.rsplit("=", 1) for text in texts)


def _write_recorder(path: Path) -> None:
    # Read as data, because importing its package would import torch.
    script = files("torchport").joinpath("migrate", _RECORDER).read_text(encoding="utf-8")
    if path.suffix != ".py":
        raise ConfigError(f"The recorder is a script, so its name must end in .py, not {path}.")
    if path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") != script.encode():
        raise ConfigError(f"{path} exists and holds something else. Choose another name.")
    write_text(path, script)
    print(printable(f"Wrote {path}. Run it where TensorFlow is installed: python {path} --help"))
