"""The recurrent part of layers.py: Keras's layers, and TensorFlow 1's cells under dynamic_rnn."""

import numpy as np
import tensorflow as tf

keras = tf.keras.layers
BATCH, TIME, FEATURES, UNITS = 3, 6, 2, 4
SIGMOID = {"recurrent_activation": "sigmoid"}
HARD = {"recurrent_activation": "hard_sigmoid"}
LSTM, GRU, PLAIN = ["LSTMCell", SIGMOID], ["GRUCell", SIGMOID], ["RNNCell", {}]
GRU_AFTER = ["GRUCell", dict(SIGMOID, reset_after=True)]

KERAS_CASES = {
    "plain": {"cells": [PLAIN]},
    "plain-relu": {"cells": [["RNNCell", {"activation": "relu"}]], "initial_state": True},
    "plain-linear": {"cells": [["RNNCell", {"activation": "linear"}]]},
    "lstm": {"cells": [LSTM], "initial_state": True},
    "lstm-last": {"cells": [LSTM], "layer": {"return_sequences": False}},
    "lstm-hard-sigmoid": {"cells": [["LSTMCell", HARD]]},
    "lstm-no-bias": {"cells": [["LSTMCell", dict(SIGMOID, bias=False)]]},
    "lstm-backwards": {"cells": [LSTM], "layer": {"go_backwards": True}},
    "lstm-stateful": {"cells": [LSTM], "layer": {"stateful": True}},
    "gru-reset-before": {"cells": [GRU], "initial_state": True},
    "gru-reset-after": {"cells": [GRU_AFTER], "initial_state": True},
    "gru-hard-sigmoid": {"cells": [["GRUCell", HARD]]},
    "stacked": {"cells": [PLAIN, LSTM, GRU_AFTER], "initial_state": True},
    "stacked-last": {"cells": [GRU, PLAIN], "layer": {"return_sequences": False}},
    "bidirectional": {"cells": [LSTM], "merge_mode": "concat", "initial_state": True},
    "bidirectional-sum": {"cells": [GRU], "merge_mode": "sum"},
    "bidirectional-last": {
        "cells": [GRU_AFTER],
        "merge_mode": "ave",
        "layer": {"return_sequences": False},
    },
}


def keras_cell(kind, options):
    options = {"use_bias" if key == "bias" else key: value for key, value in options.items()}
    return getattr(keras, "SimpleRNNCell" if kind == "RNNCell" else kind)(UNITS, **options)


def keras_layer(case):
    cells = [keras_cell(*cell) for cell in case["cells"]]
    options = dict({"return_sequences": True, "return_state": True}, **case.get("layer", {}))
    layer = keras.RNN(cells if len(cells) > 1 else cells[0], **options)
    return keras.Bidirectional(layer, case["merge_mode"]) if "merge_mode" in case else layer


def measure(recording, session, x, states, results, variables, updates=()):
    """Randomize the variables, and take the results, the gradients and 20 losses of training."""
    upstream = [recording.normal(*result.shape.as_list()) for result in results]
    gradients = tf.gradients(results, [x, *states, *variables], upstream)
    loss = tf.reduce_mean(tf.square(results[0] - upstream[0]))
    train = tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=variables)
    session.run(tf.global_variables_initializer())
    for variable in variables:
        variable.load(recording.normal(*variable.shape.as_list(), scale=0.5), session)
    session.run(updates)  # a stateful layer is measured on its second batch
    gradients = session.run(gradients)
    lists = {
        "state": session.run(states),
        "weight": session.run(variables),
        "result": session.run(results),
        "upstream": upstream,
        "d_state": gradients[1 : 1 + len(states)],
        "d_weight": gradients[1 + len(states) :],
    }
    arrays = {"x": session.run(x), "d_x": gradients[0], "losses": []}
    for _ in range(20):
        arrays["losses"].append(session.run(loss))
        session.run(train)
    return arrays, lists


def add(recording, name, case, arrays, lists):
    numbered = {f"{key}{i}": value for key in lists for i, value in enumerate(lists[key])}
    recording.add(name, case, **arrays, **numbered)


def record_keras(recording, name, case):
    with tf.Graph().as_default(), tf.Session() as session:
        layer = keras_layer(case)
        count = sum(2 if kind == "LSTMCell" else 1 for kind, _ in case["cells"])
        count *= ("initial_state" in case) * (2 if "merge_mode" in case else 1)
        states = [tf.constant(recording.normal(BATCH, UNITS)) for _ in range(count)]
        x = tf.constant(recording.normal(BATCH, TIME, FEATURES))
        stacked = states and len(case["cells"]) > 1
        nested = tf.nest.pack_sequence_as(layer.cell.state_size, states) if stacked else states
        results = tf.nest.flatten(layer(x, initial_state=nested or None))
        measured = measure(
            recording, session, x, states, results, layer.trainable_weights, layer.updates
        )
    add(recording, name, case, *measured)


def in_keras_layout(kind, arrays):
    """The kernel, recurrent kernel and bias of one cell of tf.nn.rnn_cell, or their gradients."""
    if kind == "LSTMCell":  # its gates are i, g, f, o
        kernel, bias = [np.split(array, 4, -1) for array in arrays]
        kernel, bias = [np.concatenate([p[0], p[2], p[1], p[3]], -1) for p in (kernel, bias)]
    else:  # r and z, then the candidate
        kernel, bias = [
            np.concatenate([*np.split(gates, 2, -1)[::-1], candidate], -1)
            for gates, candidate in zip(arrays[:2], arrays[2:])
        ]
    return [kernel[:FEATURES], kernel[FEATURES:], bias]


def record_dynamic_rnn(recording, name, kind, options, lengths=None, bidirectional=False):
    with tf.Graph().as_default(), tf.Session() as session:
        cells = [getattr(tf.nn.rnn_cell, kind)(UNITS, **options) for _ in range(1 + bidirectional)]
        x = tf.constant(recording.normal(BATCH, TIME, FEATURES))
        run = tf.nn.bidirectional_dynamic_rnn if bidirectional else tf.nn.dynamic_rnn
        outputs, final = run(*cells, x, sequence_length=lengths, dtype=tf.float32)
        results = [tf.concat(outputs, -1) if bidirectional else outputs]
        for state in final if bidirectional else [final]:
            results += [state.h, state.c] if kind == "LSTMCell" else [state]
        arrays, lists = measure(recording, session, x, [], results, tf.trainable_variables())
    for key in ("weight", "d_weight"):
        each = len(lists[key]) // len(cells)
        starts = range(0, len(lists[key]), each)
        lists[key] = [a for i in starts for a in in_keras_layout(kind, lists[key][i : i + each])]
    case = {"cells": [[kind, options]], "lengths": lengths}
    add(recording, name, dict(case, merge_mode="concat") if bidirectional else case, arrays, lists)


def record_recurrent(recording):
    for name, case in KERAS_CASES.items():
        record_keras(recording, f"keras-{name}", case)
    record_dynamic_rnn(recording, "tf1-lstm", "LSTMCell", {"forget_bias": 1.0})
    record_dynamic_rnn(recording, "tf1-lstm-forget-0", "LSTMCell", {"forget_bias": 0.0})
    record_dynamic_rnn(recording, "tf1-gru", "GRUCell", {})
    record_dynamic_rnn(recording, "tf1-gru-lengths", "GRUCell", {}, [6, 0, 3])
    record_dynamic_rnn(
        recording, "tf1-bidirectional-lengths", "LSTMCell", {"forget_bias": 1.0}, [2, 6, 1], True
    )
