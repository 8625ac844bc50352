"""Running a recorder under earlier releases of Keras, installed beside the current one."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from _archive import pack


def run_under(version, script, *arguments):
    """Run a script in a process that imports this version of Keras, or the installed one."""
    environment = dict(os.environ, TF_CPP_MIN_LOG_LEVEL="3", TF_ENABLE_ONEDNN_OPTS="0")
    if version:
        folder = Path(sys.prefix, f"keras-{version}")
        if not folder.exists():
            install = ["install", "--quiet", "--no-deps", "--target", str(folder)]
            subprocess.run([sys.executable, "-m", "pip", *install, f"keras=={version}"], check=True)
        environment["PYTHONPATH"] = str(folder)
    subprocess.run([sys.executable, str(script), *map(str, arguments)], env=environment, check=True)


def record_models(archive, runs, script="_keras_recording.py"):
    """Each run is a version to install, a package, a label, and the formats to save in."""
    with tempfile.TemporaryDirectory() as folder:
        for version, package, *rest in runs:
            run_under(version, Path(__file__).with_name(script), package, folder, *rest)
        pack(Path(folder), f"../translation/{archive}")
