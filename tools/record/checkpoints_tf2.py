"""Record object-based checkpoints, a SavedModel and Keras 2 and 3 files, with their hashes."""

import io
import os
import shutil
import tempfile
import zipfile

import h5py
import keras
import numpy as np
import tensorflow as tf
import tf_keras
from _checkpoint_hashes import describe, fixture, write_expected


def trained(library, optimizer):
    """A model whose layers are not in alphabetical order, after three updates."""
    library.backend.clear_session()
    library.utils.set_random_seed(0)
    layers = library.layers
    model = library.Sequential(
        [
            library.Input((4, 2)),
            layers.Dense(3, name="zeta"),
            layers.Conv1D(3, 2, name="mid"),
            layers.BatchNormalization(name="alpha"),
            layers.Flatten(),
            layers.Dropout(0.1),
            layers.Dense(3, name="head"),
        ]
    )
    model.compile(optimizer, "mse", metrics=["mae"])
    model.fit(np.random.rand(6, 4, 2), np.random.rand(6, 3), batch_size=2, verbose=0)
    return model


def weight_hashes(variables):
    return [describe(variable.numpy(), "float32")["sha256"] for variable in variables]


def facts(model):
    """The model's own account: its weights in layer order, and those of them that train."""
    ordered = [weight for layer in model.layers for weight in layer.weights]
    return {
        "step": 3,
        "weights": weight_hashes(ordered),
        "trainable": weight_hashes(model.trainable_weights),
    }


def bundle_tensors(prefix, skip=()):
    reader = tf.train.load_checkpoint(prefix)
    dtypes = {k: v for k, v in reader.get_variable_to_dtype_map().items() if v.name not in skip}
    return {name: describe(reader.get_tensor(name), dtypes[name].name) for name in dtypes}


def hdf5_tensors(file):
    tensors = {}

    def visit(name, item):
        if isinstance(item, h5py.Dataset):
            tensors[name] = describe(item[()], item.attrs.get("dtype", item.dtype.name))

    with h5py.File(file) as hdf5:
        hdf5.visititems(visit)
    return tensors


def objects(library, optimizer):
    model = trained(library, optimizer)
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write("ckpt")
    write_expected("ckpt", "bundle", bundle_tensors("./ckpt"), **facts(model))


def keras_file(library, name, optimizer="adam"):
    model = trained(library, optimizer)
    (model.save_weights if "weights" in name else model.save)(name)
    if name.endswith(".keras"):
        weights = io.BytesIO(zipfile.ZipFile(name).read("model.weights.h5"))
        write_expected(name, "keras", hdf5_tensors(weights), **facts(model))
    else:
        write_expected(name, "hdf5", hdf5_tensors(name), **facts(model))


def keras_bfloat16():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, dtype="bfloat16")])
    model.save_weights("model.weights.h5")
    write_expected("model.weights.h5", "hdf5", hdf5_tensors("model.weights.h5"))


def saved_model():
    module = tf.Module()
    module.scale = tf.Variable([1.0, 2.0])
    module.wide = tf.Variable([2**32 - 1], dtype=tf.uint32)
    module.wider = tf.Variable([2**64 - 1], dtype=tf.uint64)
    tf.saved_model.save(module, ".")
    os.rmdir("assets")
    write_expected(".", "savedmodel", bundle_tensors("./variables/variables"))


def keras_export():
    """Its variables are only numbered, and one of them is the dropout's random state."""
    model = trained(keras, "adam")
    with tempfile.TemporaryDirectory() as folder:
        model.export(folder, verbose=False)
        shutil.copytree(os.path.join(folder, "variables"), ".", dirs_exist_ok=True)
    write_expected(
        "variables", "bundle", bundle_tensors("./variables"), weights=facts(model)["weights"]
    )


def variant():
    """An input pipeline's position is stored as a variant."""
    iterator = iter(tf.data.Dataset.range(3))
    tf.train.Checkpoint(iterator=iterator, w=tf.Variable([1.0])).write("ckpt")
    write_expected("ckpt", "bundle", bundle_tensors("./ckpt", skip=["variant"]))


def main():
    for name, record in {
        "objects_legacy": lambda: objects(tf_keras, tf_keras.optimizers.legacy.Adam()),
        "objects_keras2": lambda: objects(tf_keras, "adam"),
        "objects_keras3": lambda: objects(keras, "adam"),
        "keras2_model": lambda: keras_file(tf_keras, "model.h5"),
        "keras2_legacy": lambda: keras_file(
            tf_keras, "model.h5", tf_keras.optimizers.legacy.Adam()
        ),
        "keras3_archive": lambda: keras_file(keras, "model.keras"),
        "keras3_weights": lambda: keras_file(keras, "model.weights.h5", "rmsprop"),
        "keras3_bfloat16": keras_bfloat16,
        "keras3_export": keras_export,
        "saved_model": saved_model,
        "variant": variant,
    }.items():
        with fixture(name):
            record()


if __name__ == "__main__":
    main()
