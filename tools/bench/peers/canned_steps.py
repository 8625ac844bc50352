"""Print the seconds of one step of a canned estimator with a large embedding.

Arguments: "tensorflow" or "torchport", the class, the embedding's rows, the steps, and "cpu" to
count CPU seconds in place of the clock's.
"""

import sys
import tempfile
import time

import numpy as np

library, kind, rows, steps = sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4])
clock = time.process_time if "cpu" in sys.argv else time.perf_counter
BATCH, WARM_UP = 256, 50
random = np.random.RandomState(0)
size = BATCH * (steps + WARM_UP)
features = {
    "item": np.array([b"item%d" % n for n in random.randint(rows, size=size)], object),
    "x": random.randn(size, 8).astype(np.float32),
}
labels = random.randint(2, size=size)
times = []


def make(estimators, fc, **options):
    item = fc.categorical_column_with_hash_bucket("item", rows)
    deep = [fc.embedding_column(item, 16), fc.numeric_column("x", 8)]
    if kind == "DNNClassifier":
        return estimators.DNNClassifier([64, 32], deep, **options)
    return estimators.DNNLinearCombinedClassifier(
        linear_feature_columns=[item],
        dnn_feature_columns=deep,
        dnn_hidden_units=[64, 32],
        **options,
    )


if library == "tensorflow":
    import tensorflow as tf

    class Timer(tf.train.SessionRunHook):
        def after_run(self, context, values):
            times.append(clock())

    def input_fn():
        shaped = {name: v.reshape(-1, BATCH, *v.shape[1:]) for name, v in features.items()}
        return tf.data.Dataset.from_tensor_slices((shaped, labels.reshape(-1, BATCH)))

    with tempfile.TemporaryDirectory() as folder:
        config = tf.estimator.RunConfig(folder, save_checkpoints_secs=None, save_summary_steps=None)
        make(tf.estimator, tf.feature_column, config=config).train(input_fn, [Timer()])
else:
    import torchport
    from torchport.runtime import StepCallback

    class Timer(StepCallback):
        def on_step_end(self, trainer, module, step):
            times.append(clock())

    estimator = make(torchport.estimator, torchport.feature_column)
    estimator.train(torchport.array_input_fn(features, labels, BATCH), [Timer()])
print((times[-1] - times[WARM_UP - 1]) / steps)
