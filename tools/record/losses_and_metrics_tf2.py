"""Record the values and gradients of `tf.keras`'s losses, and its metrics over uneven batches."""

import json
from pathlib import Path

import numpy as np
import tensorflow as tf
import tf_keras as keras

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures/metrics"
BATCHES = [slice(0, 5), slice(5, 10), slice(10, 12)]

# class, its arguments, targets, predictions, and the activation between predictions and loss
LOSSES = [
    ("MeanSquaredError", {}, "real", "scores", None),
    ("MeanSquaredError", {}, "real_steps", "score_steps", None),
    ("MeanSquaredError", {}, "bit", "chance", None),
    ("MeanAbsoluteError", {}, "real", "scores", None),
    ("MeanAbsolutePercentageError", {}, "real", "scores", None),
    ("MeanAbsolutePercentageError", {}, "bits", "chances", None),
    ("MeanSquaredLogarithmicError", {}, "real", "scores", None),
    ("Huber", {"delta": 0.7}, "real", "scores", None),
    ("LogCosh", {}, "real", "extreme", None),
    ("Poisson", {}, "bits", "chances", None),
    ("KLDivergence", {}, "one_hot", "probabilities", None),
    ("CosineSimilarity", {}, "one_hot", "scores", None),
    ("Hinge", {}, "bits", "scores", None),
    ("Hinge", {}, "signs", "scores", None),
    ("SquaredHinge", {}, "signs", "scores", None),
    ("CategoricalHinge", {}, "one_hot", "scores", None),
    ("CategoricalCrossentropy", {}, "one_hot", "probabilities", None),
    ("CategoricalCrossentropy", {}, "one_hot", "chances", None),
    ("CategoricalCrossentropy", {}, "one_hot", "extreme", "softmax"),
    ("CategoricalCrossentropy", {"from_logits": True}, "probabilities", "scores", None),
    ("CategoricalCrossentropy", {"label_smoothing": 0.1}, "one_hot", "probabilities", None),
    ("SparseCategoricalCrossentropy", {}, "classes", "probabilities", None),
    ("SparseCategoricalCrossentropy", {}, "classes", "chances", None),
    ("SparseCategoricalCrossentropy", {}, "classes", "extreme", "softmax"),
    ("SparseCategoricalCrossentropy", {"from_logits": True}, "class_steps", "score_steps", None),
    ("BinaryCrossentropy", {}, "bits", "chances", None),
    ("BinaryCrossentropy", {}, "bit", "chance", None),
    ("BinaryCrossentropy", {}, "bits", "extreme", "sigmoid"),
    ("BinaryCrossentropy", {"from_logits": True, "label_smoothing": 0.2}, "bits", "scores", None),
]
COUNTING = [
    {},
    {"thresholds": 0.0},
    {"thresholds": [0.25, 0.5, 1.0]},
    {"top_k": 1},
    {"top_k": 2},
    {"class_id": 3},
    {"top_k": 2, "class_id": 1},
    {"top_k": 3, "thresholds": [0.5, 0.75], "class_id": 0},
]
METRICS = [
    ("Accuracy", {}, "classes", "guesses"),
    ("BinaryAccuracy", {}, "bits", "chances"),
    ("BinaryAccuracy", {"threshold": 0.25}, "bit", "chance"),
    ("CategoricalAccuracy", {}, "one_hot", "chances"),
    ("SparseCategoricalAccuracy", {}, "classes", "chances"),
    ("SparseCategoricalAccuracy", {}, "class_steps", "score_steps"),
    ("TopKCategoricalAccuracy", {"k": 2}, "one_hot", "chances"),
    ("SparseTopKCategoricalAccuracy", {"k": 2}, "classes", "chances"),
    ("MeanSquaredError", {}, "real", "scores"),
    ("MeanAbsoluteError", {}, "real_steps", "score_steps"),
    ("RootMeanSquaredError", {}, "real", "scores"),
    ("CosineSimilarity", {}, "real", "scores"),
    ("CategoricalCrossentropy", {}, "one_hot", "probabilities"),
    ("MeanIoU", {"num_classes": 6}, "classes", "guesses"),
    ("AUC", {}, "bits", "probabilities"),
    ("AUC", {"num_thresholds": 5}, "bits", "chances"),
    *[(kind, config, "bits", "chances") for kind in ("Precision", "Recall") for config in COUNTING],
]


def make_data():
    random = np.random.RandomState(0)
    scores = random.normal(size=(12, 4))
    classes = random.randint(4, size=12)
    bits = random.randint(2, size=(12, 4))
    chances = random.randint(5, size=(12, 4)) / 4  # with ties, exact thresholds, zeros and ones
    data = {
        "real": random.normal(size=(12, 4)),
        "scores": scores,
        "extreme": 60 * scores,
        "probabilities": np.exp(scores) / np.exp(scores).sum(1, keepdims=True),
        "chances": chances,
        "chance": chances[:, :1],
        "bits": bits,
        "bit": bits[:, :1],
        "signs": 2 * bits - 1,
        "classes": classes,
        "guesses": np.where(bits[:, 0], classes, random.randint(4, size=12)),
        "one_hot": np.eye(4)[classes],
        "real_steps": random.normal(size=(12, 2, 4)),
        "score_steps": random.normal(size=(12, 2, 4)),
        "class_steps": random.randint(4, size=(12, 2)),
        "weights": random.uniform(size=12),
    }
    return {
        name: values.astype(np.float32) if values.dtype.kind == "f" else values
        for name, values in data.items()
    }


def record_loss(data, name, config, targets, predictions, activation):
    loss = getattr(keras.losses, name)(**config)
    inputs = tf.constant(data[predictions])
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        y_pred = keras.activations.get(activation)(inputs)
        value = loss(data[targets], y_pred)
    return {
        "identifier": {"class_name": name, "config": config},
        "targets": targets,
        "predictions": predictions,
        "activation": activation,
        "value": float(value),
        "gradient": tape.gradient(value, inputs).numpy().tolist(),
        "weighted": float(loss(data[targets], y_pred, sample_weight=data["weights"])),
    }


def record_metric(data, name, config, targets, predictions):
    record = {
        "identifier": {"class_name": name, "config": config},
        "targets": targets,
        "predictions": predictions,
    }
    weighings = {"value": np.ones(12, np.float32)}
    if name in ("Precision", "Recall", "CategoricalAccuracy"):
        weighings["weighted"] = data["weights"]
    for key, weights in weighings.items():
        metric = getattr(keras.metrics, name)(**config)
        for batch in BATCHES:
            y_true, y_pred = (tf.constant(data[each][batch]) for each in (targets, predictions))
            metric.update_state(y_true, y_pred, weights[batch] if key == "weighted" else None)
        record[key] = metric.result().numpy().tolist()
    return record


if __name__ == "__main__":
    data = make_data()
    FIXTURES.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(FIXTURES / "data.npz", **data)
    recorded = {
        "tensorflow": tf.__version__,
        "losses": [record_loss(data, *case) for case in LOSSES],
        "metrics": [record_metric(data, *case) for case in METRICS],
    }
    (FIXTURES / "keras.json").write_text(json.dumps(recorded) + "\n")
