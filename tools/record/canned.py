"""Record feature columns and canned estimators: python canned.py [ESTIMATOR ...]

Writes tests/fixtures/canned/runs.tar.xz. For each estimator it holds a model directory at step 5,
with its metrics and predictions there and its next ten losses. `columns.npz` has the outputs and
tables of input layers, and `specs.json` each column's name and parsing spec.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import _canned_cases as cases
import numpy as np
import tensorflow as tf
from _archive import pack

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures/canned"
LIBRARY = SimpleNamespace(
    feature_column=tf.feature_column,
    int64=tf.int64,
    tanh=tf.tanh,
    partitioner=partial(tf.min_max_variable_partitioner, min_slice_size=16),
    optimizer=lambda name, **settings: partial(getattr(tf.train, name), **settings),
    decaying=lambda name, rate, *decay: (
        lambda: getattr(tf.train, name)(
            tf.train.exponential_decay(rate, tf.train.get_global_step(), *decay, staircase=True)
        )
    ),
)


def as_tensor(values):
    if not isinstance(values, list):
        return tf.constant(values)
    indices = [(row, column) for row, items in enumerate(values) for column in range(len(items))]
    flat = [item for items in values for item in items]
    dtype = {str: tf.string, int: tf.int64, float: tf.float32}[type(flat[0])]
    return tf.SparseTensor(indices, tf.constant(flat, dtype), [len(values), max(map(len, values))])


def input_fn(features, labels, rows):
    def make():
        tensors = {name: as_tensor(v) for name, v in cases.take(features, rows).items()}
        return tf.data.Dataset.from_tensor_slices((tensors, labels[rows])).batch(cases.BATCH)

    return make


class Losses(tf.train.SessionRunHook):
    def __init__(self):
        self.values = []

    def before_run(self, context):
        # TensorFlow 2's heads collect no loss.
        losses = tf.get_collection(tf.GraphKeys.LOSSES) or ["head/losses/weighted_loss/value:0"]
        return tf.train.SessionRunArgs(losses[-1])

    def after_run(self, context, values):
        self.values.append(float(values.results))


def record_columns(folder, columns):
    tf.set_random_seed(0)
    features = {name: as_tensor(values) for name, values in cases.make_data()[0].items()}
    outputs = {}
    for name, layer in cases.make_dense_layers(LIBRARY, columns).items():
        with tf.variable_scope(name):
            outputs[name] = tf.feature_column.input_layer(features, layer)
    with tf.Session() as session:
        session.run([tf.global_variables_initializer(), tf.tables_initializer()])
        np.savez(folder / "columns.npz", **session.run(outputs))
        tf.train.Saver().save(session, str(folder / "tables"), None, None, "meta", False, False)

    def describe(column):
        spec = tf.feature_column.make_parse_example_spec([column])
        features = {
            key: [type(f).__name__, f.dtype.name, getattr(f, "shape", None)]
            for key, f in spec.items()
        }
        return {"name": column.name, "spec": features}

    specs = {name: describe(column) for name, column in columns.items()}
    (folder / "specs.json").write_text(json.dumps(specs))


def record_estimator(folder, class_name, arguments, label_kind):
    features, labels = cases.make_data()
    given = partial(input_fn, features, labels[label_kind])
    split = cases.BATCH * cases.FIRST_STEPS
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    config = tf.estimator.RunConfig("run", tf_random_seed=1, save_summary_steps=None)
    with tempfile.TemporaryDirectory() as scratch:
        classes = tf.compat.v2.estimator if folder.name.endswith("_v2") else tf.estimator
        estimator = getattr(classes, class_name)(
            config=config.replace(model_dir=scratch), **arguments
        )
        estimator.train(given(slice(split)))
        name = f"model.ckpt-{cases.FIRST_STEPS}"
        for path in Path(scratch).glob(f"{name}.*"):
            shutil.copy(path, folder)
        (folder / "checkpoint").write_text(f'model_checkpoint_path: "{name}"\n')
        held_out = given(slice(-cases.EVAL_ROWS, None))
        metrics = {key: value.item() for key, value in estimator.evaluate(held_out).items()}
        rows, losses = list(estimator.predict(held_out)), Losses()
        estimator.train(given(slice(split, None)), hooks=[losses])
    stacked = {key: np.stack([row[key] for row in rows]) for key in rows[0]}
    predictions = {
        k: (v.astype(str) if v.dtype == object else v).tolist() for k, v in stacked.items()
    }
    expected = {"metrics": metrics, "predictions": predictions, "losses": losses.values}
    (folder / "expected.json").write_text(json.dumps(expected))


def main(chosen):
    tf.logging.set_verbosity(tf.logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if chosen:
            with tarfile.open(FIXTURES / "runs.tar.xz") as archive:
                archive.extractall(folder)
        for name, text in cases.VOCABULARIES.items():
            (folder / name).write_bytes(text.encode())
        columns = cases.make_columns(LIBRARY, folder)
        if not chosen:
            record_columns(folder, columns)
        for name, case in cases.make_estimators(LIBRARY, columns).items():
            if name in chosen or not chosen:
                record_estimator(folder / name, *case)
        FIXTURES.mkdir(exist_ok=True)
        pack(folder, FIXTURES / "runs.tar.xz")


if __name__ == "__main__":
    main(sys.argv[1:])
