"""Write what the tutorial needs beside the demo's run: its data as TFRecords, and a recording.

The recorder's command is the one that docs/tutorial.md shows.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

ROOT = Path(__file__).resolve().parents[2]
DATA = ROOT / "torchport/demo/data"
TRAIN_ROWS, BATCH, STEPS = 1500, 10, 20


def write_records(path, images, labels):
    with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
        for image, label in zip(images, labels):
            example = tf.train.Example()
            example.features.feature["image"].float_list.value.extend(image.ravel())
            example.features.feature["label"].int64_list.value.append(label)
            writer.write(example.SerializeToString(deterministic=True))


def record(images, labels):
    with tempfile.TemporaryDirectory() as folder:
        batches = Path(folder, "batches.npz")
        one_hot = np.eye(10, dtype=np.float32)[labels]
        np.savez(batches, **{"IteratorGetNext": images[..., None], "IteratorGetNext:1": one_hot})
        options = f"""
            --inputs IteratorGetNext --outputs net/logits/BiasAdd
            --train-op train/Momentum --loss loss/loss --steps {STEPS} --batch-size {BATCH}
            -o recording.npz --force
        """
        recorder = ROOT / "torchport/migrate/record_outputs.py"
        command = [sys.executable, recorder, "tf_run", "--data", batches, *options.split()]
        subprocess.run(command, cwd=DATA, check=True)


if __name__ == "__main__":
    digits = load_digits()
    x, y = (digits.images / 16).astype(np.float32), digits.target
    write_records(DATA / "train.tfrecord", x[:TRAIN_ROWS], y[:TRAIN_ROWS])
    write_records(DATA / "test.tfrecord", x[TRAIN_ROWS:], y[TRAIN_ROWS:])
    record(x[:TRAIN_ROWS], y[:TRAIN_ROWS])
