"""How a case of a single op is declared and recorded."""

import tempfile
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import tensorflow.compat.v1 as tf
from _archive import pack

from _graphs.layouts import channels_last

CASES = defaultdict(list)


def case(op, *inputs, gradients=True, **settings):
    """A case of a raw op. Arrays are fed, in the order of its arguments; settings are constants."""
    raw = getattr(tf.raw_ops, op)
    code = raw.__wrapped__.__code__
    names = [name for name in code.co_varnames[: code.co_argcount] if name not in settings]
    built(op, lambda *xs: raw(**dict(zip(names, xs)), **settings), *inputs, gradients=gradients)


def built(op, build, *inputs, gradients=True):
    """A case whose graph, which holds the op, is made by a function of the fed arrays."""
    CASES[op].append((build, inputs, gradients))


def words(text):
    return text.split()


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def noise(*shape, seed=0, dtype=np.float32):
    """Values with no ties, coarse enough to compress well."""
    size = int(np.prod(shape))
    order = np.random.RandomState(zlib.crc32(repr((shape, seed)).encode())).permutation(size)
    step = 2.0 ** -np.ceil(np.log2(max(size, 4) / 4))
    return ((order - size / 2 + 0.25) * step).reshape(shape).astype(dtype)


def weighted_sum(outputs):
    """A sum in which each element has a weight of its own: the cosine of its position."""
    total = tf.constant(0.0)
    for output in outputs:
        parts = [tf.real(output), tf.imag(output)] if output.dtype.is_complex else [output]
        for offset, part in enumerate(part for part in parts if part.dtype.is_floating):
            flat = tf.cast(tf.reshape(part, [-1]), tf.float32)
            total += tf.reduce_sum(flat * tf.cos(tf.to_float(tf.range(tf.size(flat)) + offset)))
    return total


def record(build, arrays, stem, gradients=True, free=()):
    """Write the graph and its tensors beside `stem`, and return the graph.

    The inputs' axes in `free` are declared without a size.
    """
    with tf.Graph().as_default() as graph:
        feed = {}
        for index, array in enumerate(map(np.asarray, arrays)):
            shape = [None if axis in free else size for axis, size in enumerate(array.shape)]
            tf.placeholder(array.dtype, shape, f"in_{index}")
            feed[f"in_{index}:0"] = array
        results = tf.nest.flatten(build(*map(graph.get_tensor_by_name, feed)))
        results = [tf.identity(y, f"out_{index}") for index, y in enumerate(results)]
    forward = graph.as_graph_def()
    fetches = {y.op.name: y.name for y in results}
    is_first = any(
        node.attr["data_format"].s == b"NCHW" for node in forward.node if "data_format" in node.attr
    )
    with tf.Session(
        graph=channels_last(forward) if is_first else graph, config=_plain()
    ) as session:
        if gradients:
            find = session.graph.get_tensor_by_name
            fetches.update(_gradients([*map(find, fetches.values())], [*map(find, feed)]))
        tensors = session.run(fetches, feed)
    stem.with_suffix(".pb").write_bytes(forward.SerializeToString(deterministic=True))
    np.savez(stem.with_suffix(".npz"), **{k[:-2]: x for k, x in feed.items()}, **tensors)
    return forward


def _gradients(outputs, inputs):
    try:
        gradients = tf.gradients(weighted_sum(outputs), inputs)
    except LookupError:  # the op has no gradient
        return {}
    return {
        f"grad_{index}": tf.zeros_like(x) if gradient is None else tf.convert_to_tensor(gradient)
        for index, (x, gradient) in enumerate(zip(inputs, gradients))
        if x.dtype.is_floating
    }


def _plain():
    """Run the ops as they are written. That is also quicker than optimizing such small graphs."""
    config = tf.ConfigProto(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = tf.OptimizerOptions.L0
    return config


def record_all(archive):
    """Record every case so far, and pack them."""
    with tempfile.TemporaryDirectory() as root:
        for op, cases in CASES.items():
            for number, (build, inputs, gradients) in enumerate(cases):
                graph = record(build, inputs, Path(root, f"{op}-{number}"), gradients)
                assert any(node.op == op for node in graph.node), op
        pack(Path(root), archive)
