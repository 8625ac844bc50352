"""Record small AdaNet 0.8.0 searches, and TensorFlow's heads, in tests/fixtures/adanet."""

import json
import re
import shutil
import tempfile
from pathlib import Path

import adanet
import numpy as np
import tensorflow as tf
from adanet.examples import simple_dnn

OUT = Path(__file__).resolve().parents[2] / "tests/fixtures/adanet"
# The original restarts its input in each iteration. Whole epochs make that equal to carrying on.
BATCH, STEPS, PAUSE = 16, 12, 32
heads = tf.contrib.estimator

random = np.random.RandomState(0)
X = random.randn(96, 6).astype(np.float32)
Y = np.argmax(np.tanh(X @ random.randn(6, 8)) @ random.randn(8, 3), axis=1)
TARGET = (X[:, :2] * X[:, 2:4] + X[:, 4:]).astype(np.float32)
TRAIN, HELD_OUT = slice(0, 64), slice(64, 96)


def input_fn(rows, labels, repeats=1):
    def make():
        chosen = tf.nest.map_structure(lambda values: values[rows], labels)
        data = tf.data.Dataset.from_tensor_slices(({"x": X[rows]}, chosen))
        return data.batch(BATCH).repeat(repeats)

    return make


class Watcher(tf.train.SessionRunHook):
    """Keeps each variable as it was at the start and at the end of its own iteration."""

    def __init__(self):
        self.values = {}

    def begin(self):
        found = [(re.match(r"adanet/iteration_(\d+)/", v.name), v) for v in tf.global_variables()]
        newest = max(int(match.group(1)) for match, _ in found if match)
        self.variables = {
            v.op.name: v
            for match, v in found
            if match and int(match.group(1)) == newest and v.op.name.count("adanet/") == 1
        }

    def after_create_session(self, session, coord):
        values = session.run(self.variables)
        if not any(value for name, value in values.items() if name.endswith("/step")):
            self.values.update({"start/" + k: v for k, v in values.items() if "kernel" in k})

    def end(self, session):
        self.values.update({"end/" + k: v for k, v in session.run(self.variables).items()})


class TwoHeads(adanet.subnetwork.Builder):
    def __init__(self, width):
        self.width = width

    @property
    def name(self):
        return f"width_{self.width}"

    def build_subnetwork(
        self, features, logits_dimension, training, iteration_step, summary, previous_ensemble=None
    ):
        hidden = tf.layers.dense(features["x"], self.width, tf.tanh)
        logits = {"kind": tf.layers.dense(hidden, 3), "size": tf.layers.dense(hidden, 2)}
        return adanet.Subnetwork({"kind": hidden, "size": hidden}, logits, float(self.width))

    def build_subnetwork_train_op(
        self, subnetwork, loss, var_list, labels, iteration_step, summary, previous_ensemble
    ):
        return tf.train.MomentumOptimizer(0.1, 0.5).minimize(loss, var_list=var_list)

    def build_subnetwork_report(self):
        attributes = {"kind": tf.constant("dense"), "scale": tf.constant(0.5)}
        return adanet.subnetwork.Report({"width": self.width, "deep": False}, attributes, {})


class Widening(adanet.subnetwork.Generator):
    """Goes on from the widest subnetwork reported so far, so replaying it needs the reports."""

    def generate_candidates(
        self, previous_ensemble, iteration_number, previous_ensemble_reports, all_reports
    ):
        width = max([report.hparams.get("width", 0) for report in all_reports] + [3])
        return [TwoHeads(width + 1), TwoHeads(width + 2)]


class SeparateAdams:
    """One shared AdamOptimizer would advance its bias correction once per candidate, in a race."""

    def minimize(self, loss, var_list):
        return tf.train.AdamOptimizer(0.08).minimize(loss, var_list=var_list)


def dnn(optimizer):
    columns = [tf.feature_column.numeric_column("x", shape=[6])]
    return {
        "head": heads.multi_class_head(3),
        "subnetwork_generator": simple_dnn.Generator(
            columns, optimizer, layer_size=5, learn_mixture_weights=True, seed=1
        ),
        "adanet_lambda": 0.004,
        "adanet_beta": 0.001,
    }


def searches():
    yield "scalar", Y, dict(dnn(SeparateAdams()), use_bias=True)
    yield (
        "vector",
        Y,
        dict(
            dnn(tf.train.MomentumOptimizer(0.1, 0.9)),
            mixture_weight_type="vector",
            warm_start_mixture_weights=True,
            use_bias=True,
            force_grow=True,
            evaluator=adanet.Evaluator(input_fn(HELD_OUT, Y)),
        ),
    )
    yield (
        "matrix",
        Y,
        dict(
            dnn(tf.train.GradientDescentOptimizer(0.5)),
            mixture_weight_type="matrix",
            warm_start_mixture_weights=True,
        ),
    )
    labels = {"kind": Y, "size": TARGET}
    parts = [heads.multi_class_head(3, name="kind"), heads.regression_head(None, 2, name="size")]
    yield (
        "two_heads",
        labels,
        {
            "head": heads.multi_head(parts, head_weights=[1.0, 0.5]),
            "subnetwork_generator": Widening(),
            "ensemblers": [
                adanet.ensemble.ComplexityRegularizedEnsembler(
                    tf.train.MomentumOptimizer(0.05, 0.5), "vector", use_bias=True
                )
            ],
            "ensemble_strategies": [adanet.ensemble.SoloStrategy(), adanet.ensemble.AllStrategy()],
            "report_materializer": adanet.ReportMaterializer(input_fn(HELD_OUT, labels)),
        },
    )


def predicted_logits(estimator, labels):
    rows = list(estimator.predict(input_fn(HELD_OUT, labels)))
    key = ("kind", "logits") if isinstance(labels, dict) else "logits"
    return np.stack([row[key] for row in rows])


def keep_directory(folder, target):
    shutil.rmtree(str(target), ignore_errors=True)
    newest = Path(tf.train.latest_checkpoint(str(folder))).name
    for pattern in (newest + ".index", newest + ".data*", "architecture-*.json", "report/*"):
        for path in folder.glob(pattern):
            copy = target / path.relative_to(folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(str(path), str(copy))
    (target / "checkpoint").write_text(f'model_checkpoint_path: "{newest}"\n')


def record_search(name, labels, settings, folder):
    estimator = adanet.Estimator(
        max_iteration_steps=STEPS,
        model_dir=str(folder),
        config=tf.estimator.RunConfig(tf_random_seed=3),
        **settings,
    )
    watcher, train = Watcher(), input_fn(TRAIN, labels, repeats=None)
    if name in ("scalar", "two_heads"):
        estimator.train(train, max_steps=PAUSE, hooks=[watcher])
        keep_directory(folder, OUT / (name + "_run"))
        watcher.values["paused_logits"] = predicted_logits(estimator, labels)
    estimator.train(train, max_steps=3 * STEPS, hooks=[watcher])
    watcher.values["logits"] = predicted_logits(estimator, labels)
    np.savez_compressed(str(OUT / (name + ".npz")), **watcher.values)
    metrics = estimator.evaluate(input_fn(HELD_OUT, labels))
    summary = {
        "architectures": [
            json.loads((folder / f"architecture-{n}.json").read_text()) for n in range(2)
        ],
        "metrics": {k: v.item() for k, v in metrics.items() if not isinstance(v, bytes)},
    }
    (OUT / (name + ".json")).write_text(json.dumps(summary, indent=1, sort_keys=True) + "\n")


def record_heads():
    """Each head on two batches of weighted examples."""
    draw = np.random.RandomState(1)
    weights = draw.uniform(0, 2, (2, 20, 1)).astype(np.float32)
    labels = {
        "regression": draw.randn(2, 20, 2).astype(np.float32),
        "binary": draw.randint(2, size=(2, 20, 1)),
        "multi_class": draw.randint(4, size=(2, 20, 1)),
        "multi_label": draw.randint(2, size=(2, 20, 3)),
    }
    labels["multi"] = {"a": labels["binary"], "b": labels["regression"]}
    labels["sum"] = labels["mean"] = labels["regression"]
    makers = {
        "regression": lambda: heads.regression_head("w", 2),
        "sum": lambda: heads.regression_head("w", 2, tf.losses.Reduction.SUM),
        "mean": lambda: heads.regression_head("w", 2, tf.losses.Reduction.MEAN),
        "binary": lambda: heads.binary_classification_head("w"),
        "multi_class": lambda: heads.multi_class_head(4, "w"),
        "multi_label": lambda: heads.multi_label_head(3, "w"),
        "multi": lambda: heads.multi_head(
            [
                heads.binary_classification_head("w", name="a"),
                heads.regression_head(None, 2, name="b"),
            ],
            head_weights=[2.0, 0.5],
        ),
    }
    values = {"weights": weights}
    for name, make in makers.items():
        with tf.Graph().as_default(), tf.Session() as session:
            head = make()
            logits = 2 * draw.randn(2, 20, head.logits_dimension).astype(np.float32)
            data = tf.data.Dataset.from_tensor_slices(({"w": weights}, logits, labels[name]))
            features, batch_logits, batch_labels = data.make_one_shot_iterator().get_next()
            spec = head.create_estimator_spec(features, "eval", batch_logits, batch_labels)
            session.run(tf.local_variables_initializer())
            updates = [update for _, update in spec.eval_metric_ops.values()]
            runs = [session.run([spec.loss, spec.predictions, updates]) for _ in range(2)]
            for key, (value, _) in spec.eval_metric_ops.items():
                values[f"{name}:metric:{key}"] = session.run(value)
        values[name + ":logits"] = logits
        values[name + ":loss"] = np.array([run[0] for run in runs])
        if name != "multi":
            values[name + ":labels"] = labels[name]
        for key, value in runs[0][1].items():
            key = key if isinstance(key, str) else "/".join(key)
            if "classes" not in key and "all_" not in key:
                values[f"{name}:prediction:{key}"] = value
    np.savez_compressed(str(OUT / "heads.npz"), **values)


if __name__ == "__main__":
    tf.logging.set_verbosity(tf.logging.ERROR)
    OUT.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(str(OUT / "data.npz"), x=X, y=Y, target=TARGET)
    record_heads()
    for search in searches():
        with tempfile.TemporaryDirectory() as temporary:
            record_search(*search, Path(temporary))
