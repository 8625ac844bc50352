"""Record small TensorFlow 2 SavedModels for tests/translation, with their outputs at two sizes.

The folders are laid out as those of graphs.py. One loaded model gives `a` and then `b`, so its
state carries over. `trained` is its output for `b` after a call on `a` in training mode.
Given names, it records only those.
"""

import json
import shutil
import sys
import tempfile
import zlib
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from _archive import FIXTURES, pack
from _graphs.saved_keras import MODELS
from _graphs.saved_modules import MODULES

ARCHIVE = "../translation/saved_models.tar.xz"
SIZES = {"a": {"B": 2, "T": 4}, "b": {"B": 3, "T": 7}}


def tensor_spec(name, shape, dtype="float32"):
    return tf.TensorSpec([None if isinstance(n, str) else n for n in shape], dtype, name)


def draw(which, random, name, shape, dtype="float32"):
    shape = [SIZES[which].get(size, size) for size in shape]
    if dtype == "float32":
        return (np.round(random.randn(*shape) * 16) / 16).astype(dtype)
    if not shape:
        return np.array(which == "b", dtype)
    return random.randint(4, size=shape).astype(dtype)


def set_variables(variables, random):
    """Coarse values compress well, and no bias or statistic is left at its neutral start."""
    for variable in (x for x in variables if "float" in str(x.dtype)):
        shape = list(variable.shape)
        value = random.randn(*shape) / np.sqrt(max(np.prod(shape[:-1]) / 2, 4))
        if "variance" in variable.name or "gamma" in variable.name:
            value = 0.5 + np.abs(value)
        variable.assign(np.round(value * 32) / 32)


def save_module(kind, specs, signature, path, random):
    module = kind()
    set_variables(module.variables, random)
    function = tf.function(module.__call__, input_signature=[tensor_spec(*x) for x in specs])
    if signature == "__call__":
        module.__call__ = function
    tf.saved_model.save(module, path, {} if signature == "__call__" else {signature: function})


def save_keras(library, build, spec, path, random):
    library.backend.clear_session()
    given = tensor_spec(*spec)
    x = library.Input(given.shape[1:], given.shape[0], dtype=given.dtype.name, name=given.name)
    model = library.Model(x, build(library, x))
    set_variables(model.weights, random)
    if library is keras:
        model.export(path, verbose=False, input_signature=[given])
    else:
        model.save(path)


def record(name, save, specs, signature, folder):
    random, path = np.random.RandomState(zlib.crc32(name.encode())), str(folder / "model")
    save(path, random)
    (folder / "model/fingerprint.pb").unlink()  # it differs from run to run
    loaded, arrays = tf.saved_model.load(path), {}
    function = loaded.__call__ if signature == "__call__" else loaded.signatures[signature]
    case = {"path": "model", "inputs": [spec[0] for spec in specs]}
    for which in SIZES if specs[0][-1] != "string" else ():
        xs = {spec[0]: draw(which, random, *spec) for spec in specs}
        ys = function(**{key: tf.constant(x) for key, x in xs.items()})
        ys = ys if isinstance(ys, dict) else {f"output_{n}": y for n, y in enumerate(ys)}
        case["outputs"] = sorted(ys)
        arrays |= {f"{which}_in_{n}": x for n, x in enumerate(xs.values())}
        arrays |= {f"{which}_out_{n}": ys[key].numpy() for n, key in enumerate(sorted(ys))}
    if name in ("keras2-convnet", "keras2-video"):
        arrays["training"] = loaded(arrays["a_in_0"], training=True).numpy()
        arrays["trained"] = loaded(arrays["b_in_0"], training=False).numpy()
    np.savez(folder / "io.npz", **arrays)
    (folder / "case.json").write_text(json.dumps(case))


def cases():
    for name, (kind, specs, signature) in MODULES.items():
        save = partial(save_module, kind, specs, signature)
        yield f"module-{name.lower()}", save, specs, signature
    for name, (build, spec, versions) in MODELS.items():
        for version in versions:
            save = partial(save_keras, keras if version == 3 else tf_keras, build, spec)
            yield f"keras{version}-{name}", save, [spec], "serving_default"


def main(names):
    with tempfile.TemporaryDirectory() as root:
        if names:
            shutil.unpack_archive(str(FIXTURES / ARCHIVE), root)
        for name, *rest in cases():
            if name in names or not names:
                shutil.rmtree(Path(root, name), ignore_errors=True)
                record(name, *rest, Path(root, name))
        pack(Path(root), ARCHIVE)


if __name__ == "__main__":
    main(sys.argv[1:])
