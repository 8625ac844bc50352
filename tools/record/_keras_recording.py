"""Saving the models of `_keras_cases` with one Keras, beside what it computes with them.

python _keras_recording.py PACKAGE FOLDER LABEL SUFFIX...
"""

import importlib
import json
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf
from _keras_cases import CASES, WHOLE, is_standalone

IS_EAGER = not tf.__version__.startswith("1.")


def listed(item):
    if isinstance(item, dict):
        return [item[key] for key in sorted(item)]
    return list(item) if isinstance(item, (list, tuple)) else [item]


def assemble(keras, name):
    if name in WHOLE:
        return WHOLE[name](keras, keras.layers)
    parts = CASES[name](keras, keras.layers)
    inputs, outputs = next(parts, None), []
    for number, build in enumerate(parts):
        try:
            built = listed(build())
            if keras.__version__.startswith("3.") and name.startswith(("attention", "masks")):
                # Some fail only when they run.
                trial = keras.models.Model(listed(inputs), built + listed(inputs))
                run(keras, trial, [draw(x, 2, 7, np.random) for x in trial.inputs], False)
            outputs += built
        except Exception as error:
            print(f"  {name} lacks output {number}: {' '.join(str(error).split())[:70]}")
    if name == "operations" and outputs and not IS_EAGER:  # HDF5 cannot hold both "a" and "a/b"
        for layer in keras.models.Model(listed(inputs), outputs).layers:
            layer._name = layer.name.replace("/", "_")
    return keras.models.Model(listed(inputs), outputs) if outputs else None


def randomize(model, rng):
    for layer in model.layers:
        if hasattr(layer, "layers"):
            randomize(layer, rng)
            continue
        values = []
        for weight, value in zip(layer.weights, layer.get_weights()):
            drawn = rng.randint(-8, 9, value.shape) / 12  # few values, which pack well
            drawn = np.abs(drawn) + 0.5 if "variance" in weight.name else drawn
            values.append(np.asarray(drawn).astype(value.dtype))
        layer.set_weights(values)
        getattr(layer, "finalize_state", lambda: None)()


def draw(tensor, batch, length, rng):
    shape = [getattr(size, "value", size) for size in tensor.shape]
    shape = [shape[0] or batch] + [size or length for size in shape[1:]]
    dtype = getattr(tensor.dtype, "name", tensor.dtype)
    if "ids" in tensor.name or (len(shape) == 2 and tensor.shape[1] is None and dtype == "float32"):
        ids = rng.randint(1, 5, shape) * (rng.rand(*shape) > 0.3)
        ids[:, 2] = 1
        return ids.astype(dtype)
    x = rng.randint(-16, 17, shape) / 8
    x = x * (rng.rand(*shape[:2], 1) > 0.3) if "padded" in tensor.name else x
    return x > -1 if dtype == "bool" else x.astype(dtype)


def run(keras, model, arrays, training):
    if IS_EAGER:
        given = [tf.constant(x) for x in arrays]
        is_named = isinstance(model.input, dict) if hasattr(model, "input_names") else False
        if is_named or isinstance(getattr(model, "_inputs_struct", None), dict):
            given = [{x.name: y for x, y in zip(model.inputs, given)}]
        outputs = model(given if len(given) > 1 else given[0], training=training)
        return [np.asarray(y) for y in listed(outputs)]
    backend = keras.backend
    updates = model.get_updates_for(model.inputs) if training else model.state_updates
    function = backend.function([*model.inputs, backend.learning_phase()], model.outputs, updates)
    return function([*arrays, int(training)])


def record(keras, name, folders):
    keras.backend.clear_session()
    if not IS_EAGER:  # or a session would look for kernels for cuDNN's ops, which never run
        options = tf.GraphOptions(place_pruned_graph=True)
        keras.backend.set_session(tf.Session(config=tf.ConfigProto(graph_options=options)))
    model, rng = assemble(keras, name), np.random.RandomState(zlib.crc32(name.encode()))
    if model is None:
        return
    randomize(model, rng)
    for suffix, folder in folders.items():
        folder.mkdir(parents=True)
        model.save(str(folder / f"model{suffix}"))
        (folder / "case.json").write_text(json.dumps({"path": f"model{suffix}"}))
    if name == "cudnn":
        model = WHOLE[name](keras, keras.layers, on_cpu=True)
        model.load_weights(str(folder / f"model{suffix}"))
    arrays = {}
    runs = [("a", 2, 7, False), ("b", 3, 10, False)]
    # An evaluation after a step of training shows what that did to the moving statistics.
    # Before TensorFlow had it, Keras began those anew whenever a model was loaded.
    if name.endswith("_train"):
        runs += [("train", 4, 7, True)] + [("after", 2, 7, False)] * (not is_standalone(keras))
    for label, batch, length, training in runs:
        inputs = [draw(x, batch, length, rng) for x in model.inputs]
        outputs = run(keras, model, inputs, training)
        arrays.update((f"{label}_in_{index}", x) for index, x in enumerate(inputs))
        arrays.update((f"{label}_out_{index}", y) for index, y in enumerate(outputs))
    for folder in folders.values():
        np.savez(folder / "io.npz", **arrays)


def main(package, folder, label, *suffixes):
    warnings.simplefilter("ignore")
    tf.get_logger().setLevel("ERROR")
    keras = tf.keras if package == "tf.keras" else importlib.import_module(package)
    print(label)
    for name in [*CASES, *WHOLE]:
        # The second format only tests how weights are found.
        own = (
            suffixes
            if name.startswith(("nested", "attention", "recurrent", *WHOLE))
            else suffixes[:1]
        )
        is_absent = {"dictionaries": not IS_EAGER, "cudnn": not hasattr(keras.layers, "CuDNNLSTM")}
        if is_absent.get(name):
            continue
        record(keras, name, {x: Path(folder, f"{name}-{label}{x}") for x in own})


if __name__ == "__main__":
    main(*sys.argv[1:])
