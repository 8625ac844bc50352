"""Record compiled models of Keras 2, with its legacy and its last optimizers, and of Keras 3."""

import sys
import tempfile
from pathlib import Path

import keras
import tf_keras
from _archive import pack
from _keras_training import (
    Keras,
    attending,
    classes,
    classifier,
    custom,
    first_cases,
    flags,
    loss_scaled,
    masked,
    named_optimizer,
    nested,
    numbers,
    one_hot,
    record,
    scheduled,
    words,
)
from _keras_versions import run_under


def made(path, *arguments, **options):
    part, name = path.split(".")
    return lambda module: getattr(getattr(module, part), name)(*arguments, **options)


CASES = {
    **first_cases(),
    "amsgrad": words("Adam", 0.05, beta_2=0.5, amsgrad=True),
    "centered": words("RMSprop", 0.02, epsilon=1e-3, momentum=0.5, centered=True),
    "decay": words("SGD", 0.2, decay=0.1, clipvalue=0.1, clipnorm=0.2),
    "adamw": words("AdamW", 0.05, weight_decay=0.2, global_clipnorm=0.2),
    "clipvalue": words("Adam", 0.05, clipvalue=0.02),
    "ema": words("Adam", 0.05, use_ema=True, ema_momentum=0.8, ema_overwrite_frequency=3),
    "accumulated": words("Adam", 0.05, gradient_accumulation_steps=2),
    "ftrl": words("Ftrl", 0.05),
    "loss_scaled": loss_scaled,
    "masked": masked,
    "attending": attending,
    "named": named_optimizer,
    "nested": nested,
    "custom": custom,
    "exponential": scheduled("ExponentialDecay", 0.1, 3, 0.5, staircase=True),
    "piecewise": scheduled("PiecewiseConstantDecay", [6, 9], [0.1, 0.02, 0.2]),
    "polynomial": scheduled("PolynomialDecay", 0.1, 6, 0.01, power=2.0, cycle=True),
    "inverse_time": scheduled("InverseTimeDecay", 0.1, 2, 0.5),
    "warm_up": scheduled("CosineDecay", 0.01, 5, 0.1, warmup_target=0.1, warmup_steps=7),
    "restarts": scheduled("CosineDecayRestarts", 0.1, 3, m_mul=0.8, alpha=0.1),
    "smoothed": classifier(
        None,
        made(
            "losses.CategoricalCrossentropy", from_logits=True, label_smoothing=0.2, reduction="sum"
        ),
        one_hot(3),
        metrics=[
            made("metrics.TopKCategoricalAccuracy", 2),
            made("metrics.CategoricalCrossentropy", from_logits=True),
        ],
    ),
    "ignored": classifier(
        "softmax", made("losses.SparseCategoricalCrossentropy", ignore_class=1), classes(3)
    ),
    "focal": classifier(
        "sigmoid",
        made("losses.BinaryFocalCrossentropy", apply_class_balancing=True),
        flags(2),
        size=2,
        metrics=[
            made("metrics.AUC"),
            made("metrics.Precision", 0.3),
            made("metrics.Recall"),
            made("metrics.BinaryAccuracy", threshold=0.7),
        ],
    ),
    "focal_classes": classifier("softmax", made("losses.CategoricalFocalCrossentropy"), one_hot(3)),
    "huber": classifier(
        None,
        made("losses.Huber", 0.5),
        numbers(3),
        metrics=[
            made("metrics.RootMeanSquaredError"),
            made("metrics.CosineSimilarity"),
            lambda module: module.losses.mean_absolute_error,
        ],
    ),
    "dice": classifier("sigmoid", made("losses.Dice"), flags(3), metrics=()),
    "tversky": classifier("sigmoid", made("losses.Tversky", 0.3, 0.7), flags(3), metrics=()),
}
RULES = "sgd nesterov rmsprop adagrad adadelta adam adamax nadam amsgrad centered"
RUNS = {
    "legacy": (
        Keras(tf_keras, tf_keras.optimizers.legacy, (2, 15)),
        f"{RULES} decay ftrl loss_scaled custom piecewise two_class two_heads tagger "
        "huber focal masked",
    ),
    "2-h5": (
        Keras(tf_keras, tf_keras.optimizers, (2, 15)),
        "sgd amsgrad adadelta regularized nested polynomial attending",
    ),
    "2-keras": (
        Keras(tf_keras, tf_keras.optimizers, (2, 15), ".keras"),
        "centered adagrad adamax nadam adamw ema named softmax smoothed ignored inverse_time",
    ),
    "3-h5": (Keras(keras, keras.optimizers, (3, 0)), "nadam two_heads huber"),
    "3-keras": (
        Keras(keras, keras.optimizers, (3, 0), ".keras"),
        f"{RULES} adamw clipvalue ema accumulated loss_scaled named nested custom exponential "
        "warm_up restarts softmax sigmoid two_class hinge regularized two_heads tagger ignored "
        "focal focal_classes huber dice tversky masked attending",
    ),
}
EARLIER = "3.10.0", "adam nadam sgd regularized tagger masked"


def record_earlier(folder):
    k = Keras(keras, keras.optimizers, (3, 0), ".keras")
    record(k, {name: CASES[name] for name in EARLIER[1].split()}, Path(folder), EARLIER[0])


def main():
    with tempfile.TemporaryDirectory() as folder:
        for prefix, (k, names) in RUNS.items():
            record(k, {name: CASES[name] for name in names.split()}, Path(folder), prefix)
        run_under(EARLIER[0], __file__, folder)
        pack(Path(folder), "../translation/keras_training_tf2.tar.xz")


if __name__ == "__main__":
    record_earlier(*sys.argv[1:]) if sys.argv[1:] else main()
