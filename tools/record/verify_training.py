"""Run the shipped recorder on steps of training, past an unknown op. Run with TensorFlow 1.15."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

ROOT = Path(__file__).resolve().parents[2]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        with tarfile.open(ROOT / "tests/fixtures/migration/layers.tar.xz") as archive:
            archive.extractall(scratch)
        run = Path(scratch, "regularized")
        meta = MetaGraphDef.FromString((run / "model.meta").read_bytes())
        meta.graph_def.node.add(name="logged", op="CustomLogger", input=["y"])
        (run / "model.meta").write_bytes(meta.SerializeToString())
        (run / "checkpoint").unlink()
        options = (
            "--outputs y --loss loss --train-op train --steps 8 --shape x=4,4 --range labels=0,3"
        )
        recorder, output = (
            ROOT / "torchport/migrate/record_outputs.py",
            ROOT / "tests/fixtures/verify/training.npz",
        )
        subprocess.check_call(
            [sys.executable, recorder, run, *options.split(), "--force", "-o", output]
        )


if __name__ == "__main__":
    main()
