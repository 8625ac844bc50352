"""`torchport verify`: a module's outputs beside those that TensorFlow recorded."""

import argparse
from importlib.resources import files
from pathlib import Path

from torchport.cli.factory import build_model
from torchport.cli.mapping import add_mapping_options, mapping_options
from torchport_compat.errors import ConfigError, TorchportError, printable
from torchport_compat.files import write_text
from torchport_compat.paths import as_path

_RECORDER = "record_outputs.py"


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("path", nargs="?", help="a TensorFlow checkpoint, or a converted .ckpt or .safetensors")
    add("recording", nargs="?", help="the .npz file that the recorder wrote")
    add("--model", metavar="FILE.py:FACTORY", help="makes the nn.Module")
    add("--tolerance", type=float, default=1e-4, help="the largest error (default: 1e-4)")
    add("--inputs", nargs="+", metavar="NAME", help="the recorded tensors that forward takes")
    add("--outputs", nargs="+", metavar="NAME[=KEY]", help="those that it returns, in order")
    add("--layers", nargs="+", metavar="NAME=SUBMODULE", help="pairs of intermediate tensors")
    add("--channels", choices=["first", "last"], help="of the module's maps (default: try both)")
    add("--batch-statistics", action="store_true", help="for a graph that was built for training")
    add_mapping_options(parser)
    add(
        "--recorder",
        nargs="?",
        const=_RECORDER,
        metavar="FILE.py",
        help=f"only write the script that records in TensorFlow (default: {_RECORDER})",
    )


def run(args: argparse.Namespace) -> None:
    if args.recorder:
        _write_recorder(as_path(args.recorder))
        return
    if not (args.path and args.recording and args.model):
        raise ConfigError(
            "Run `torchport verify CHECKPOINT RECORDING.npz --model file.py:factory`. To make the "
            "recording, get the script with `torchport verify --recorder`."
        )
    outputs = args.outputs
    if outputs and any("=" in text for text in outputs):
        outputs = _pairs(outputs, "--outputs")
    layers = _pairs(args.layers or [], "--layers")
    channels_first = args.channels and args.channels == "first"

    from torchport.migrate.verification import recorded_arguments, verify
    from torchport.runtime.weights import load_weights

    module = build_model(args.model)
    examples = recorded_arguments(module, args.recording, args.inputs, channels_first)
    load_weights(module, args.path, examples, **mapping_options(args))
    report = verify(
        module,
        args.recording,
        tolerance=args.tolerance,
        inputs=args.inputs,
        outputs=outputs,
        layers=layers,
        channels_first=channels_first,
        batch_statistics=args.batch_statistics,
    )
    print(report)
    if first := report.first_divergence:
        raise TorchportError(f"The module differs from TensorFlow, first at {first.name}.")


def _pairs(texts: list[str], option: str) -> dict[str, str]:
    if wrong := [text for text in texts if "=" not in text]:
        raise ConfigError(f"Write each of {option} as NAME=PARTNER, not {wrong[0]!r}.")
    return dict(text.rsplit("=", 1) for text in texts)


def _write_recorder(path: Path) -> None:
    # Read as data, because importing its package would import torch.
    script = files("torchport").joinpath("migrate", _RECORDER).read_text(encoding="utf-8")
    if path.suffix != ".py":
        raise ConfigError(f"The recorder is a script, so its name must end in .py, not {path}.")
    if path.is_file() and path.read_bytes().replace(b"\r\n", b"\n") != script.encode():
        raise ConfigError(f"{path} exists and holds something else. Choose another name.")
    write_text(path, script)
    print(printable(f"Wrote {path}. Beside TensorFlow, run: python {path} --help"))
