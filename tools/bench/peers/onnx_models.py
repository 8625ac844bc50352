"""Write three TensorFlow 1.15 models into a folder, each as a checkpoint and by tf2onnx."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf
from tf2onnx import convert, optimizer, tfonnx


def mlp(x):
    for units in (256, 128):
        x = tf.layers.dense(x, units, tf.nn.relu)
    return tf.layers.dense(x, 10)


def convnet(x):
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        x = tf.layers.conv2d(x, filters, 3, stride, "same")
        x = tf.nn.relu(tf.layers.batch_normalization(x))
    return tf.layers.dense(tf.layers.flatten(tf.layers.max_pooling2d(x, 3, 2, "same")), 10)


def lstm(x):
    outputs, _ = tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(128), x, dtype=tf.float32)
    return tf.layers.dense(outputs[:, -1], 10)


def write(build, shape, folder):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        tf.identity(build(tf.placeholder(tf.float32, [None, *shape], "x")), "y")
        session.run(tf.global_variables_initializer())
        # No bias stays at zero, where an exporter could drop it.
        for variable in tf.global_variables():
            if len(variable.shape) == 1:
                variable.load(np.random.uniform(0.1, 0.5, variable.shape.as_list()), session)
        tf.train.Saver().save(session, str(folder / f"{build.__name__}.ckpt"))
        frozen = tf.graph_util.convert_variables_to_constants(session, graph.as_graph_def(), ["y"])
    names = {"input_names": ["x:0"], "output_names": ["y:0"], "opset": 13}
    if build is lstm:
        # Its usual first pass through Grappler hides the LSTM from it, and leaves a slower Scan.
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(frozen, name="")
            model = optimizer.optimize_graph(tfonnx.process_tf_graph(graph, **names)).make_model("")
    else:
        model, _ = convert.from_graph_def(frozen, **names)
    (folder / f"{build.__name__}-tf2onnx.onnx").write_bytes(model.SerializeToString())


if __name__ == "__main__":
    for build, shape in ((mlp, [784]), (convnet, [32, 32, 3]), (lstm, [None, 32])):
        write(build, shape, Path(sys.argv[1]))
