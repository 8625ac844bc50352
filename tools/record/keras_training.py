"""Record compiled models of tf.keras 1.15 and of standalone Keras, which this installs apart."""

import subprocess
import sys
import tempfile
from pathlib import Path

from _archive import pack
from _keras_training import Keras, classifier, first_cases, numbers, record, two_heads, words

STANDALONE = {
    "2.0.5": ["rmsprop", "decay", "cosine", "regularized"],
    "2.2.4": [*first_cases(), "amsgrad", "cosine"],
    "2.3.1": ["nadam", "decay", "softmax", "regularized", "tagger"],
}
IN_TENSORFLOW = [
    "sgd",
    "adam",
    "nadam",
    "softmax",
    "two_class",
    "regularized",
    "two_heads",
    "tagger",
]
CASES = {
    **first_cases(),
    "two_heads": two_heads(by_name=False),
    "decay": words("Adam", 0.05, decay=0.1),
    "amsgrad": words("Adam", 0.05, beta_2=0.5, amsgrad=True),
    "cosine": classifier(None, "cosine_proximity", numbers(3), metrics=()),
}


def without_races(keras, get_updates):
    """Standalone Keras left the order of a step's reads and writes to TensorFlow's scheduler.

    This fixes one of the possible orders: the count first, as is usual, and the weights last.
    """
    import tensorflow as tf

    def ordered(optimizer, *arguments, **options):
        backend, count = keras.backend, optimizer.iterations
        usual = backend.update, backend.update_add
        optimizer.iterations = counted = tf.identity(tf.assign_add(count, 1))
        backend.update, backend.update_add = lambda *pair: pair, lambda *_: counted
        updates = get_updates(optimizer, *arguments, **options)
        optimizer.iterations, (backend.update, backend.update_add) = count, usual
        optimizer.weights = [count if x is counted else x for x in optimizer.weights]
        variables, values = zip(*(update for update in updates if update is not counted))
        return [counted, *map(tf.assign, variables, tf.tuple(values))]

    return ordered


def record_standalone(version, library, folder):
    sys.path.insert(0, library)
    import keras

    for kind in keras.optimizers.Optimizer.__subclasses__():
        kind.get_updates = without_races(keras, kind.get_updates)
    k = Keras(keras, keras.optimizers, tuple(map(int, version.split(".")[:2])))
    record(k, {name: CASES[name] for name in STANDALONE[version]}, Path(folder), version)


def main():
    from tensorflow import keras

    with tempfile.TemporaryDirectory() as folder:
        k = Keras(keras, keras.optimizers, (2, 3))
        record(k, {name: CASES[name] for name in IN_TENSORFLOW}, Path(folder), "tf1")
        for version in STANDALONE:
            with tempfile.TemporaryDirectory() as library:
                install = ["install", "--quiet", "--no-deps", "--target", library]
                subprocess.check_call([sys.executable, "-m", "pip", *install, f"keras=={version}"])
                subprocess.check_call([sys.executable, __file__, version, library, folder])
        pack(Path(folder), "../translation/keras_training_tf1.tar.xz")


if __name__ == "__main__":
    record_standalone(*sys.argv[1:]) if sys.argv[1:] else main()
