"""TensorFlow's side of bench_translated.py, on either major version.

It keeps a model loaded between rounds. Each line of standard input is a request in JSON, which
gets one line of standard output.
"""

import json
import os
import sys
import time
import zipfile
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

OPSET = 13 if tf.__version__.startswith("1.") else 18  # what its tf2onnx writes best


def arrays(file, prefix):
    with np.load(str(file)) as recorded:
        count = sum(key.startswith(prefix) for key in recorded)
        return [recorded[f"{prefix}{index}"] for index in range(count)]


def node_of(tensor):
    return tensor.lstrip("^").partition(":")[0]


def read_meta_graph(path, kind):
    """The MetaGraph, and the prefix of its checkpoint if it has one."""
    if kind == "saved_model":
        saved = saved_model_pb2.SavedModel.FromString((path / "saved_model.pb").read_bytes())
        return saved.meta_graphs[0], str(path / "variables/variables")
    if kind == "meta":
        return meta_graph_pb2.MetaGraphDef.FromString(path.read_bytes()), str(path.with_suffix(""))
    graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    return meta_graph_pb2.MetaGraphDef(graph_def=graph_def), None


def cut(graph_def, targets, sources):
    """What `targets` need, with each tensor in `sources` replaced by the node given for it."""
    nodes = {node.name: node for node in [*graph_def.node, *sources.values()]}
    kept, waiting = {}, [node_of(target) for target in targets]
    waiting += [node.name for node in sources.values()]
    while waiting:
        node = nodes[waiting.pop()]
        if node.name in kept:
            continue
        kept[node.name], node.device = node, ""
        for hint in {"_class", "_output_shapes"} & set(node.attr):
            del node.attr[hint]
        for index, tensor in enumerate(node.input):
            source = sources.get(tensor if ":" in tensor else f"{tensor}:0")
            node.input[index] = tensor if source is None else source.name
        waiting += map(node_of, node.input)
    return tf.compat.v1.GraphDef(
        node=kept.values(), versions=graph_def.versions, library=graph_def.library
    )


class SessionModel:
    """A TensorFlow 1 graph. Fixed tensors become constants, which Grappler and tf2onnx can fold."""

    def __init__(self, folder, case, train, threads):
        meta, prefix = read_meta_graph(folder / case["path"], case["kind"])
        job = case["train"] if train else case
        fed = arrays(folder / "train.npz", "step0_in_") if train else None
        others = fed or arrays(folder / "io.npz", "a_in_")
        fed = fed or arrays(folder / "io.npz", "b_in_")
        sources = {}
        with tf.Graph().as_default():
            for index, (name, x, other) in enumerate(zip(job["inputs"], fed, others)):
                shape = [a if a == b else None for a, b in zip(x.shape, other.shape)]
                sources[name] = tf.placeholder(x.dtype, shape, f"given_{index}").op.node_def
            for index, (name, value) in enumerate(job["fixed"].items()):
                sources[name] = tf.constant(value, name=f"fixed_{index}").op.node_def
        self.fetches = [job["loss"], job["op"]] if train else job["outputs"]
        self.feed = {f"given_{index}:0": x for index, x in enumerate(fed)}
        restore = [meta.saver_def.restore_op_name] if prefix else []
        self.graph_def = cut(meta.graph_def, self.fetches + restore, sources)
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(self.graph_def, name="")
        config = tf.ConfigProto(
            intra_op_parallelism_threads=threads, inter_op_parallelism_threads=threads
        )
        self.session = tf.Session(graph=graph, config=config)
        if prefix:
            self.session.run(restore, {meta.saver_def.filename_tensor_name: prefix})

    def __call__(self):
        return self.session.run(self.fetches, self.feed)

    def to_onnx(self):
        from tf2onnx import convert, tf_loader

        names = {"input_names": list(self.feed), "output_names": self.fetches}
        with self.session.graph.as_default():
            frozen = tf_loader.freeze_session(self.session, **names)
        return convert.from_graph_def(frozen, opset=OPSET, **names)[0]


class FunctionModel:
    """A SavedModel's signature or a Keras model, as a traced function."""

    def __init__(self, folder, case):
        path, self.case = folder / case["path"], case
        fed, others = (arrays(folder / "io.npz", f"{size}_in_") for size in "ba")
        shapes = [
            [a if a == b else None for a, b in zip(x.shape, other.shape)]
            for x, other in zip(fed, others)
        ]
        self.specs = [
            tf.TensorSpec(shape, x.dtype, f"given_{index}")
            for index, (shape, x) in enumerate(zip(shapes, fed))
        ]
        self.model = load_keras(path) if case["kind"] == "keras" else tf.saved_model.load(str(path))
        self.function = tf.function(self.forward, input_signature=self.specs, autograph=False)
        self.traced, self.inputs = self.function.get_concrete_function(), [*map(tf.constant, fed)]

    def forward(self, *inputs):
        if self.case["kind"] == "keras":
            given = list(inputs) if len(inputs) > 1 else inputs[0]
            return tf.nest.flatten(self.model(given, training=False))
        signature = self.model.signatures[self.case["signature"]]
        results = signature(**dict(zip(self.case["inputs"], inputs)))
        return [results[name] for name in self.case["outputs"]]

    def __call__(self):
        return self.traced(*self.inputs)

    def to_onnx(self):
        from tf2onnx import convert

        return convert.from_function(self.function, self.specs, opset=OPSET)[0]


class KerasStep:
    """A compiled Keras model's traced training step, on its recorded inputs."""

    def __init__(self, folder, case):
        self.model = load_keras(folder / case["path"], compile=True)
        (x,), (y,) = (arrays(folder / "io.npz", f"b_{side}_") for side in ("in", "out"))
        y = np.roll(y, 1)  # labels of the right kind, which the model does not yet predict
        if "sparse" in str(getattr(self.model, "loss", None)):
            y = y.argmax(-1)
        self.batch = tf.constant(x), tf.constant(y)
        self.function = tf.function(self.model.train_step)

    def __call__(self):
        return self.function(self.batch)


def load_keras(path, compile=False):
    if zipfile.is_zipfile(path):
        import keras
    else:
        import tf_keras as keras
    return keras.models.load_model(path, compile=compile)


class Server:
    def __init__(self, threads):
        self.threads, self.model = threads, None
        if not tf.__version__.startswith("1."):
            tf.config.threading.set_intra_op_parallelism_threads(threads)
            tf.config.threading.set_inter_op_parallelism_threads(threads)

    def load(self, folder, train):
        folder = Path(folder)
        case = json.loads((folder / "case.json").read_text())
        if case["tensorflow"] == 1:
            self.model = SessionModel(folder, case, train, self.threads)
        else:
            self.model = (KerasStep if train else FunctionModel)(folder, case)

    def record(self, path):
        """Write a Keras model's batch as a graph's train.npz holds it, and return its test loss."""
        x, y = self.model.batch
        np.savez(path, step0_in_0=x, step0_in_1=y)
        return float(self.model.model.test_step((x, y))["loss"])

    def time(self, calls, clock):
        """The mean seconds of a call, by the function of `time` that `clock` names."""
        now = getattr(time, clock)
        start = now()
        for _ in range(calls):
            self.model()
        return (now() - start) / calls

    def export(self, path):
        """Write the model by tf2onnx, or return why that fails."""
        try:
            Path(path).write_bytes(self.model.to_onnx().SerializeToString())
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    server = Server(int(sys.argv[1]))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(server, method)(*arguments)), file=answers, flush=True)
