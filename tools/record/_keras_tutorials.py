"""Models built as tutorials build them, saved after a step of training, with their outputs.

python _keras_tutorials.py PACKAGE FOLDER LABEL SUFFIX [CASE...]
"""

import importlib
import json
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import tensorflow as tf
from _keras_recording import IS_EAGER, draw, listed, randomize, run

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


@case
def seq2seq(k, L):
    source, target = L.Input((None,), name="ids_a"), L.Input((None,), name="ids_b")
    _, *states = L.LSTM(3, return_state=True)(L.Embedding(5, 3, mask_zero=True)(source))
    decoder = L.LSTM(3, return_sequences=True, return_state=True)
    y, _, _ = decoder(L.Embedding(5, 3, mask_zero=True)(target), initial_state=states)
    return k.Model([source, target], L.Dense(5, activation="softmax")(y))


@case
def siamese(k, L):
    x = L.Input((4, 4, 1))
    tower = k.Model(x, L.Dense(3)(L.Flatten()(L.BatchNormalization()(L.Conv2D(2, 3)(x)))))
    a, b = L.Input((4, 4, 1)), L.Input((4, 4, 1))
    return k.Model([a, b], L.Dense(1)(L.Dot(1, normalize=True)([tower(a), tower(b)])))


@case
def unet(k, L):
    x = L.Input((8, 8, 1))
    skip = L.Conv2D(2, 3, padding="same", activation="relu")(x)
    y = L.Conv2D(2, 3, padding="same")(L.MaxPooling2D()(skip))
    y = L.concatenate([L.Conv2DTranspose(2, 2, strides=2, padding="same")(y), skip], axis=3)
    return k.Model(x, L.Conv2D(1, 1, activation="sigmoid")(y))


def base_model(k, L):
    x = L.Input((6, 6, 3))
    y = L.BatchNormalization()(L.Conv2D(2, 3)(x))
    return k.Model(x, L.BatchNormalization()(L.Conv2D(2, 3)(y)), name="base")


@case
def transfer(k, L):
    base = base_model(k, L)
    base.trainable = False
    return k.Sequential([base, L.GlobalAveragePooling2D(), L.Dense(2)])


@case
def fine_tuning(k, L):
    base, x = base_model(k, L), L.Input((6, 6, 3))
    for layer in base.layers[:3]:
        layer.trainable = False
    return k.Model(x, L.Dense(2)(L.Flatten()(base(x))))


@case
def base_in_evaluation(k, L):
    base, x = base_model(k, L), L.Input((6, 6, 3))
    features = L.GlobalAveragePooling2D()(base(x, training=False))
    return k.Model(x, L.Dense(2)(L.BatchNormalization()(features)))


@case
def text(k, L):
    ids = L.Input((7,), name="ids", dtype="int32")
    steps = L.Bidirectional(L.LSTM(2, return_sequences=True))(L.Embedding(5, 3)(ids))
    scores = L.Activation("softmax")(L.Flatten()(L.Dense(1, activation="tanh")(steps)))
    y = L.multiply([steps, L.Permute((2, 1))(L.RepeatVector(4)(scores))])
    return k.Model(ids, L.Dense(1)(L.GlobalMaxPooling1D()(y)))


@case
def video(k, L):
    frames = k.Sequential([L.Conv2D(2, 3), L.MaxPooling2D(), L.Flatten()])
    return k.Sequential([L.TimeDistributed(frames, input_shape=(3, 6, 6, 1)), L.LSTM(2)])


@case
def wide_and_deep(k, L):
    wide, deep, ids = L.Input((3,), name="wide"), L.Input((2,)), L.Input((3,), name="ids")
    hidden = L.Dense(2)(L.concatenate([deep, L.Flatten()(L.Embedding(5, 2)(ids))]))
    main = L.Dense(1, name="main")(L.concatenate([wide, hidden]))
    return k.Model([wide, deep, ids], [main, L.Dense(1, name="aux")(hidden)])


@case
def shared_layer(k, L):
    shared, (a, b, x) = L.Dense(3, name="shared"), (L.Input((3,)) for _ in range(3))
    first, second = k.Model(a, L.Dense(3)(shared(a))), k.Model(b, shared(L.Dense(3)(b)))
    return k.Model(x, shared(L.add([first(x), second(x)])))


@case
def shared_model(k, L):
    tower = k.Sequential([L.Dense(3, input_shape=(3,)), L.BatchNormalization()], name="tower")
    first, second = (k.Sequential([tower, L.Dense(2)]) for _ in range(2))
    x = L.Input((3,))
    return k.Model(x, L.add([first(x), second(x)]))


@case
def used_before(k, L):
    """As in a GAN: the inner models are also called in models that are not saved."""
    z, x = L.Input((3,)), L.Input((3,))
    generator, critic = k.Model(z, L.Dense(3)(z)), k.Model(x, L.Dense(2)(x))
    critic(generator(L.Input((3,))))
    a, b = L.Input((3,)), L.Input((3,))
    return k.Model([a, b], [critic(generator(a)), L.Dense(1)(critic(b))])


@case
def cut_from_another(k, L):
    whole = base_model(k, L)
    return k.Model(whole.input, L.Dense(2)(whole.layers[2].output))


@case
def slashes(k, L):
    x = L.Input((4, 4, 1))
    y = L.BatchNormalization(name="conv1/bn")(L.Conv2D(2, 3, name="conv1/conv")(x))
    return k.Model(x, L.Dense(2, name="head/conv1")(y))


@case
def saved_again(k, L):
    x = L.Input((6, 6, 3))
    model = k.Model(x, L.Dense(2)(base_model(k, L)(x)))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/x.{'keras' if k.__version__.startswith('3') else 'h5'}"
        model.save(path)
        return k.models.load_model(path)


@case
def no_input_shape(k, L):
    model = k.Sequential([L.Flatten(), L.Dense(3), L.BatchNormalization(), L.Dense(2)])
    model.build((None, 2, 3))
    return model


@case
def shared_deeper(k, L):
    shared, (a, b, c, x) = L.Dense(3, name="shared"), (L.Input((3,)) for _ in range(4))
    first, second = k.Model(a, L.Dense(3)(shared(a))), k.Model(b, shared(L.Dense(3)(b)))
    return k.Model(x, L.Dense(2)(k.Model(c, second(first(c)))(x)))


@case
def tied_embedding(k, L):
    table, lstm = L.Embedding(5, 3, mask_zero=True), L.Bidirectional(L.LSTM(2))
    inputs = [L.Input((None,), name=f"ids_{number}") for number in range(4)]
    towers = [k.Model(x, L.Dense(2)(lstm(table(x)))) for x in inputs[:2]]
    return k.Model(inputs[2:], L.add([tower(x) for tower, x in zip(towers, inputs[2:])]))


@case
def dictionary_inside(k, L):
    b, a, x = L.Input((3,)), L.Input((3,)), L.Input((3,))
    inner = k.Model({"b": b, "a": a}, {"z": L.subtract([b, a]), "y": L.Dense(3)(a)})
    found = inner({"b": x, "a": L.Dense(3)(x)})
    return k.Model(x, L.subtract([found["z"], found["y"]]))


@case
def called_by_names(k, L):
    b, a = L.Input((3,), name="b"), L.Input((3,), name="a")
    inner, x = k.Model([b, a], L.Dense(2)(L.subtract([b, a]))), L.Input((3,))
    return k.Model(x, inner({"a": x, "b": L.Dense(3)(x)}))


@case
def keywords(k, L):
    x, y = L.Input((3, 4)), L.Input((3, 4))
    inner = k.Model(y, L.Dense(4)(inputs=y))
    attended = L.MultiHeadAttention(2, 2)(query=x, value=inner(inputs=x), key=x)
    return k.Model(x, L.BatchNormalization()(L.Add()(inputs=[attended, x])))


@case
def mask_for_a_model(k, L):
    x, allowed, y = L.Input((5, 3)), L.Input((5,), dtype="bool"), L.Input((5, 3))
    return k.Model([x, allowed], k.Model(y, L.GRU(2)(y))(x, mask=allowed))


@case
def functions(k, L):
    x = L.Input((4, 3))
    ops = getattr(k, "ops", tf)
    mean = ops.mean if ops is not tf else tf.reduce_mean
    y = L.Dense(3)(x / 2.0 - 1)
    y = (1 - ops.tanh(y)) * y[:, -1:, :] + ops.exp(-0.5 * y**2)
    return k.Model(x, mean(y[..., ::-1], axis=1) + ops.reshape(y, (-1, 12))[:, 3:6])


@case
def lambda_first(k, L):
    scale = L.Lambda(lambda x: x / 2 - 0.5, input_shape=(6, 6, 3), name="scale")
    layers = [L.Cropping2D(((1, 0), (0, 0))), L.Conv2D(2, 3), L.BatchNormalization(), L.Flatten()]
    return k.Sequential([scale, *layers, L.Dense(1)])


@case
def lambda_of_two(k, L):
    """A variational encoder, with the noise held at 1."""
    x = L.Input((4,))
    moments = [L.Dense(4)(x), L.Dense(4)(x)]
    z = L.Lambda(lambda pair: pair[0] + 2.0 ** pair[1], name="sample")(moments)
    image = L.Reshape((2, 2, 1))(L.BatchNormalization()(z))
    return k.Model(x, L.Conv2DTranspose(1, 2)(image))


def record(keras, name, folder, suffix):
    keras.backend.clear_session()
    model, rng = CASES[name](keras, keras.layers), np.random.RandomState(0)
    randomize(model, rng)
    model.compile("adam", "mse")
    inputs = [draw(x, 2, 7, rng) for x in model.inputs]
    targets = [np.ones_like(y) for y in run(keras, model, inputs, False)]
    batch = [part if part[1:] else part[0] for part in (inputs, targets)]
    model.train_on_batch(*batch)
    folder.mkdir(parents=True)
    model.save(str(folder / f"model{suffix}"))
    (folder / "case.json").write_text(json.dumps({"path": f"model{suffix}"}))
    arrays = {f"target_{index}": y for index, y in enumerate(targets)}
    for label, given in ("a", inputs), ("b", [draw(x, 3, 10, rng) for x in model.inputs]):
        outputs = run(keras, model, given, False)
        arrays.update((f"{label}_in_{index}", x) for index, x in enumerate(given))
        arrays.update((f"{label}_out_{index}", y) for index, y in enumerate(outputs))
    trained = {id(weight): weight for weight in model.trainable_weights}
    arrays["trained"] = sum(int(np.prod(weight.shape)) for weight in trained.values())
    arrays["losses"] = []
    for _ in range(3):
        getattr(model, "reset_metrics", lambda: None)()
        arrays["losses"].append(listed(model.train_on_batch(*batch))[0])
    np.savez(folder / "io.npz", **arrays)


def main(package, folder, label, suffix, *names):
    warnings.simplefilter("ignore")
    tf.get_logger().setLevel("ERROR")
    if IS_EAGER:
        tf.config.run_functions_eagerly(True)
    keras = importlib.import_module(package)
    for name in names or CASES:
        if name != "slashes" or not keras.__version__.startswith("3."):  # which allows none
            record(keras, name, Path(folder, f"{name}-{label}{suffix}"), suffix)


if __name__ == "__main__":
    main(*sys.argv[1:])
