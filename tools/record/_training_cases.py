"""Ways of training a small network. Each case builds a graph, and returns its training op."""

from functools import partial

import tensorflow as tf

train, contrib = tf.train, tf.contrib
CASES = {}


def case(build):
    CASES[build.__name__] = build
    return build


class Parts:
    """Builds the networks, and keeps what the recorder feeds and fetches."""

    def __init__(self):
        self.inputs, self.switches, self.other_ops = [], {}, []
        self.output = self.loss = self.refused = None

    @property
    def step(self):
        return train.get_or_create_global_step()

    def input(self, name, shape, dtype=tf.float32):
        self.inputs.append(tf.placeholder(dtype, shape, name))
        return self.inputs[-1]

    def classify(self, hidden, reduce=tf.reduce_mean, **options):
        self.output = tf.layers.dense(hidden, 3, name="logits", **options)
        labels = self.input("labels", [None], tf.int64)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=self.output)
        self.loss = reduce(losses)
        return self.loss

    def dense(self, reduce=tf.reduce_mean, middle=lambda x: x, **options):
        hidden = tf.layers.dense(self.input("x", [None, 6]), 8, tf.tanh, name="hidden", **options)
        return self.classify(middle(hidden), reduce, **options)

    def embedded(self, tied=False):
        table = tf.get_variable("table", [12, 4], initializer=tf.random_normal_initializer())
        words = tf.nn.embedding_lookup(table, self.input("words", [None, 2], tf.int64))
        hidden = tf.reshape(words, [-1, 8])
        if tied:
            hidden = tf.matmul(tf.layers.dense(hidden, 4, name="hidden"), table, transpose_b=True)
        return self.classify(tf.tanh(hidden))

    def recurrent(self):
        x = self.input("x", [None, 3, 2])
        return self.classify(tf.nn.dynamic_rnn(tf.nn.rnn_cell.LSTMCell(4), x, dtype=x.dtype)[1].h)

    def gradients(self, loss):
        weights = tf.trainable_variables()
        # All gradients come before any update, which would otherwise race them.
        return tf.tuple(tf.gradients(loss, weights)), weights

    def apply(self, optimizer, loss, change):
        gradients, weights = self.gradients(loss)
        return optimizer.apply_gradients(zip(change(gradients), weights), self.step)


def momentum(rate=0.2):
    return train.MomentumOptimizer(rate, 0.8)


PENALTIES = {"l1_regularization_strength": 0.01, "l2_regularization_strength": 0.1}
OPTIMIZERS = {
    "descent": lambda _: train.GradientDescentOptimizer(0.3),
    "momentum": lambda _: momentum(),
    "nesterov": lambda _: train.MomentumOptimizer(0.1, 0.9, use_nesterov=True),
    "adam": lambda _: train.AdamOptimizer(0.03, 0.8, 0.99, 1e-3, name="Own"),
    "rmsprop": lambda _: train.RMSPropOptimizer(0.05, 0.8, 0.5, 1e-3),
    "centered": lambda _: train.RMSPropOptimizer(0.05, centered=True),
    "adagrad": lambda _: train.AdagradOptimizer(0.3, 0.5),
    "adadelta": lambda _: train.AdadeltaOptimizer(2.0, 0.9, 1e-3),
    "adagrad_da": lambda p: train.AdagradDAOptimizer(0.5, p.step, 0.2, 0.001, 0.1),
    "ftrl": lambda _: train.FtrlOptimizer(0.3, -0.6, **PENALTIES),
    "ftrl_shrinking": lambda _: train.FtrlOptimizer(0.3, l2_shrinkage_regularization_strength=0.1),
    "proximal_descent": lambda _: train.ProximalGradientDescentOptimizer(0.3, **PENALTIES),
    "proximal_adagrad": lambda _: train.ProximalAdagradOptimizer(0.3, **PENALTIES),
    "nadam": lambda _: contrib.opt.NadamOptimizer(0.03),
    "adamax": lambda _: contrib.opt.AdaMaxOptimizer(0.03),
}
SCHEDULES = {
    "exponential": lambda step: train.exponential_decay(0.5, step, 3, 0.7),
    "staircase": lambda step: train.exponential_decay(0.5, step * 8, 20, 0.7, True),
    "natural_exp": lambda step: train.natural_exp_decay(0.5, step, 3, 0.4),
    "inverse_time": lambda step: train.inverse_time_decay(0.5, step, 2, 0.6, True),
    "piecewise": lambda step: train.piecewise_constant(step, [4, 7], [0.5, 0.1, 0.3]),
    "polynomial": lambda step: train.polynomial_decay(0.5, step, 8, 0.05, 2.0),
    "cycle": lambda step: train.polynomial_decay(0.5, step, 4, 0.05, cycle=True),
    "cosine": lambda step: train.cosine_decay(0.5, step, 8, 0.1),
    "restarts": lambda step: train.cosine_decay_restarts(0.5, step, 5, 1.5, 0.8, 0.1),
    "linear_cosine": lambda step: train.linear_cosine_decay(0.5, step, 8, 0.7, 0.1, 0.01),
    "warm_up": lambda step: tf.cond(
        step < 6, lambda: 0.05 * tf.to_float(step), lambda: train.cosine_decay(0.3, step - 6, 9)
    ),
    "noam": lambda step: tf.minimum(tf.rsqrt(tf.to_float(step + 1)), tf.to_float(step) * 6**-1.5),
}
CLIPPINGS = {
    "global_norm": lambda gs: tf.clip_by_global_norm(gs, 0.4)[0],
    "norm": lambda gs: [tf.clip_by_norm(g, 0.1) for g in gs],
    "value": lambda gs: [tf.clip_by_value(g, -0.02, 0.05) for g in gs],
    "some": lambda gs: [*tf.clip_by_global_norm(gs[:2], 0.1)[0], gs[2] * 0.1, gs[3]],
    "in_turn": lambda gs: [3 * g for g in CLIPPINGS["global_norm"](CLIPPINGS["value"](gs))],
}


def minimized(network, optimizer, p):
    return optimizer(p).minimize(network(p), p.step)


def with_resources(build, p):
    with tf.variable_scope("", use_resource=True):
        return build(p)


def scheduled(schedule, p):
    return momentum(schedule(p.step)).minimize(p.dense(), p.step)


def clipped(network, clipping, p):
    return p.apply(momentum(), network(p), clipping)


for name, make in OPTIMIZERS.items():
    CASES[name] = partial(minimized, Parts.dense, make)
for name in ["descent", "momentum", "adam", "rmsprop", "adagrad", "adadelta", "ftrl"]:
    CASES["sparse_" + name] = partial(minimized, Parts.embedded, OPTIMIZERS[name])
for name, make in SCHEDULES.items():
    CASES["rate_" + name] = partial(scheduled, make)
for name, make in CLIPPINGS.items():
    CASES["clip_" + name] = partial(clipped, Parts.dense, make)
CASES["clip_lookups"] = partial(clipped, Parts.embedded, CLIPPINGS["global_norm"])
CASES["clip_lookups_by_value"] = partial(clipped, Parts.embedded, CLIPPINGS["value"])
CASES["clip_tied"] = partial(clipped, partial(Parts.embedded, tied=True), CLIPPINGS["global_norm"])
CASES["clip_recurrent"] = partial(clipped, Parts.recurrent, CLIPPINGS["norm"])
CASES["clip_by_variable"] = partial(
    clipped, Parts.dense, lambda gs: tf.clip_by_global_norm(gs, tf.Variable(0.3, False))[0]
)
CASES["summed"] = partial(minimized, partial(Parts.dense, reduce=tf.reduce_sum), OPTIMIZERS["adam"])
CASES["unreduced"] = partial(minimized, partial(Parts.dense, reduce=tf.abs), OPTIMIZERS["adam"])


@case
def dropout(p):
    keep_prob = tf.placeholder(tf.float32, [], "keep_prob")
    p.switches[keep_prob] = 1.0
    loss = p.dense(middle=lambda x: tf.nn.dropout(x, keep_prob))
    return p.apply(train.AdamOptimizer(0.01), loss, lambda gs: tf.clip_by_global_norm(gs, 1.0)[0])


@case
def adamw(p):
    gradients, weights = p.gradients(p.dense())
    with tf.control_dependencies(gradients):  # its decay waits for nothing by itself
        return contrib.opt.AdamWOptimizer(0.05, 0.03).apply_gradients(zip(gradients, weights))


@case
def fed_rate(p):
    loss = p.dense()
    return momentum(p.input("rate", [])).minimize(loss)


@case
def stored_rate(p):
    return momentum(tf.Variable(0.15, False, name="rate")).minimize(p.dense())


@case
def own_counter(p):
    count = tf.Variable(40, False)
    return momentum(train.exponential_decay(5.0, count, 10, 0.5)).minimize(p.dense(), count)


@case
def regularized(p):
    p.loss = p.dense(kernel_regularizer=contrib.layers.l2_regularizer(0.05))
    p.loss = tf.add_n([p.loss, *tf.losses.get_regularization_losses()])
    return p.apply(momentum(), p.loss, list)


@case
def reports_less(p):
    """What is fetched as the loss is not all that is minimized."""
    loss = p.dense(kernel_regularizer=contrib.layers.l1_regularizer(0.02))
    return momentum().minimize(loss + tf.losses.get_regularization_loss())


@case
def decayed_gradients(p):
    loss = p.dense()
    return p.apply(
        momentum(), loss, lambda gs: [g + 0.1 * w for g, w in zip(gs, tf.trainable_variables())]
    )


@case
def frozen(p):
    return train.AdamOptimizer(0.05).minimize(p.dense(), var_list=tf.trainable_variables("logits"))


@case
def two_rates(p):
    pairs = list(zip(*p.gradients(p.dense())))
    slow, fast = train.AdamOptimizer(0.01), train.AdamOptimizer(0.05, beta1=0.5)
    return tf.group(slow.apply_gradients(pairs[:2]), fast.apply_gradients(pairs[2:], p.step))


@case
def two_kinds(p):
    pairs = list(zip(*p.gradients(p.dense())))
    first = momentum().apply_gradients(pairs[:2])
    return tf.group(first, train.AdagradOptimizer(0.1).apply_gradients(pairs[2:]))


@case
def second_op(p):
    """Two Adams keep slots for the same weights, and the later one is chosen."""
    loss = p.dense()
    p.other_ops.append(train.AdamOptimizer(0.01).minimize(tf.reduce_mean(tf.square(p.output))))
    return train.AdamOptimizer(0.05).minimize(loss)


@case
def adversarial(p):
    def judge(x):
        with tf.variable_scope("judge", reuse=tf.AUTO_REUSE):
            return tf.layers.dense(tf.layers.dense(x, 5, tf.tanh, name="a"), 1, name="b")

    p.output = tf.layers.dense(p.input("noise", [None, 2]), 4, name="maker")
    fake, real = judge(p.output), judge(p.input("real", [None, 4]))
    p.loss = tf.reduce_mean(fake) - tf.reduce_mean(real)
    judged = tf.trainable_variables("judge")
    fooling = -tf.reduce_mean(fake)
    p.other_ops.append(momentum().minimize(fooling, var_list=tf.trainable_variables("maker")))
    update = train.RMSPropOptimizer(0.05).minimize(p.loss, var_list=judged)
    with tf.control_dependencies([update]):
        return tf.group([w.assign(tf.clip_by_value(w, -0.5, 0.5)) for w in judged], name="judging")


@case
def towers(p):
    weights = []
    for tower in "ab":
        with tf.variable_scope("", reuse=tf.AUTO_REUSE), tf.name_scope(tower):
            weights.append(p.gradients(p.dense())[0])
    means = [
        tf.reduce_mean(tf.concat([tf.expand_dims(g, 0) for g in gs], 0), 0) for gs in zip(*weights)
    ]
    return momentum().apply_gradients(zip(means, tf.trainable_variables()))


@case
def averaged(p):
    update = momentum().minimize(p.dense(), p.step)
    with tf.control_dependencies([update]):
        return train.ExponentialMovingAverage(0.5, p.step).apply(tf.trainable_variables())


@case
def target_network(p):
    """The loss reads a copy of a layer that follows the layer slowly."""
    hidden = tf.layers.dense(p.input("x", [None, 6]), 8, name="hidden")
    target = tf.layers.dense(p.inputs[0], 8, trainable=False, name="target")
    p.loss = p.classify(hidden) + tf.reduce_mean(tf.square(hidden - target))
    pairs = zip(tf.global_variables("target"), tf.global_variables("hidden"))
    with tf.control_dependencies([momentum().minimize(p.loss)]):
        return tf.group([old.assign(0.7 * old + 0.3 * new) for old, new in pairs])


@case
def annealed(p):
    """The loss itself reads the step."""
    loss = p.dense()
    p.loss = loss + 0.05 * tf.to_float(p.step) * tf.reduce_mean(tf.square(p.output))
    return momentum().minimize(p.loss, p.step)


@case
def two_losses(p):
    loss = p.dense()
    penalty, weights = tf.reduce_mean(tf.square(p.output)), tf.trainable_variables()
    gradients = tf.tuple(tf.gradients(loss, weights[:2]) + tf.gradients(penalty, weights[2:]))
    return momentum(0.1).apply_gradients(zip(gradients, weights))


@case
def batch_norm(p):
    training = tf.placeholder(tf.bool, [], "is_training")
    p.switches[training] = True
    loss = p.dense(
        middle=lambda x: tf.layers.batch_normalization(x, momentum=0.8, training=training)
    )
    return contrib.training.create_train_op(loss, momentum())


@case
def averaged_statistics(p):
    loss = p.dense(middle=lambda x: tf.layers.batch_normalization(x, momentum=0.8, training=True))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        update = momentum().minimize(loss)
    with tf.control_dependencies([update]):
        followed = tf.global_variables("batch_normalization/moving") + tf.trainable_variables("log")
        return train.ExponentialMovingAverage(0.6).apply(followed)


@case
def optimize_loss(p):
    return contrib.layers.optimize_loss(
        p.dense(), p.step, 0.05, "Adam", clip_gradients=0.3, summaries=["loss", "gradient_norm"]
    )


@case
def partitioned(p):
    with tf.variable_scope("net", partitioner=tf.fixed_size_partitioner(2)):
        loss = p.dense()
    return train.AdamOptimizer(0.05).minimize(loss)


def by_hand(p, trust):
    """Adam with weight decay and no bias correction, wholly in assignments, as BERT has it."""
    gradients, weights = p.gradients(p.dense())
    early = tf.to_float(p.step < 5)
    rate = early * 0.002 * tf.to_float(p.step) + (1 - early) * train.polynomial_decay(
        0.02, p.step, 20, 0
    )
    updates = []
    for gradient, weight in zip(tf.clip_by_global_norm(gradients, 0.4)[0], weights):
        m, v = (
            tf.Variable(tf.zeros_like(weight), False, name=f"{weight.op.name}/adam_{slot}")
            for slot in "mv"
        )
        new_m, new_v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * tf.square(gradient)
        change = new_m / (tf.sqrt(new_v) + 1e-6)
        if "bias" not in weight.name:
            change += 0.3 * weight
        if trust:
            change *= (tf.norm(weight) + 0.1) / tf.norm(change)
        new_weight = weight - rate * change
        with tf.control_dependencies([new_weight]):
            updates += [weight.assign(new_weight), m.assign(new_m), v.assign(new_v)]
    with tf.control_dependencies(updates):
        return tf.group(p.step.assign(p.step + 1))


CASES["bert"] = partial(by_hand, trust=False)
CASES["lamb"] = partial(by_hand, trust=True)


def keras(make, p):
    return tf.group(make().get_updates(p.dense(), tf.trainable_variables()))


KERAS = {
    "adam": lambda: tf.keras.optimizers.Adam(0.03, decay=0.1),
    "sgd": lambda: tf.keras.optimizers.SGD(0.1, 0.9, clipnorm=0.1),
    "rmsprop": lambda: tf.keras.optimizers.RMSprop(0.02),
}
for name, make in KERAS.items():
    CASES["keras_" + name] = partial(with_resources, partial(keras, make))
for name in ["adam", "sparse_adam", "sparse_descent", "sparse_momentum", "averaged", "adamw"]:
    CASES["resource_" + name] = partial(with_resources, CASES[name])


@case
def custom_gradient(p):
    @tf.custom_gradient
    def reverse(x):
        return tf.identity(x), lambda gradient: -gradient

    p.refused = "IdentityN"
    return momentum().minimize(p.dense(middle=reverse))


@case
def overridden_gradient(p):
    def rounded(x):
        with tf.get_default_graph().gradient_override_map({"Round": "Identity"}):
            return tf.round(x, name="rounded")

    p.refused = "rounded"
    return momentum().minimize(p.dense(middle=rounded))


@case
def noisy_gradients(p):
    p.refused = "noise"
    noisy = lambda gs: [g + tf.random_normal(g.shape, name="noise") for g in gs]  # noqa: E731
    return p.apply(momentum(), p.dense(), noisy)


@case
def every_other_step(p):
    p.refused = "ApplyGradientDescent"
    pairs = list(zip(*p.gradients(p.dense())))
    apply = partial(train.GradientDescentOptimizer(0.1).apply_gradients, pairs)
    return tf.group(tf.cond(tf.equal(p.step.assign_add(1) % 2, 0), apply, tf.no_op))


@case
def shuffled_weights(p):
    p.refused = "mirror"
    with tf.control_dependencies([momentum().minimize(p.dense())]):
        bias = tf.trainable_variables()[1]
        return tf.group(bias.assign(tf.reverse(bias, [0], name="mirror")))
