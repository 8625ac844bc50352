"""Random graphs. Each move takes a float tensor, and gives another."""

import numpy as np
import tensorflow as tf
from tensorflow.contrib import rnn

MOVES = []


def move(*ranks):
    def register(function):
        MOVES.append((function, ranks or range(6)))
        return function

    return register


class Builder:
    """Draws the choices of one graph, and keeps the tensors that it has made so far."""

    def __init__(self, seed):
        self.random = np.random.RandomState(seed)
        self.made, self.weights, self.depth = [], {}, 0

    def pick(self, *options):
        return options[self.random.randint(len(options))]

    def flag(self):
        return self.pick(False, True)

    def axis(self, x):
        return self.random.randint(-rank(x), rank(x))

    def numbers(self, *shape):
        return np.float32(self.random.uniform(-1, 1, shape))

    def weight(self, _, name, shape, *args, **options):
        """A variable as a frozen graph holds it."""
        if name not in self.weights:
            with tf.init_scope(), tf.name_scope(None):
                value = self.numbers(*tf.TensorShape(shape).as_list())
                value = np.abs(value) + 0.5 if "variance" in name else value
                self.weights[name] = tf.identity(tf.constant(value, name=name), name + "/read")
        return self.weights[name]

    def like(self, x):
        """A number, a weight or an earlier tensor, that broadcasts against `x`."""
        peers = [y for y in self.made if y.shape.is_fully_defined() and y.shape == x.shape]
        last = x.shape.as_list()[-1:]
        options = [self.pick(0.0, 1.0, -1.0, 0.3, 2.0), tf.sin(x), *peers[-2:]]
        return self.pick(*options, *([] if None in last else [self.numbers(*last)]))

    def step(self, x):
        while True:
            function, ranks = self.pick(*MOVES)
            if rank(x) in ranks:
                try:
                    with tf.variable_scope(None, self.pick("block", "layer", function.__name__)):
                        y = function(self, x)
                except (ValueError, TypeError):  # the move does not suit this shape
                    if self.depth or function in (branch, loop, scan, recur, unroll):
                        raise
                    continue
                if y.shape.ndims is not None and rank(y) < 6:
                    return y

    def build(self, x):
        with tf.variable_scope("net", custom_getter=self.weight):
            for _ in range(self.random.randint(2, 8)):
                self.made.append(x)
                x = self.step(x)
        return [x, self.pick(*self.made)][: self.pick(1, 1, 2)]


def rank(x):
    return x.shape.ndims


def size(x, axis):
    return tf.shape(x)[axis]


@move()
def unary(b, x):
    nn = tf.nn
    smooth = tf.tanh, tf.sigmoid, tf.square, tf.negative, tf.erf, nn.softplus, tf.stop_gradient
    return b.pick(*smooth, nn.relu, nn.relu6, nn.elu, nn.selu, nn.leaky_relu, tf.abs)(x)


@move()
def binary(b, x):
    function = b.pick(tf.add, tf.subtract, tf.multiply, tf.maximum, tf.minimum)
    return function(*[x, b.like(x)][:: b.pick(1, -1)])


@move()
def choose(b, x):
    other = tf.ones_like(x) * b.like(x)
    if b.flag():
        return tf.clip_by_value(x, b.pick(-0.5, 0.0), b.pick(0.0, 0.7))
    return tf.where(b.pick(tf.less, tf.greater_equal)(x, b.pick(0.0, 0.21)), x, other)


@move(1, 2, 3, 4, 5)
def count(b, x):
    n = size(x, b.axis(x)) - b.pick(0, 7)
    n = b.pick(n // 2, n % 3, tf.div(n, 2), tf.maximum(n, 3), -n, tf.to_int32(tf.to_float(n) * 0.7))
    return x + tf.to_float(b.pick(n, tf.size(x), tf.reduce_prod(tf.shape(x)[1:]), n / 4)) / 8


@move(1, 2, 3, 4, 5)
def reduce(b, x):
    function = b.pick(tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)
    function = b.pick(function, function, tf.reduce_logsumexp)
    axes = b.pick(None, b.axis(x), b.axis(x), sorted({b.axis(x) % rank(x), rank(x) - 1}))
    return function(x, axes, keepdims=b.flag() or axes is None)


@move(1, 2, 3, 4, 5)
def along(b, x):
    function = b.pick(tf.nn.softmax, tf.nn.log_softmax, tf.cumsum, tf.nn.l2_normalize)
    return function(x, axis=b.axis(x))


@move(1, 2, 3, 4)
def reshape(b, x):
    axis, shape = b.axis(x) % rank(x), tf.shape(x)
    last = x.shape.as_list()[-1] or shape[-1]
    return b.pick(
        lambda: tf.reshape(x, [shape[0], -1]),
        lambda: tf.reshape(tf.tanh(tf.reshape(x, [-1, last])), shape),
        lambda: tf.reshape(tf.nn.softmax(tf.reshape(x, [shape[0], -1])), shape),
        lambda: tf.reshape(x, tf.concat([shape[:axis], [1], shape[axis:]], 0)),
        lambda: tf.expand_dims(x, b.axis(x)),
        lambda: tf.squeeze(tf.reduce_sum(x, axis, keepdims=True), axis),
        lambda: tf.layers.flatten(x),
    )()


@move(2, 3, 4, 5)
def transpose(b, x):
    return tf.transpose(x, b.random.permutation(rank(x)).tolist())


@move(1, 2, 3, 4, 5)
def subscript(b, x):
    s, half = np.s_, size(x, 0) // 2
    items = (
        s[:],
        s[:],
        s[::-1],
        s[::2],
        s[-1:],
        s[:2],
        s[1::-2],
        0,
        -1,
        None,
        s[half:],
        s[: half + 1],
    )
    index = [b.pick(*items) for _ in range(b.random.randint(1, rank(x) + 1))]
    return x[tuple([...] * b.flag() + index)]


@move(1, 2, 3, 4)
def join(b, x):
    axis, parts = b.axis(x), [x, tf.cos(x)]
    return b.pick(
        lambda: tf.concat(parts, axis),
        lambda: tf.stack(parts, axis),
        lambda: tf.subtract(*tf.split(tf.concat(parts, axis), 2, axis)),
        lambda: tf.stack(tf.unstack(x, axis=axis)[:: b.pick(1, -1)], b.axis(x)),
        lambda: tf.tile(x, [b.pick(1, 1, 2) for _ in range(rank(x))]),
        lambda: tf.reverse(x, [axis]),
        lambda: tf.gather(x, b.pick(0, [0, 0], [[0], [0]], size(x, axis) - 1), axis=axis % rank(x)),
    )()


@move(1, 2, 3, 4)
def pad(b, x):
    margins = [[b.pick(0, 0, 1), b.pick(0, 0, 1)] for _ in range(rank(x))]
    return tf.pad(x, margins, b.pick("CONSTANT", "SYMMETRIC"), constant_values=b.pick(0, 0, -1))


@move(2, 3, 4)
def dense(b, x):
    return tf.layers.dense(x, b.pick(1, 3, 4), b.pick(None, tf.tanh), b.flag())


@move(2, 3, 4)
def normalize(b, x):
    if b.flag():
        mean, variance = tf.nn.moments(x, [b.axis(x) % rank(x)], keep_dims=True)
        return tf.nn.batch_normalization(x, mean, variance, b.like(x), b.like(x), 0.1)
    if b.flag():
        return tf.contrib.layers.layer_norm(x + tf.sin(x * 9), begin_norm_axis=b.pick(1, -1))
    options = {"center": b.flag(), "scale": b.flag(), "fused": b.flag()}
    return tf.layers.batch_normalization(x, -1 if options["fused"] else b.pick(1, -1), **options)


@move(3, 4, 5)
@move(3, 4)
def convolve(b, x):
    axes, padding = rank(x) - 2, b.pick("same", "same", "valid")
    window, step = ([b.pick(1, 2, 3) for _ in range(axes)] for _ in range(2))
    kinds = ["conv{}d", "conv{}d", "max_pooling{}d", "average_pooling{}d"]
    kind = b.pick(*kinds, *["conv{}d_transpose"] * (axes > 1), *["separable_conv{}d"] * (axes < 3))
    layer = getattr(tf.layers, kind.format(axes))
    if "pooling" in kind:
        return layer(x, window, step, padding)
    step = step[:1] * axes if "separable" in kind else step
    moved = {b.pick("strides", "strides" if "transpose" in kind else "dilation_rate"): step}
    return layer(x, b.pick(1, 3), window, padding=padding, use_bias=b.flag(), **moved)


@move(4)
def resize(b, x):
    function = b.pick(tf.image.resize_bilinear, tf.image.resize_nearest_neighbor)
    grid = b.pick({}, {"align_corners": True}, {"half_pixel_centers": True})
    return function(x, b.pick([3, 5], tf.shape(x)[1:3] * 2), **grid)


@move(1, 2, 3, 4)
def activate(b, x):
    """The spellings that people had for activations that TensorFlow lacked."""
    slope = b.pick(0.2, 1.5, -0.3, b.weight(None, unique("alpha"), x.shape[-1:]))
    return b.pick(
        lambda: tf.maximum(*[x, slope * x][:: b.pick(1, -1)]),
        lambda: tf.nn.relu(x) - slope * tf.nn.relu(-x),
        lambda: tf.nn.relu(x) + slope * (x - tf.abs(x)) * 0.5,
        lambda: tf.maximum(0.0, x) + slope * tf.minimum(0.0, x),
        lambda: tf.where(b.pick(tf.greater, tf.less)(x, 0.0), x, slope * x),
        lambda: x * tf.sigmoid(b.pick(x, 1.702 * x)),
        lambda: x * 0.5 * (1 + tf.erf(x / b.pick(2**0.5, 2.0))),
    )()


@move(2, 3, 4)
def normalize_by_hand(b, x):
    axis = b.axis(x) % rank(x)
    shape = [x.shape[axis] if each == axis else 1 for each in range(rank(x))]
    gamma, beta, mean, variance = (
        tf.reshape(b.weight(None, unique(name), x.shape[axis : axis + 1]), shape)
        for name in ("gamma", "beta", "moving_mean", "moving_variance")
    )
    if b.flag():
        axes = [each for each in range(b.pick(0, 1), rank(x)) if each != axis] or [axis]
        mean, variance = tf.nn.moments(x + tf.sin(x * 9), axes, keep_dims=True)
    if b.flag():
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 0.1)
    return gamma * ((x - mean) / (variance + 0.1) ** 0.5) + beta


@move(3)
def attend(b, x):
    query, key, value = (tf.layers.dense(x, 4) for _ in range(3))
    scores = tf.matmul(query, key, transpose_b=True) * b.pick(0.5, 1.0)
    if b.flag():
        scores += b.pick(-1e4, -1.0) * (1 - tf.linalg.band_part(tf.ones_like(scores), -1, 0))
    return tf.matmul(tf.nn.softmax(scores, b.pick(-1, -1, 1)), value)


@move(2, 3, 4)
def look_up(b, x):
    ids = tf.argmax(x + tf.cumsum(tf.ones_like(x), -1) / 64, -1)
    table = b.weight(None, unique("table"), [x.shape[-1], 3])
    return b.pick(
        lambda: tf.nn.embedding_lookup(table, ids),
        lambda: tf.one_hot(ids, b.pick(2, 5), axis=b.pick(0, -1)) * tf.reduce_mean(x),
        lambda: tf.tensordot(x, table, 1) + b.numbers(3),
        lambda: tf.nn.top_k(x, 1).values,
        lambda: tf.boolean_mask(x, tf.range(size(x, 0)) % 2 < 1),
    )()


@move(4)
def shuffle(b, x):
    return b.pick(
        lambda: tf.depth_to_space(tf.layers.conv2d(x, b.pick(4, 8), 1), 2),
        lambda: tf.space_to_depth(tf.tile(x, [1, 2, 2, 1]), 2),
        lambda: tf.reduce_mean(x, [1, 2], keepdims=b.flag()),
        lambda: tf.nn.lrn(x, 1),
        lambda: tf.layers.conv2d(tf.pad(x, [[0, 0], [1, 1], [b.pick(0, 1), 1], [0, 0]]), 2, 2),
    )()


@move(2, 3, 4)
@move(2, 3, 4)
def repeat(b, x):
    """Scopes of one structure, whose settings may differ."""
    layer, follow = b.pick(dense, *[convolve] * (rank(x) > 2)), b.pick(unary, activate, normalize)
    state, earlier, is_alike = b.random.get_state(), x, b.flag()
    for index in range(b.pick(2, 3, 4)):
        if is_alike:
            b.random.set_state(state)
        with tf.variable_scope(f"block_{index}"):
            y = follow(b, layer(b, x))
            is_kept = (
                y.shape.as_list() == earlier.shape.as_list() and y.shape[1:].is_fully_defined()
            )
            x, earlier = y + earlier if is_kept else y, b.pick(x, y)
    return x


def unique(name):
    return tf.get_default_graph().unique_name(name)


def keeping_shape(b, x):
    b.depth += 1
    y = b.pick(unary, binary, choose, *[count, along] * bool(rank(x)))(b, x)
    b.depth -= 1
    y.set_shape(x.shape)
    return y


@move()
def branch(b, x):
    condition = b.pick(tf.reduce_sum(x) > 0.123, tf.size(x) > 12, tf.constant(b.flag()))
    other = b.pick(lambda: x, lambda: keeping_shape(b, x), lambda: loop(b, x))
    return tf.cond(condition, lambda: keeping_shape(b, x), other)


@move()
def loop(b, x):
    def turn(index, y, z):
        return (index + b.pick(1, 2), *[tf.tanh(keeping_shape(b, y)) + z / 2, y][:: b.pick(1, -1)])

    turns = b.pick(0, 3, tf.size(x) % 4)
    return tf.while_loop(lambda index, *_: index < turns, turn, [b.pick(0, 1), x, -x])[b.pick(1, 2)]


@move(2, 3, 4)
def scan(b, x):
    if b.flag():
        return tf.map_fn(lambda row: keeping_shape(b, row), x)
    return tf.scan(lambda total, row: tf.tanh(total) + keeping_shape(b, row), x, reverse=b.flag())


def cell(b):
    units, activation = b.pick(2, 3), b.pick(tf.tanh, tf.tanh, tf.nn.softsign)
    extras = {
        "use_peepholes": b.flag(),
        "cell_clip": b.pick(None, 0.4),
        "num_proj": b.pick(None, 2),
    }
    return b.pick(
        lambda: rnn.BasicRNNCell(units, activation),
        lambda: rnn.GRUCell(units, activation),
        lambda: rnn.BasicLSTMCell(units, b.pick(0.0, 1.0), activation=activation),
        lambda: rnn.LSTMCell(units, activation=activation, **extras),
        lambda: rnn.MultiRNNCell([cell(b), cell(b)]),
        lambda: rnn.OutputProjectionWrapper(cell(b), units),
    )()


@move(3)
@move(3)
def recur(b, x):
    time_major = b.flag()
    steps, batch = size(x, 1 - time_major), size(x, int(time_major))
    lengths = b.pick(None, (tf.range(batch) * 2 + b.pick(0, 1)) % (steps + 1))
    options = {"sequence_length": lengths, "dtype": tf.float32, "time_major": time_major}
    if b.flag():
        outputs, states = tf.nn.bidirectional_dynamic_rnn(cell(b), cell(b), x, **options)
        outputs = b.pick(tf.concat(outputs, 2), outputs[1])
    else:
        outputs, states = tf.nn.dynamic_rnn(cell(b), x, **options)
    states = tf.nest.flatten(states)
    return b.pick(
        outputs, outputs, outputs[:, -1], outputs[-1], b.pick(*states), tf.concat(states, 1)
    )


@move(3)
@move(3)
def unroll(b, x):
    steps = tf.unstack(x, axis=b.pick(0, 1))[:: b.pick(1, 1, -1)]
    if b.flag():
        lengths = b.pick(None, (tf.range(size(steps[0], 0)) * 2 + 1) % (len(steps) + 1))
        outputs, states = tf.nn.static_rnn(cell(b), steps, None, tf.float32, lengths)
    else:
        layer, outputs, states = tf.layers.Dense(steps[0].shape[-1]), [], [steps[0], -steps[-1]]
        lag = b.pick(1, -1)
        for step in steps:
            states = [tf.sin(layer(states[0] * step) + states[1]), states[0]][::lag]
            outputs.append(states[0])
    picked = b.pick(*outputs, *tf.nest.flatten(states))
    return b.pick(tf.stack(outputs, b.pick(0, 1)), tf.concat(outputs, b.pick(0, 1)), picked)
