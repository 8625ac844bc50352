"""Record small TensorFlow 1.15 models for tests/translation, each with its outputs at two sizes.

A model's folder holds `case.json` (the file to open, the inputs, outputs and fixed values) and
`io.npz` (`a_in_0`, `a_out_0`, `b_in_0`, ...). Given names, it records only those.
"""

import json
import shutil
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf
from _archive import FIXTURES, pack
from _graphs import control_flow, feedforward, recurrent  # noqa: F401
from _graphs.cases import MODELS
from _graphs.layouts import channels_last

ARCHIVE = "../translation/models.tar.xz"
SIZES = {"a": {"B": 2, "T": 4, "H": 8, "W": 9}, "b": {"B": 3, "T": 7, "H": 11, "W": 12}}


def draw(spec, sizes, random):
    shape = [sizes.get(size, size) for size in spec.shape]
    if spec.high is None:
        return (np.round(random.randn(*shape) * 16) / 16).astype(spec.dtype)
    if spec.high in sizes:  # lengths, of which none is the whole sequence at the second size
        longest = sizes[spec.high] - (sizes is SIZES["b"])
        return np.array([longest, 1, 3][: shape[0]], spec.dtype)
    return random.randint(spec.high, size=shape).astype(spec.dtype)


def set_variables(session, random):
    """Coarse values compress well, and no bias or statistic is left at its neutral start."""
    for variable in tf.global_variables():
        if variable.dtype.is_floating:
            shape = variable.shape.as_list()
            value = random.randn(*shape) / np.sqrt(max(np.prod(shape[:-1]) / 2, 4))
            if any(word in variable.name for word in ("variance", "gamma", "Squeeze_1")):
                value = 0.5 + np.abs(value)
            variable.load(np.round(value * 32) / 32, session)


def save(session, kind, folder, inputs, outputs):
    """Write the model as this kind of file, and return the path to open."""
    as_text = kind.endswith("_text")
    if kind.startswith("frozen"):
        names = [output.op.name for output in outputs]
        graph = tf.graph_util.convert_variables_to_constants(session, session.graph_def, names)
        name = "frozen.pbtxt" if as_text else "frozen.pb"
        tf.io.write_graph(graph, str(folder), name, as_text)
        return name
    if kind.startswith("saved_model"):
        signature = tf.saved_model.predict_signature_def(
            {x.op.name: x for x in inputs}, {y.op.name: y for y in outputs}
        )
        builder = tf.saved_model.Builder(str(folder / "export"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"serving_default": signature})
        builder.save(as_text)
        return "export"
    saver = tf.train.Saver(save_relative_paths=True)
    saver.save(session, str(folder / "run/model.ckpt"), write_meta_graph=kind != "estimator")
    if kind == "estimator":
        tf.io.write_graph(
            session.graph.as_graph_def(add_shapes=True), str(folder / "run"), "graph.pbtxt"
        )
        return "run"
    return "run/model.ckpt.meta"


def record(name, model, folder):
    random = np.random.RandomState(zlib.crc32(name.encode()))
    tf.keras.backend.clear_session()
    with tf.Graph().as_default() as graph, tf.Session() as session:
        inputs = [
            tf.placeholder(x.dtype, [None if isinstance(n, str) else n for n in x.shape], x.name)
            for x in model.inputs
        ]
        tf.get_variable_scope().set_use_resource(model.resource)
        outputs = [tf.identity(y, "output") for y in tf.nest.flatten(model.build(*inputs))]
        tf.train.get_or_create_global_step()  # a Saver refuses a graph without variables
        fixed = dict(graph.get_collection("fixed"))
        graph.clear_collection("fixed")
        session.run(tf.global_variables_initializer())
        set_variables(session, random)
        folder.mkdir()
        path = save(session, model.kind, folder, inputs, outputs)
        names = [[tensor.name for tensor in tensors] for tensors in (inputs, outputs)]
        runner = session
        if model.kind == "channels_first":
            nodes = [output.op.name for output in outputs]
            frozen = tf.graph_util.convert_variables_to_constants(session, session.graph_def, nodes)
            runner = tf.Session(graph=channels_last(frozen))
        arrays = {}
        for which, sizes in SIZES.items():
            xs = [draw(spec, sizes, random) for spec in model.inputs]
            ys = runner.run(names[1], {**dict(zip(names[0], xs)), **fixed})
            assert all(np.isfinite(y).all() for y in ys), name
            arrays.update({f"{which}_in_{index}": x for index, x in enumerate(xs)})
            arrays.update({f"{which}_out_{index}": y for index, y in enumerate(ys)})
    np.savez(folder / "io.npz", **arrays)
    case = {"path": path, "inputs": names[0], "outputs": names[1], "fixed": fixed}
    (folder / "case.json").write_text(json.dumps(case))


def main(names):
    with tempfile.TemporaryDirectory() as root:
        if names:
            shutil.unpack_archive(str(FIXTURES / ARCHIVE), root)
        for name in names or MODELS:
            shutil.rmtree(Path(root, name), ignore_errors=True)
            record(name, MODELS[name], Path(root, name))
        pack(Path(root), ARCHIVE)


if __name__ == "__main__":
    main(sys.argv[1:])
