"""Small TensorFlow 1.15 networks, each built so that a careless mapping gives wrong numbers.

Each function takes the input and whether it is training, and returns three outputs per example.
tests/migrate/ports.py holds their PyTorch ports.
"""

import numpy as np
import tensorflow as tf

layers, rnn, slim, train = tf.layers, tf.nn.rnn_cell, tf.contrib.slim, tf.train

ARCHITECTURES = {}


def architecture(shape, optimizer, dtype=np.float32):
    def register(build):
        ARCHITECTURES[build.__name__] = (build, shape, optimizer, dtype)
        return build

    return register


def adam():
    return train.AdamOptimizer(0.01, epsilon=1e-4)


def momentum():
    return train.MomentumOptimizer(0.02, 0.9)


@architecture([3], adam)
def deep_dense(x, training):
    """Twelve square layers: `dense_10` sorts before `dense_2`."""
    for _ in range(11):
        x = layers.dense(x, 3, tf.tanh, kernel_initializer=tf.orthogonal_initializer(1.2))
    return layers.dense(x, 3)


@architecture([2, 3, 2], momentum)
def square_flatten(x, training):
    """A 2x3 map of 2 channels, then a square dense kernel."""
    x = layers.flatten(layers.conv2d(x, 2, 1, activation=tf.tanh))
    return layers.dense(layers.dense(x, 12, tf.tanh), 3)


@architecture([8, 6, 2], lambda: train.MomentumOptimizer(0.02, 0.9, use_nesterov=True))
def conv_batch_norm(x, training):
    for stride in (2, 1):
        x = layers.conv2d(x, 4, 3, stride, "same", use_bias=False)
        x = tf.tanh(layers.batch_normalization(x, momentum=0.9, training=training))
    x = layers.flatten(layers.max_pooling2d(x, 2, 1))
    x = layers.batch_normalization(x, momentum=0.9, training=training)
    return layers.dense(x, 3)


@architecture([5, 4, 3], lambda: train.RMSPropOptimizer(0.01, momentum=0.5))
def slim_scopes(x, training):
    """Batch norm without gamma, inside each convolution's scope."""
    norm = {"is_training": training, "decay": 0.9}
    with slim.arg_scope([slim.conv2d], normalizer_fn=slim.batch_norm, normalizer_params=norm):
        x = slim.repeat(x, 3, slim.conv2d, 3, 3, activation_fn=tf.tanh, scope="conv1")
    return slim.fully_connected(slim.flatten(x), 3, None, scope="logits")


@architecture([5, 5, 2], lambda: train.AdagradOptimizer(0.05))
def depthwise_separable(x, training):
    x = slim.separable_conv2d(x, None, 3, depth_multiplier=2, activation_fn=tf.tanh)
    x = layers.separable_conv2d(x, 4, 3, padding="same", depth_multiplier=4, activation=tf.tanh)
    x = layers.conv2d(x, 4, 3, padding="same", activation=tf.tanh)
    return layers.dense(tf.reduce_mean(x, [1, 2]), 3)


@architecture([4, 6, 3], adam)
def autoencoder(x, training):
    """A dense layer reshaped into a map, and a transposed kernel shaped like an ordinary one."""
    x = layers.flatten(layers.conv2d(x, 3, 3, 2, "same", activation=tf.tanh))
    x = layers.dense(layers.dense(x, 5, tf.tanh), 18, use_bias=False)
    x = tf.tanh(layers.batch_normalization(x, training=training))
    x = layers.conv2d_transpose(tf.reshape(x, [-1, 2, 3, 3]), 3, 3, 2, "same", activation=tf.tanh)
    return layers.dense(layers.flatten(x), 3)


@architecture([6], adam, np.int32)
def text_convolution(x, training):
    x = tf.nn.embedding_lookup(tf.get_variable("table", [4, 4]), x)
    x = tf.contrib.layers.layer_norm(x, begin_norm_axis=-1)
    x = layers.dense(x, 4, tf.tanh)
    x = tf.contrib.layers.layer_norm(x, scale=False, begin_norm_axis=-1)
    return layers.dense(layers.flatten(layers.conv1d(x, 4, 4, activation=tf.tanh)), 3)


@architecture([3, 4, 3, 2], lambda: train.AdadeltaOptimizer(1.0, epsilon=1e-4))
def volume(x, training):
    x = layers.conv3d(x, 2, 2, activation=tf.tanh)
    x = layers.conv3d_transpose(x, 2, 2, activation=tf.tanh)
    return layers.dense(layers.flatten(x), 3)


@architecture([4, 4, 2], momentum)
def bare_variables(x, training):
    """Unnamed variables, with all the weights made before the biases."""
    shapes = [[3, 3, 2, 2], [8, 3], [3, 3], [3, 3]]
    weights = [tf.Variable(tf.random_normal(shape, stddev=0.6)) for shape in shapes]
    biases = [tf.Variable(tf.random_normal(shape[-1:], stddev=0.3)) for shape in shapes]
    x = tf.tanh(tf.nn.conv2d(x, weights[0], [1, 1, 1, 1], "VALID") + biases[0])
    x = tf.reshape(x, [-1, 8])
    for weight, bias in zip(weights[1:], biases[1:]):
        x = tf.tanh(tf.matmul(x, weight) + bias)
    return x


@architecture([4, 4, 2], lambda: train.RMSPropOptimizer(0.01, centered=True))
def residual(x, training):
    """The shortcut is made first, and its batch norm is shaped like the others."""

    def normed(x, size):
        x = layers.conv2d(x, 3, size, padding="same", use_bias=False)
        return layers.batch_normalization(x, training=training)

    shortcut = normed(x, 1)
    x = tf.tanh(shortcut + normed(tf.tanh(normed(x, 3)), 3))
    return layers.dense(tf.reduce_mean(x, [1, 2]), 3)


@architecture([7, 7, 2], momentum)
def handmade_norm(x, training):
    """Batch norm from unnamed variables, beta first, between two SAME pools."""
    x = tf.nn.max_pool(layers.conv2d(x, 3, 2, use_bias=False), 3, 2, "SAME")
    beta, gamma = tf.Variable(tf.zeros([3])), tf.Variable(tf.ones([3]))
    variance, mean = (tf.Variable(tf.random_uniform([3], 1, 2), trainable=False) for _ in range(2))
    x = tf.nn.batch_normalization(x, mean, variance, beta, gamma, 0.01)
    return layers.dense(layers.flatten(tf.nn.avg_pool(tf.tanh(x), 3, 2, "SAME")), 3)


@architecture([4, 3, 2], lambda: train.FtrlOptimizer(0.1, l2_regularization_strength=0.01))
def two_branches(x, training):
    """Two flattened maps and some plain features go into one dense layer."""
    wide = layers.conv2d(x, 3, 2, activation=tf.tanh)
    narrow = layers.conv2d(x, 2, 3, activation=tf.tanh)
    parts = [layers.flatten(wide), tf.reduce_mean(x, [1, 2]), layers.flatten(narrow)]
    return layers.dense(tf.concat(parts, 1), 3)


@architecture([3], momentum)
def crossed_towers(x, training):
    """Equal layers in two towers, which the port runs in the other order."""
    towers = [layers.dense(x, width, tf.tanh) for width in (5, 6)]
    towers = [layers.dense(tower, 4, tf.tanh) for tower in towers]
    first, second = (layers.dense(tower, 3) for tower in towers)
    return first - 2 * second


@architecture([3, 4, 2], momentum)
def channels_first_graph(x, training):
    """Only the graph shows the transposed map and the kernel that is stored as [out, in]."""
    x = layers.conv2d(x, 3, 2, activation=tf.tanh)
    x = layers.dense(layers.flatten(tf.transpose(x, [0, 3, 1, 2])), 3, tf.tanh)
    return tf.matmul(x, tf.get_variable("projection", [3, 3]), transpose_b=True)


@architecture([5, 4], momentum)
def attention(x, training):
    with tf.variable_scope("attention"):
        parts = [layers.dense(x, 4, name=name) for name in ("key", "value", "query")]
        key, value, query = (
            tf.transpose(tf.reshape(p, [-1, 5, 2, 2]), [0, 2, 1, 3]) for p in parts
        )
        scores = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) / np.sqrt(2))
        mixed = tf.reshape(tf.transpose(tf.matmul(scores, value), [0, 2, 1, 3]), [-1, 5, 4])
        x = tf.contrib.layers.layer_norm(x + layers.dense(mixed, 4), begin_norm_axis=-1)
    with tf.variable_scope("feed_forward"):
        x += layers.dense(layers.dense(x, 6, tf.nn.relu), 4)
        x = tf.contrib.layers.layer_norm(x, begin_norm_axis=-1)
    return layers.dense(x[:, 0], 3)


@architecture([4, 2], adam)
def stacked_lstm(x, training):
    cell = rnn.MultiRNNCell([rnn.BasicLSTMCell(2), rnn.BasicLSTMCell(2)])
    return layers.dense(tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0][:, -1], 3)


@architecture([4, 3], momentum)
def bidirectional_lstm(x, training):
    cells = [rnn.LSTMCell(2, forget_bias=0.0) for _ in range(2)]
    outputs, _ = tf.nn.bidirectional_dynamic_rnn(*cells, x, dtype=tf.float32)
    return layers.dense(tf.concat(outputs, -1)[:, 1], 3)


@architecture([4, 3], momentum)
def projected_lstm(x, training):
    cell = rnn.LSTMCell(4, num_proj=3, forget_bias=0.5)
    return tf.nn.static_rnn(cell, tf.unstack(x, axis=1), dtype=tf.float32)[0][-1]


@architecture([4], momentum, np.int32)
def keras_lstm(x, training):
    """Keras's gates are hard sigmoids here, and the rows of the embedding are updated sparsely."""
    x = tf.keras.layers.Embedding(4, 2)(x // 2 + 2 * (x[:1, :1] // 2))  # half of the rows a batch
    return tf.keras.layers.LSTM(3)(x)


@architecture([4, 2], adam)
def gru(x, training):
    return layers.dense(tf.nn.dynamic_rnn(rnn.GRUCell(2), x, dtype=tf.float32)[1], 3)


@architecture([4, 3, 2], momentum)
def convolution_into_rnn(x, training):
    """Each row of a feature map is flattened into one step of a plain cell."""
    x = tf.reshape(layers.conv2d(x, 2, 1, activation=tf.tanh), [-1, 4, 6])
    return tf.nn.dynamic_rnn(rnn.BasicRNNCell(3, name="memory"), x, dtype=tf.float32)[1]


@architecture([4], adam)
def gated(x, training):
    """Two layers of one shape read the same input."""
    gate = layers.dense(x, 4, tf.sigmoid)
    return layers.dense(gate * layers.dense(x, 4, tf.tanh), 3)


@architecture([3], adam)
def named_stack(x, training):
    for name in ("input", "hidden1", "hidden2"):
        x = layers.dense(x, 3, tf.tanh, name=name)
    return x


@architecture([5, 6, 2], adam)
def flat_images(x, training):
    return layers.dense(layers.flatten(x), 3)


@architecture([3, 5, 2], adam)
def columns(x, training):
    """Each column of a map is flattened with its channels before its rows."""
    x = tf.transpose(layers.conv2d(x, 4, 1, activation=tf.tanh), [0, 2, 3, 1])
    return tf.reduce_mean(layers.dense(tf.reshape(x, [-1, 5, 12]), 3, tf.tanh), 1)


@architecture([2, 2, 2], adam)
def subpixel(x, training):
    x = tf.depth_to_space(layers.conv2d(x, 8, 1, activation=tf.tanh), 2)
    x = tf.space_to_depth(layers.conv2d(x, 3, 1, activation=tf.tanh), 2)
    return layers.dense(layers.flatten(x), 3)


@architecture([3, 2], adam)
def relu_lstm(x, training):
    cell = rnn.LSTMCell(3, activation=tf.nn.relu)
    return tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0][:, -1]


@architecture([3], adam)
def averaged_moments(x, training):
    """Batch norm as it was written before there was a layer for it."""
    for _ in range(2):
        x = layers.dense(x, 3, tf.tanh)
        with tf.variable_scope("bn"):
            beta, gamma = tf.Variable([0.0] * 3, name="beta"), tf.Variable([1.0] * 3, name="gamma")
            moments = tf.nn.moments(x, [0])
            averages = train.ExponentialMovingAverage(0.5)
            tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, averages.apply(moments))
            mean, variance = map(averages.average, moments)
            x = tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)
    return x


@architecture([3], adam)
def tied(x, training):
    """One kernel serves twice, and the biases' names do not say what they are."""
    kernel = tf.get_variable("W", [3, 3])
    x = tf.tanh(x @ kernel + tf.get_variable("vis", [3]))
    return tf.matmul(x, kernel, transpose_b=True) + tf.get_variable("hid", [3])


@architecture([4, 3, 2], adam)
def all_convolutional(x, training):
    """A dilated convolution, and then one as large as its input."""
    x = layers.conv2d(x, 2, 3, padding="same", dilation_rate=2, activation=tf.tanh)
    return layers.flatten(layers.conv2d(x, 3, [4, 3]))


@architecture([3], adam)
def two_scopes(x, training):
    for scope in ("encoder", "decoder"):
        with tf.variable_scope(scope):
            x = layers.dense(layers.dense(x, 3, tf.tanh), 3, tf.tanh)
    return x
