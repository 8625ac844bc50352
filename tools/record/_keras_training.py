"""Compiled Keras models that are trained, saved and trained on, in any generation of Keras.

Each case's folder gets the saved `model`, the weights after ten more steps as `last`, and
`train.npz`: the batches, the ten losses, and what `evaluate` gave when the model was saved.
"""

import json
from typing import Any, NamedTuple

import numpy as np

STEPS_BEFORE, STEPS_AFTER, BATCH, WORDS, LENGTH = 4, 10, 8, 24, 5


class Keras(NamedTuple):
    """One Keras. `optimizers` is the module that has the generation to record."""

    module: Any
    optimizers: Any
    version: tuple
    suffix: str = ".h5"


def numbers(*shape):
    return lambda random: random.randn(BATCH, *shape).astype("float32")


def classes(count, *shape):
    return lambda random: random.randint(count, size=(BATCH, *shape)).astype("int32")


def one_hot(count):
    return lambda random: np.eye(count, dtype="float32")[classes(count)(random)]


def flags(*shape):
    return lambda random: classes(2, *shape)(random).astype("float32")


def padded(random):
    lengths = random.randint(1, LENGTH + 1, size=(BATCH, 1))
    return (1 + classes(WORDS - 1, LENGTH)(random)) * (np.arange(LENGTH) < lengths).astype("int32")


def shares(random):
    return np.float32(random.rand(BATCH) + 0.5) * np.float32(np.arange(BATCH) != 3)


def chain(k, shape, *layers, dtype="float32"):
    x = inputs = k.module.layers.Input(shape, dtype=dtype)
    for layer in layers:
        x = layer(x)
    return k.module.models.Model(inputs, x)


def words(kind, rate, **settings):
    """Some words come twice in a batch, some never, and pooling gives others a gradient of zero."""

    def case(k):
        layers = k.module.layers
        stack = layers.Embedding(WORDS, 3), layers.GlobalMaxPooling1D(), layers.Dense(2)
        model = chain(k, (LENGTH,), *stack, dtype="int32")
        model.compile(getattr(k.optimizers, kind)(rate, **settings), "mse")
        return model, [classes(WORDS, LENGTH)], [numbers(2)], []

    return case


def dense(k, size, activation, **options):
    layers = k.module.layers
    return chain(
        k,
        (4,),
        layers.Dense(5, activation="tanh"),
        layers.Dense(size, activation=activation, **options),
    )


def classifier(activation, loss, targets, size=3, metrics=("accuracy",), scale=1):
    """With a large `scale` the output saturates, so that clipping it differs from using logits."""

    def case(k):
        start = k.module.initializers.RandomNormal(stddev=scale, seed=1)
        model = dense(k, size, activation, kernel_initializer=start)
        made = [each(k.module) if callable(each) else each for each in (loss, *metrics)]
        model.compile(k.optimizers.SGD(0.05), made[0], metrics=made[1:])
        return model, [numbers(4)], [targets], []

    return case


def named_optimizer(k):
    model = dense(k, 2, None)
    model.compile("rmsprop", "mae", metrics=["mse"])
    return model, [numbers(4)], [numbers(2)], []


def scheduled(kind, *arguments, **options):
    def case(k):
        model = dense(k, 2, None)
        rate = getattr(k.module.optimizers.schedules, kind)(*arguments, **options)
        model.compile(k.optimizers.SGD(rate, momentum=0.5), "mse")
        return model, [numbers(4)], [numbers(2)], []

    return case


def loss_scaled(k):
    model = dense(k, 2, None)
    model.compile(k.module.mixed_precision.LossScaleOptimizer(k.optimizers.Adam(0.02)), "mse")
    return model, [numbers(4)], [numbers(2)], []


def regularized(k):
    """Its names are not in the alphabet's order, by which Keras 2.0 stored slots."""
    layers, penalties, limits = k.module.layers, k.module.regularizers, k.module.constraints
    model = chain(
        k,
        (5, 5, 2),
        layers.Conv2D(
            3,
            2,
            kernel_regularizer=penalties.l2(0.02),
            kernel_constraint=limits.MaxNorm(0.6, axis=[0, 1, 2]),
        ),
        layers.BatchNormalization(gamma_regularizer=penalties.l1(0.01)),
        layers.Activation("tanh"),
        layers.Flatten(),
        layers.Dense(
            4,
            name="z",
            kernel_constraint=limits.UnitNorm(),
            activity_regularizer=penalties.l1(0.01),
        ),
        layers.Dense(4, name="frozen", trainable=False, kernel_regularizer=penalties.l2(0.03)),
        layers.Dense(
            4,
            name="y",
            kernel_regularizer=penalties.L1L2(0.01, 0.02),
            kernel_constraint=limits.MinMaxNorm(0.2, 0.5, rate=0.5, axis=1),
            bias_constraint=limits.NonNeg(),
        ),
        layers.Dense(4, name="x", activity_regularizer=penalties.l2(0.02)),
    )
    model.compile(k.optimizers.Adam(0.01, epsilon=1e-4), "mse")
    return model, [numbers(5, 5, 2)], [numbers(4)], []


def two_heads(by_name):
    def case(k):
        layers = k.module.layers
        a, b = layers.Input((4,), name="a"), layers.Input((4,), name="b")
        shared = layers.Dense(
            3, activation="tanh", kernel_regularizer=k.module.regularizers.l2(0.01)
        )
        x = layers.concatenate([shared(a), shared(b)])
        size, kind = (
            layers.Dense(1, name="size"),
            layers.Dense(3, activation="softmax", name="kind"),
        )
        model = k.module.models.Model([a, b], [size(x), kind(x)])
        arguments = {
            "loss": {"size": "mae", "kind": "categorical_crossentropy"},
            "loss_weights": {"size": 0.3, "kind": 2.0},
        }
        if not by_name:
            arguments = {key: list(value.values()) for key, value in arguments.items()}
        if k.version >= (2, 2):
            arguments["weighted_metrics"] = {"size": ["mape"], "kind": ["categorical_accuracy"]}
        model.compile(
            k.optimizers.Adam(0.02), metrics={"size": ["mse"], "kind": ["acc"]}, **arguments
        )
        return model, [numbers(4)] * 2, [numbers(1), one_hot(3)], [shares, shares]

    return case


def tagger(k):
    layers = k.module.layers
    model = chain(
        k,
        (LENGTH,),
        layers.Embedding(WORDS, 3, mask_zero=True),
        layers.GRU(4, return_sequences=True, recurrent_regularizer=k.module.regularizers.l2(0.01)),
        layers.Dense(3, activation="softmax"),
        dtype="int32",
    )
    optimizer = k.optimizers.Adam(0.02, clipnorm=0.05)
    model.compile(
        optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"] * (k.version != (2, 2))
    )
    return model, [padded], [classes(3, LENGTH, 1)], []


def masked(k):
    """A loss and metrics that see both a mask and sample weights."""
    layers = k.module.layers
    stack = layers.Embedding(WORDS, 3, mask_zero=True), layers.Dense(2, activation="sigmoid")
    model = chain(k, (LENGTH,), *stack, dtype="int32")
    reduction = {"reduction": "mean_with_sample_weight"} if k.version >= (3, 0) else {}
    loss = k.module.losses.BinaryCrossentropy(**reduction)
    model.compile(k.optimizers.SGD(0.1), loss, metrics=["mae"], weighted_metrics=["mse"])
    return model, [padded], [flags(LENGTH, 2)], [lambda random: abs(numbers(LENGTH)(random))]


def attending(k):
    """Layers that hold other layers, and whose parameters are not laid out as their variables."""
    layers, penalty = k.module.layers, k.module.regularizers.l2(0.01)
    limit = k.module.constraints.MaxNorm(0.6)
    x = inputs = layers.Input((LENGTH, 4))
    x = layers.MultiHeadAttention(2, 2, kernel_regularizer=penalty, kernel_constraint=limit)(x, x)
    x = layers.Attention(use_scale=True)([x, x])
    x = layers.Bidirectional(
        layers.GRU(2, activity_regularizer=penalty, recurrent_constraint=limit)
    )(x)
    model = k.module.models.Model(inputs, x)
    model.compile(k.optimizers.Adam(0.01, epsilon=1e-4, clipnorm=0.2), "mse")
    return model, [numbers(LENGTH, 4)], [numbers(4)], []


def nested(k):
    """Fine-tuning: a frozen model inside another, with a batch norm that must stay as it is."""
    layers = k.module.layers
    base = chain(k, (4,), layers.Dense(4), layers.BatchNormalization())
    base.trainable = False
    inner = chain(k, (4,), layers.Dense(4, activation="tanh"), layers.Dense(4))
    model = chain(k, (4,), base, inner, layers.Dense(4))
    model.compile(k.optimizers.Adam(0.02), "mse")
    return model, [numbers(4)], [numbers(4)], []


def custom(k):
    def cubed(y_true, y_pred):
        return abs(y_true - y_pred) ** 3

    def signed(y_true, y_pred):
        return y_true - y_pred

    model = dense(k, 1, None)
    model.compile(k.optimizers.SGD(0.02), cubed, metrics=[signed, "mae"])
    return model, [numbers(4)], [numbers(1)], []


def first_cases():
    """Those that every Keras has."""
    return {
        "sgd": words("SGD", 0.1, momentum=0.9),
        "nesterov": words("SGD", 0.1, momentum=0.9, nesterov=True, clipvalue=0.02),
        "rmsprop": words("RMSprop", 0.02, epsilon=1e-3),
        "adagrad": words("Adagrad", 0.1, epsilon=1e-2),
        "adadelta": words("Adadelta", 1.0, epsilon=1e-3),
        "adam": words("Adam", 0.05, epsilon=1e-4, clipnorm=0.1),
        "adamax": words("Adamax", 0.05),
        "nadam": words("Nadam", 0.05),
        "softmax": classifier("softmax", "categorical_crossentropy", one_hot(3), scale=20),
        "sigmoid": classifier("sigmoid", "binary_crossentropy", flags(1), size=1, scale=3),
        "two_class": classifier("softmax", "binary_crossentropy", one_hot(2), size=2),
        "hinge": classifier(None, "squared_hinge", flags(3), metrics=["hinge"]),
        "regularized": regularized,
        "two_heads": two_heads(by_name=True),
        "tagger": tagger,
    }


def record(k, cases, folder, prefix):
    for name, case in cases.items():
        print(prefix, name, flush=True)
        k.module.backend.clear_session()
        _record(k, case, folder / f"{prefix}-{name}")


def _record(k, case, folder):
    random = np.random.RandomState(0)
    model, *makers = case(k)
    for layer in model.layers:  # initializers draw otherwise from run to run
        if getattr(getattr(layer, "kernel_initializer", None), "seed", None) != 1:
            layer.set_weights(
                [np.asarray(_drawn(random, weight)) for weight in layer.get_weights()]
            )
    batches = [
        [[make(random) for make in part] for part in makers]
        for _ in range(STEPS_BEFORE + STEPS_AFTER)
    ]
    for batch in batches[:STEPS_BEFORE]:
        _run(k, model, model.train_on_batch, batch)
    folder.mkdir()
    model.save(str(folder / f"model{k.suffix}"))
    batches = batches[STEPS_BEFORE:]
    results = _run(k, model, model.test_on_batch, batches[0])
    losses = [_run(k, model, model.train_on_batch, batch)["loss"] for batch in batches]
    if k.suffix == ".h5":
        model.save(str(folder / "last.h5"), include_optimizer=False)
    else:
        model.save_weights(str(folder / "last.weights.h5"))
    columns = zip(*([array for part in batch for array in part] for batch in batches))
    np.savez(
        folder / "train.npz", *map(np.stack, columns), losses=losses, results=json.dumps(results)
    )


def _drawn(random, weight):
    return (
        0.3 + 0.4 * random.rand(*weight.shape)
        if weight.ndim <= 1
        else 0.4 * random.randn(*weight.shape)
    )


def _run(k, model, method, batch):
    x, y, weights = (part[0] if len(part) == 1 else part or None for part in batch)
    if hasattr(model, "reset_metrics"):
        model.reset_metrics()
    if k.version >= (2, 4):
        results = method(x, y, sample_weight=weights, return_dict=True)
    else:
        values = method(x, y, sample_weight=weights)
        results = dict(zip(model.metrics_names, values if isinstance(values, list) else [values]))
    return {key: np.asarray(value).tolist() for key, value in results.items()}
