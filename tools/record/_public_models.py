"""What TensorFlow 1.15 computes with four public checkpoints, on random inputs.

BERT runs from its own graph. The others come with none, so their layers are declared here under
the checkpoints' names, and TensorFlow restores them.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf

keras, layers = tf.keras, tf.layers


def bert(folder, random):
    prefix = str(folder / "bert-tiny/files/bert_model.ckpt")
    stored = tf.MetaGraphDef.FromString(Path(prefix + ".meta").read_bytes()).graph_def
    for node in stored.node:  # its input pipeline has operations that TensorFlow has since dropped
        if node.op == "IteratorGetNext":
            node.input[0] = "iterator"
        node.attr.pop("_class", None)
    stored.node.add(name="iterator", op="Placeholder").attr[
        "dtype"
    ].type = tf.resource.as_datatype_enum
    ends = {
        "pooled": "bert/pooler/dense/Tanh",
        "next_sentence": "cls/seq_relationship/BiasAdd",
        "vocabulary": "cls/predictions/BiasAdd",
    }
    tf.import_graph_def(tf.graph_util.extract_sub_graph(stored, list(ends.values())), name="")
    graph = tf.get_default_graph()
    tensor = graph.get_tensor_by_name
    words, visible, kinds = (tensor(f"IteratorGetNext:{index}") for index in (0, 1, 6))
    picked = tensor("GatherV2:0").op.inputs[1]
    batch, length = words.shape.as_list()
    inputs = {
        "words": random.randint(15, size=(batch, length)),
        "kinds": random.randint(2, size=(batch, length)),
    }
    feed = {words: inputs["words"], kinds: inputs["kinds"], visible: np.ones((batch, length))}
    feed[picked] = np.arange(picked.shape[0].value) % words.shape.num_elements()
    for op in graph.get_operations():  # it is the training graph, so dropout is bypassed
        if op.name.endswith("/dropout/mul"):
            kept, mask = op.inputs
            feed[mask] = np.ones(mask.shape.as_list())
            feed[kept.op.inputs[1]] = 1.0
        elif op.type == "VariableV2":
            feed[op.outputs[0]] = tf.train.load_variable(prefix, op.name)
    with tf.Session() as session:
        return {**inputs, **session.run({key: f"{name}:0" for key, name in ends.items()}, feed)}


def phasenet(folder, random):
    def block(x, convolve, filters, stride, kernel_name, norm_name, use_bias=False):
        x = convolve(x, filters, (7, 1), (stride, 1), "same", use_bias=use_bias, name=kernel_name)
        return tf.nn.relu(layers.batch_normalization(x, name=norm_name))

    waves = random.randn(1, 512, 1, 3).astype(np.float32)
    x = block(tf.constant(waves), layers.conv2d, 8, 1, "Input/input_conv", "Input/input_bn", True)
    skips = []
    for depth in range(5):
        with tf.variable_scope(f"DownConv_{depth}"):
            filters, n = 8 * 2**depth, depth + 1
            x = block(x, layers.conv2d, filters, 1, f"down_conv1_{n}", f"down_bn1_{n}")
            skips.append(x)
            if depth < 4:
                x = block(x, layers.conv2d, filters, 4, f"down_conv3_{n}", f"down_bn3_{n}")
    for depth in range(3, -1, -1):
        with tf.variable_scope(f"UpConv_{depth}"):
            filters, n = 8 * 2**depth, depth + 1
            x = block(x, layers.conv2d_transpose, filters, 4, f"up_conv0_{n}", f"up_bn0_{n}")
            x = tf.concat([skips[depth], x], -1)
            x = block(x, layers.conv2d, filters, 1, f"up_conv1_{n}", f"up_bn1_{n}")
    logits = layers.conv2d(x, 3, 1, name="Output/output_conv")
    prefix = folder / "phasenet-unet/files/model_95.ckpt"
    return {"waves": waves[:, :, 0], "logits": restored(prefix, logits[:, :, 0])}


def routenet(folder, random):
    """Message passing between the links of a network and the paths that run over them."""
    link_update, path_update = keras.layers.GRUCell(32), keras.layers.GRUCell(32)
    for cell in (link_update, path_update):
        cell.build(tf.TensorShape([None, 32]))
    routes = random.randint(5, size=(6, 3))
    capacity, traffic = random.rand(5, 1).astype(np.float32), random.rand(6, 1).astype(np.float32)
    links, paths = (tf.pad(first, [[0, 0], [0, 31]]) for first in (capacity, traffic))
    for _ in range(3):
        messages = []
        for hop in routes.T:
            paths, _ = path_update(tf.gather(links, hop), [paths])
            messages.append(tf.unsorted_segment_sum(paths, hop, 5))
        links, _ = link_update(tf.add_n(messages), [links])
    for units, activation in ((256, "selu"), (256, "selu"), (1, None)):
        paths = keras.layers.Dense(units, activation)(paths)
    delay = restored(folder / "routenet-gru/files/model.ckpt-260380", paths)
    return {"capacity": capacity, "traffic": traffic, "routes": routes, "delay": delay}


def textgenrnn(folder, random):
    """Its LSTMs were saved by CuDNN, whose layout Keras converts as it loads."""
    characters = random.randint(465, size=(2, 10))
    model = keras.Sequential([keras.layers.Embedding(465, 100, name="embedding")])
    for name in ("rnn_1", "rnn_2"):
        options = {"recurrent_activation": "sigmoid", "return_sequences": True}
        model.add(keras.layers.LSTM(128, name=name, **options))
    model.load_weights(str(folder / "keras2-textgenrnn/files/textgenrnn_weights.hdf5"), True)
    return {"characters": characters, "states": model.predict(characters)}


def restored(prefix, output):
    with tf.Session() as session:
        tf.train.Saver().restore(session, str(prefix))
        return session.run(output)


def record_public_models(folder):
    arrays = {}
    for model in (bert, phasenet, routenet, textgenrnn):
        with tf.Graph().as_default():
            results = model(folder, np.random.RandomState(0))
        arrays.update({f"{model.__name__}/{key}": value for key, value in results.items()})
    return arrays
