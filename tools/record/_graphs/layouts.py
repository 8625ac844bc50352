"""Running a channels-first graph on a CPU, where TensorFlow has only channels-last kernels."""

import tensorflow as tf


def channels_last(graph_def):
    """The graph, with each NCHW op turned into an NHWC one between two transposes."""
    rewritten = tf.GraphDef(versions=graph_def.versions)

    def transpose(name, source, order):
        value = tf.AttrValue(tensor=tf.make_tensor_proto(order))
        attributes = {"dtype": tf.AttrValue(type=tf.int32.as_datatype_enum), "value": value}
        rewritten.node.add(name=name + "/order", op="Const", attr=attributes)
        attributes = {"T": tf.AttrValue(type=tf.float32.as_datatype_enum)}
        rewritten.node.add(
            name=name, op="Transpose", input=[source, name + "/order"], attr=attributes
        )

    for original in graph_def.node:
        node = rewritten.node.add()
        node.CopyFrom(original)
        if "data_format" in node.attr and node.attr["data_format"].s == b"NCHW":
            node.attr["data_format"].s = b"NHWC"
            for key in {"strides", "ksize", "dilations"} & set(node.attr):
                values = node.attr[key].list.i
                values[:] = [values[axis] for axis in (0, 2, 3, 1)]
            node.name, node.input[0] = original.name + "/last", original.name + "/input"
            transpose(node.input[0], original.input[0], [0, 2, 3, 1])
            transpose(original.name, node.name, [0, 3, 1, 2])
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(rewritten, name="")
    return graph
