"""Translate five of `keras.applications` with random weights, and compare them with Keras.

    python tools/check_keras_applications.py [--keep FOLDER] [NAME...]

It needs the environment that `tools/environment.sh tf2` builds.
"""

import argparse
import ast
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from bench.harness import PEERS, TF2_PYTHON

import torchport

NAMES = ("ResNet50", "MobileNetV2", "EfficientNetB0", "InceptionV3", "DenseNet121")
MOST_CLASSES, MOST_LINES = 12, 400


def check(file: Path) -> bool:
    """Print how one saved model came out, and return whether that is good enough."""
    port = file.with_suffix(f".{file.suffix[1:]}-port")
    report = torchport.translate(file, port, overwrite=True)
    source, recorded = (port / "model.py").read_text(), np.load(f"{file}.npz")
    with torch.no_grad():
        outputs = runpy.run_path(str(port / "model.py"))["load"]()(torch.tensor(recorded["x"]))
    error = np.abs(outputs.numpy() - recorded["y"]).max() / max(1, np.abs(recorded["y"]).max())
    # Outputs that hardly depend on the input would pass whatever the first layers did.
    spread = np.abs(recorded["y"][0] - recorded["y"][1]).max()
    classes = sum(isinstance(node, ast.ClassDef) for node in ast.parse(source).body)
    lines = source.count("\n")
    print(f"{file.name}: within {error:.0e}, {classes} classes, {lines} lines", flush=True)
    is_short = classes <= MOST_CLASSES and lines <= MOST_LINES
    return bool(error <= 1e-4 < spread / 100 and is_short and not report.warnings)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--keep", type=Path, help="a folder for the models and their ports")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        files = [folder / f"{name}{suffix}" for name in args.names for suffix in (".keras", ".h5")]
        if absent := [file for file in files if not Path(f"{file}.npz").exists()]:
            subprocess.run([TF2_PYTHON, PEERS / "save_applications.py", *absent], check=True)
        return int(sum(not check(file) for file in files) > 0)


if __name__ == "__main__":
    sys.exit(main())
