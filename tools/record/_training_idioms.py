"""Training graphs as whole programs built them: slim, Estimators, GANs, agents, language models."""

from functools import partial

import tensorflow as tf
from _training_cases import CASES, case, momentum
from tensorflow.contrib import model_pruning
from tensorflow.contrib.layers.python.layers import optimizers
from tensorflow.python.keras import optimizers as keras_1

train, contrib, slim = tf.train, tf.contrib, tf.contrib.slim


def updates():
    return tf.get_collection(tf.GraphKeys.UPDATE_OPS)


# Image classifiers


def slim_logits(images, **norm):
    with slim.arg_scope(
        [slim.conv2d, slim.fully_connected], weights_regularizer=slim.l2_regularizer(0.01)
    ), slim.arg_scope([slim.conv2d], normalizer_fn=slim.batch_norm, normalizer_params=norm):
        net = slim.repeat(images, 2, slim.conv2d, 3, [3, 3], scope="conv")
        return slim.fully_connected(slim.flatten(slim.max_pool2d(net, 2)), 3, None, scope="logits")


def slim_loss(p, **norm):
    p.output = slim_logits(p.input("images", [None, 4, 4, 2]), decay=0.9, **norm)
    labels = slim.one_hot_encoding(p.input("labels", [None], tf.int64), 3)
    tf.losses.softmax_cross_entropy(labels, p.output, label_smoothing=0.1)
    p.loss = tf.losses.get_total_loss()
    return p.loss


@case
def slim_train_op(p):
    return slim.learning.create_train_op(
        slim_loss(p),
        train.RMSPropOptimizer(train.exponential_decay(0.05, p.step, 4, 0.9, True), 0.9, 0.9, 1.0),
        clip_gradient_norm=0.5,
        gradient_multipliers={"logits/biases": 2.0},
        summarize_gradients=True,
    )


@case
def slim_in_place(p):
    return slim.learning.create_train_op(
        slim_loss(p, updates_collections=None, fused=False, scale=True), momentum(0.05)
    )


@case
def slim_debiased(p):
    return slim.learning.create_train_op(slim_loss(p, zero_debias_moving_mean=True), momentum(0.05))


@case
def slim_frozen_norms(p):
    """Fine-tuning, with the statistics and the first layer held."""
    loss = slim_loss(p, is_training=False)
    chosen = slim.get_variables("logits") + tf.trainable_variables("conv/conv_2")
    return slim.learning.create_train_op(loss, momentum(0.05), variables_to_train=chosen)


@case
def slim_clones(p):
    """Two clones with scaled losses and added gradients. The first one's statistics are kept."""
    images, labels = p.input("images", [None, 4, 4, 2]), p.input("labels", [None], tf.int64)
    optimizer, gradients, losses = momentum(0.05), [], []
    for n, (x, y) in enumerate(zip(tf.split(images, 2), tf.split(labels, 2))):
        shared = tf.variable_scope("net", reuse=n > 0, auxiliary_name_scope=False)
        with shared, tf.name_scope(f"clone_{n}"):
            logits = slim_logits(x, decay=0.9)
            loss = tf.div(tf.losses.sparse_softmax_cross_entropy(y, logits), 2.0)
        if n == 0:
            p.output, kept = logits, updates()
            loss = tf.add_n([loss, tf.add_n(tf.losses.get_regularization_losses())])
        losses.append(loss)
        gradients.append([gradient for gradient, _ in optimizer.compute_gradients(loss)])
    p.loss = tf.add_n(losses, name="total_loss")
    pairs = zip(map(tf.add_n, zip(*gradients)), tf.trainable_variables())
    with tf.control_dependencies([optimizer.apply_gradients(pairs, p.step), *kept]):
        return tf.identity(p.loss, name="train_op")


@case
def tutorial_towers(p):
    """Towers with averaged gradients, a smoothed loss for the summaries, and averaged weights."""
    x, labels = p.input("x", [None, 6]), p.input("labels", [None], tf.int64)
    optimizer = train.GradientDescentOptimizer(train.exponential_decay(0.3, p.step, 5, 0.5, True))
    towers = []
    for n, (x_part, y_part) in enumerate(zip(tf.split(x, 2), tf.split(labels, 2))):
        with tf.variable_scope(tf.get_variable_scope(), reuse=n > 0), tf.name_scope(f"tower_{n}"):
            hidden = tf.layers.dense(x_part, 8, tf.nn.relu, name="hidden")
            p.output = tf.layers.dense(hidden, 3, name="logits")
            entropy = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=y_part, logits=p.output)
            decay = tf.multiply(tf.nn.l2_loss(tf.trainable_variables()[0]), 0.004)
            p.loss = tf.add_n([tf.reduce_mean(entropy), decay], name="total_loss")
        smoothing = train.ExponentialMovingAverage(0.9, name="avg").apply([p.loss])
        with tf.control_dependencies([smoothing]):
            towers.append(optimizer.compute_gradients(tf.identity(p.loss)))
    pairs = [(tf.reduce_mean(tf.stack([g for g, _ in own]), 0), own[0][1]) for own in zip(*towers)]
    with tf.control_dependencies([optimizer.apply_gradients(pairs, p.step)]):
        return train.ExponentialMovingAverage(0.9, p.step).apply(tf.trainable_variables())


@case
def towers_clipped_apart(p):
    p.refused = "ApplyMomentum"
    towers = []
    for tower in "ab":
        with tf.variable_scope("", reuse=tf.AUTO_REUSE), tf.name_scope(tower):
            towers.append(tf.clip_by_global_norm(p.gradients(p.dense())[0], 0.3)[0])
    return momentum().apply_gradients(zip(map(tf.add_n, zip(*towers)), tf.trainable_variables()))


@case
def official_resnet(p):
    """A scaled loss, decay of all but the norms, and a stepped rate after a warm-up."""
    x = tf.layers.conv2d(p.input("images", [None, 4, 4, 2]), 3, 3, use_bias=False)
    x = tf.nn.relu(tf.layers.batch_normalization(x, 3, 0.9, 1e-5, training=True, fused=True))
    p.output = tf.layers.dense(tf.reduce_mean(x, [1, 2]), 3)
    labels = p.input("labels", [None], tf.int32)
    decayed = [v for v in tf.trainable_variables() if "batch_normalization" not in v.name]
    p.loss = tf.losses.sparse_softmax_cross_entropy(labels, p.output)
    p.loss += 0.01 * tf.add_n([tf.nn.l2_loss(v) for v in decayed])
    stepped = train.piecewise_constant(p.step, [7, 9], [0.2, 0.1, 0.02])
    rate = tf.cond(p.step < 5, lambda: 0.2 * tf.to_float(p.step) / 5, lambda: stepped)
    optimizer = momentum(rate)
    pairs = [(gradient / 128, v) for gradient, v in optimizer.compute_gradients(p.loss * 128)]
    return tf.group(optimizer.apply_gradients(pairs, p.step), updates())


@case
def norm_by_hand(p):
    """The batch norm that people wrote before there was one: averages of moments in a cond."""
    training = tf.placeholder(tf.bool, [], "phase_train")
    p.switches[training] = True

    def norm(x):
        beta, gamma = (
            tf.Variable(tf.zeros([8]), name="beta"),
            tf.Variable(tf.ones([8]), name="gamma"),
        )
        moments, averages = tf.nn.moments(x, [0]), train.ExponentialMovingAverage(0.5)

        def updated():
            with tf.control_dependencies([averages.apply(moments)]):
                return [tf.identity(moment) for moment in moments]

        mean, variance = tf.cond(training, updated, lambda: [averages.average(m) for m in moments])
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)

    return momentum().minimize(p.dense(middle=norm))


@case
def lars(p):
    return contrib.opt.LARSOptimizer(
        2.0, weight_decay=0.01, eeta=0.05, skip_list=["bias"]
    ).minimize(p.dense())


@case
def centre_loss(p):
    """Each class's centre moves towards its examples, outside the optimizer."""
    hidden = tf.layers.dense(p.input("x", [None, 6]), 4, name="hidden")
    loss, centres = p.classify(hidden), tf.get_variable("centres", [3, 4], trainable=False)
    own = tf.gather(centres, p.inputs[1])
    p.loss = loss + tf.reduce_mean(tf.square(hidden - own))
    with tf.control_dependencies([p.loss]):
        moved = tf.scatter_sub(centres, p.inputs[1], 0.1 * (own - hidden))
    return tf.group(momentum().minimize(p.loss), moved)


@case
def summed_with_penalty(p):
    """For the contract test: a penalty must count once, however many processes add their sums."""
    keep_prob = tf.placeholder(tf.float32, [], "keep_prob")
    p.switches[keep_prob] = 1.0
    penalty = contrib.layers.l1_l2_regularizer(0.01, 0.5)
    loss = p.dense(tf.reduce_sum, lambda x: tf.nn.dropout(x, keep_prob), kernel_regularizer=penalty)
    p.loss = loss + tf.losses.get_regularization_loss()
    return train.AdamOptimizer(0.01).minimize(p.loss)


@case
def weighted_losses(p):
    """Several of `tf.losses`, with weights, and an auxiliary head."""
    hidden = tf.layers.dense(p.input("x", [None, 6]), 8, tf.nn.elu, name="hidden")
    p.output, side = (tf.layers.dense(hidden, 3, name=name) for name in ("logits", "side"))
    labels, targets = p.input("labels", [None], tf.int32), p.input("targets", [None, 3])
    hot = tf.one_hot(labels, 3)
    tf.losses.sparse_softmax_cross_entropy(labels, p.output, tf.to_float(labels))
    tf.losses.sigmoid_cross_entropy(hot, side, 0.4, 0.1)
    tf.losses.log_loss(hot, tf.nn.softmax(side))
    tf.losses.hinge_loss(hot, p.output)
    tf.losses.absolute_difference(targets, side, reduction="weighted_mean")
    tf.losses.cosine_distance(targets, tf.nn.l2_normalize(side, 1), 1)
    tf.losses.mean_pairwise_squared_error(targets, side)
    tf.losses.mean_squared_error(*(tf.boolean_mask(x, labels > 2) for x in (targets, side)))
    tf.losses.add_loss(tf.reduce_mean(tf.nn.weighted_cross_entropy_with_logits(hot, side, 2.0)))
    p.loss = tf.losses.get_total_loss()
    return momentum(0.01).minimize(p.loss)


@case
def dead_branch(p):
    """A trained layer is switched off by a fed flag, and a penalty still reaches it."""
    switch = tf.placeholder(tf.float32, [], "share")
    p.switches[switch] = 0.0
    decay = contrib.layers.l2_regularizer(0.1)

    def middle(x):
        extra = tf.layers.dense(x, 8, kernel_regularizer=decay, name="extra")
        return tf.cond(switch > 0, lambda: extra, lambda: x)

    p.loss = p.dense(middle=middle) + tf.losses.get_regularization_loss()
    return train.AdamOptimizer(0.05).minimize(p.loss)


@case
def baseline(p):
    """REINFORCE, with a moving average of the rewards."""
    loss, rewards = p.dense(reduce=tf.identity), p.input("rewards", [None])
    mean = tf.Variable(0.5, False, name="baseline")
    p.loss = tf.reduce_mean(loss * (rewards - mean))
    with tf.control_dependencies([momentum().minimize(p.loss)]):
        return tf.group(mean.assign(0.8 * mean + 0.2 * tf.reduce_mean(rewards)))


@case
def keras_model(p):
    """A compiled Keras model, with its sample weights, regularizers, norms and metrics."""
    layers, x = tf.keras.layers, p.input("x", [None, 6])
    hidden = layers.Dense(8, kernel_regularizer=tf.keras.regularizers.l2(0.01), use_bias=False)
    start = layers.Input(tensor=x)
    end = layers.Dense(3, "softmax")(layers.BatchNormalization()(hidden(start)))
    model, labels = tf.keras.Model(start, end), p.input("labels", [None, 1], tf.int64)
    optimizer = tf.keras.optimizers.Adam(0.03, amsgrad=True)
    model.compile(optimizer, "sparse_categorical_crossentropy", target_tensors=[labels])
    p.switches[tf.keras.backend.learning_phase()] = True
    p.output, p.loss = end, model.total_loss
    return tf.group(optimizer.get_updates(p.loss, model.trainable_weights), model.updates)


@case
def decaying_variable(p):
    """The rate is a variable, which the training op multiplies down."""
    rate = tf.Variable(0.4, False, name="rate")
    with tf.control_dependencies([momentum(rate).minimize(p.dense())]):
        return tf.group(rate.assign(rate * 0.9))


@case
def descent_by_hand(p):
    gradients, weights = p.gradients(p.dense())
    return tf.group([w.assign_sub(0.3 * g) for g, w in zip(gradients, weights)])


@case
def skips_bad_steps(p):
    p.refused = "ApplyGradientDescent"
    manager = contrib.mixed_precision.FixedLossScaleManager(128)
    inner = train.GradientDescentOptimizer(0.3)
    return contrib.mixed_precision.LossScaleOptimizer(inner, manager).minimize(p.dense())


@case
def sampled_softmax(p):
    """With every class sampled, so that it is not random."""
    table, weights = tf.get_variable("table", [12, 4]), tf.get_variable("weights", [12, 4])
    p.output = tf.nn.embedding_lookup(table, p.input("words", [None], tf.int32))
    labels = p.input("next_words", [None, 1], tf.int64)
    sampled = tf.range(12, dtype=tf.int64), tf.ones_like(labels, tf.float32), tf.ones([12])
    biases = tf.get_variable("biases", [12])
    p.loss = tf.reduce_mean(tf.nn.nce_loss(weights, biases, labels, p.output, 12, 12, 1, sampled))
    return train.AdagradOptimizer(0.3).minimize(p.loss)


# Estimators and contrib


@case
def estimator_head(p):
    hidden = tf.layers.dense(p.input("x", [None, 6]), 8, tf.nn.relu)
    p.output = tf.layers.dense(hidden, 3)
    optimizer = contrib.estimator.clip_gradients_by_norm(train.AdagradOptimizer(0.2), 0.4)
    p.step  # noqa: B018
    spec = contrib.estimator.multi_class_head(3).create_estimator_spec(
        {}, "train", p.output, p.input("labels", [None, 1], tf.int64), optimizer
    )
    p.loss = spec.loss
    return spec.train_op


@case
def with_metrics(p):
    """The training op also feeds a streaming metric, checks numbers and counts examples."""
    loss = tf.check_numerics(p.dense(), "The loss is not finite")
    _, accuracy = tf.metrics.accuracy(p.inputs[1], tf.argmax(p.output, 1))
    seen = tf.Variable(0, False, name="seen").assign_add(tf.shape(p.output)[0])
    return tf.group(train.AdamOptimizer(0.03).minimize(loss, p.step), accuracy, seen)


@case
def optimize_loss_decayed(p):
    return contrib.layers.optimize_loss(
        p.embedded(),
        p.step,
        0.3,
        "Momentum",
        gradient_multipliers={"table:0": 0.5},
        clip_gradients=0.3,
        learning_rate_decay_fn=partial(train.exponential_decay, decay_steps=4, decay_rate=0.5),
    )


@case
def adaptive_clipping(p):
    p.refused = "OptimizeLoss"
    clip = optimizers.adaptive_clipping_fn(global_step=p.step)
    return contrib.layers.optimize_loss(p.dense(), p.step, 0.1, "SGD", clip_gradients=clip)


@case
def averaging_optimizer(p):
    return contrib.opt.MovingAverageOptimizer(momentum(), 0.7).minimize(p.dense(), p.step)


@case
def averaged_before(p):
    """The averages run before the weights change, as they do when nothing orders the two."""
    loss = p.dense()
    averaging = train.ExponentialMovingAverage(0.5).apply(tf.trainable_variables())
    with tf.control_dependencies([averaging]):
        return momentum().minimize(loss)


@case
def lazy_adam(p):
    p.refused = "ScatterSub"
    return contrib.opt.LazyAdamOptimizer(0.05).minimize(p.embedded())


@case
def momentum_w(p):
    gradients, weights = p.gradients(p.dense())
    factor = train.piecewise_constant(p.step, [6], [1.0, 0.3])
    optimizer = contrib.opt.MomentumWOptimizer(0.02 * factor, 0.2 * factor, 0.9)
    with tf.control_dependencies(gradients):
        return optimizer.apply_gradients(zip(gradients, weights), p.step, None, weights[::2])


@case
def power_sign(p):
    return contrib.opt.PowerSignOptimizer(0.05).minimize(p.dense())


@case
def add_sign(p):
    return contrib.opt.AddSignOptimizer(0.05).minimize(p.dense())


@case
def accumulated(p):
    """One op adds gradients up, and the chosen one applies the sums."""
    p.refused = "ApplyMomentum"
    gradients, weights = p.gradients(p.dense())
    sums = [tf.Variable(tf.zeros_like(w), False) for w in weights]
    p.other_ops += [total.assign_add(gradient) for total, gradient in zip(sums, gradients)]
    return momentum().apply_gradients(zip(sums, weights))


@case
def finite_gradients(p):
    def finite(gradients):
        return [tf.where(tf.is_nan(g), tf.zeros_like(g), g) for g in gradients]

    return p.apply(momentum(), p.dense(), lambda gs: tf.clip_by_global_norm(finite(gs), 0.4)[0])


@case
def normalized_gradients(p):
    p.refused = "ApplyMomentum"

    def normalized(gradients):
        norm = tf.global_norm(gradients)
        return [gradient / (norm + 1e-6) for gradient in gradients]

    return p.apply(momentum(0.05), p.dense(), normalized)


@case
def clip_mean_norm(p):
    return p.apply(momentum(), p.dense(), lambda gs: [tf.clip_by_average_norm(g, 0.01) for g in gs])


@case
def scheduled_momentum(p):
    rising = train.piecewise_constant(p.step, [6], [0.5, 0.9])
    return train.MomentumOptimizer(0.1, rising).minimize(p.dense(), p.step)


@case
def max_norm(p):
    p.refused = "AssignVariableOp"
    with tf.variable_scope("", use_resource=True):
        return momentum().minimize(p.dense(kernel_constraint=tf.keras.constraints.MaxNorm(0.9)))


@case
def float64(p):
    hidden = tf.layers.dense(p.input("x", [None, 6], tf.float64), 8, tf.tanh, name="hidden")
    return train.AdamOptimizer(0.03).minimize(p.classify(hidden))


def pruned(p, decay):
    def layer(x, units, activation):
        return model_pruning.masked_fully_connected(
            x, units, activation, weights_regularizer=slim.l2_regularizer(decay)
        )

    p.output = layer(layer(p.input("x", [None, 6]), 8, tf.tanh), 3, None)
    tf.losses.sparse_softmax_cross_entropy(p.input("labels", [None], tf.int64), p.output)
    p.loss = tf.losses.get_total_loss()
    settings = model_pruning.get_pruning_hparams().parse("threshold_decay=0.0")
    pruning = model_pruning.Pruning(settings, p.step, sparsity=tf.constant(0.5))
    p.other_ops.append(pruning.mask_update_op())
    return p.apply(momentum(), p.loss, lambda gs: tf.clip_by_global_norm(gs, 0.3)[0])


CASES["pruned"] = partial(pruned, decay=0.0)
CASES["pruned_decayed"] = partial(pruned, decay=0.02)


def old_keras(make, p):
    """Keras 2's optimizers are all assignments, and it calls their slots trainable."""
    loss, weights, optimizer = p.dense(), tf.trainable_variables(), make()
    gradients = tf.tuple(optimizer.get_gradients(loss, weights))
    optimizer.get_gradients = lambda *_: gradients  # or the updates would race them
    return tf.group(optimizer.get_updates(loss, weights))


OLD_KERAS = {
    "adam": lambda: keras_1.Adam(0.03, clipnorm=0.3),
    "sgd": lambda: keras_1.SGD(0.1, 0.9, nesterov=True, clipvalue=0.05),
    "adadelta": keras_1.Adadelta,
}


# Rates


def manual_stepping(step):
    """As the object detection code has it."""
    index = tf.reduce_max(tf.where(step >= [0, 5, 8], [0, 1, 2], [0, 0, 0]))
    return tf.reduce_sum([0.3, 0.1, 0.2] * tf.one_hot(index, 3))


def warmed_cosine(step):
    now = tf.to_float(step)
    rate = 0.15 * (1 + tf.cos(3.14159265 * (now - 5) / 5.0))
    return tf.where(step > 9, 0.0, tf.where(step < 5, 0.04 * now + 0.01, rate))


RATES = {
    "manual": manual_stepping,
    "warmed_cosine": warmed_cosine,
    "case": lambda step: tf.case(
        [(step < 5, lambda: 0.3), (step < 8, lambda: 0.1)], lambda: 0.02, exclusive=False
    ),
    "by_epoch": lambda step: tf.maximum(0.4 * 0.5 ** tf.to_float(step // 4), 0.12),
    "table": lambda step: tf.gather([0.3, 0.1, 0.2], tf.minimum(step // 4, 2)),
    "narrowed": lambda step: train.piecewise_constant(tf.to_int32(step), [6], [0.3, 0.1]),
}
for name, schedule in RATES.items():
    CASES["rate_" + name] = lambda p, f=schedule: momentum(f(p.step)).minimize(p.dense(), p.step)
for name, make in OLD_KERAS.items():
    CASES["old_keras_" + name] = partial(old_keras, make)


@case
def fed_epoch(p):
    """The rate is a formula of a fed number."""
    loss = p.dense()
    return momentum(0.3 * 0.5 ** (10 * p.input("epoch", []))).minimize(loss)


# Language models


def language_model(p, cell):
    words, targets = (p.input(name, [8, 3], tf.int32) for name in ("words", "next_words"))
    rows = tf.nn.embedding_lookup(tf.get_variable("embedding", [12, 4]), words)
    outputs, _ = tf.nn.dynamic_rnn(cell, rows, dtype=tf.float32)
    weights, bias = tf.get_variable("softmax_w", [4, 12]), tf.get_variable("softmax_b", [12])
    p.output = tf.reshape(tf.nn.xw_plus_b(tf.reshape(outputs, [-1, 4]), weights, bias), [8, 3, 12])
    losses = contrib.seq2seq.sequence_loss(p.output, targets, tf.ones([8, 3]), False, True)
    p.loss = tf.reduce_sum(losses)
    return p.loss


@case
def penn_treebank(p):
    cells = tf.nn.rnn_cell.MultiRNNCell([tf.nn.rnn_cell.BasicLSTMCell(4) for _ in range(2)])
    rate = tf.Variable(0.0, trainable=False)
    p.other_ops.append(rate.assign(0.8))
    optimizer = train.GradientDescentOptimizer(rate)
    return p.apply(optimizer, language_model(p, cells), lambda g: tf.clip_by_global_norm(g, 0.3)[0])


@case
def lookups_clipped_by_value(p):
    optimizer = train.AdamOptimizer(0.05)
    pairs = optimizer.compute_gradients(language_model(p, tf.nn.rnn_cell.GRUCell(4)))
    return optimizer.apply_gradients([(tf.clip_by_value(g, -0.01, 0.01), v) for g, v in pairs])


@case
def gates_clipped_apart(p):
    """A GRU has two kernels, which its layer would hold as one."""
    _, last = tf.nn.dynamic_rnn(
        tf.nn.rnn_cell.GRUCell(4), p.input("x", [None, 3, 2]), dtype="float32"
    )
    return slim.learning.create_train_op(p.classify(last), momentum(), clip_gradient_norm=0.05)


@case
def lookups_made_dense(p):
    def clip(gradients):
        return [tf.clip_by_value(tf.convert_to_tensor(g), -0.02, 0.02) for g in gradients]

    return p.apply(momentum(), p.embedded(), clip)


@case
def lookups_clipped_by_norm(p):
    return p.apply(momentum(), p.embedded(), lambda gs: [tf.clip_by_norm(g, 0.1) for g in gs])


@case
def factorization(p):
    """Tables that are looked up twice, a vector of biases, and a penalty on the rows in use."""
    table, biases = tf.get_variable("table", [12, 4]), tf.get_variable("biases", [12])
    ids = [p.input(name, [None], tf.int32) for name in ("words", "other_words")]
    left, right = (tf.nn.embedding_lookup(table, own) for own in ids)
    p.output = tf.reduce_sum(left * right, 1) + tf.nn.embedding_lookup(biases, ids[1])
    p.loss = tf.nn.l2_loss(p.output - p.input("ratings", [None])) + 0.05 * tf.nn.l2_loss(left)
    return momentum(0.03).minimize(p.loss)


@case
def decayed_table(p):
    """A penalty on the whole table makes its gradient dense."""
    p.loss = p.embedded() + 0.02 * tf.nn.l2_loss(tf.trainable_variables()[0])
    return p.apply(momentum(), p.loss, lambda gs: tf.clip_by_global_norm(gs, 0.3)[0])


@case
def lookups_in_towers(p):
    towers = []
    for tower in "ab":
        with tf.variable_scope("", reuse=tf.AUTO_REUSE), tf.name_scope(tower):
            towers.append(p.gradients(p.embedded())[0])

    def mean(gradients):
        if not isinstance(gradients[0], tf.IndexedSlices):
            return tf.add_n(gradients) / 2
        values, rows = zip(*((g.values, g.indices) for g in gradients))
        return tf.IndexedSlices(tf.concat(values, 0) / 2, tf.concat(rows, 0))

    return momentum().apply_gradients(zip(map(mean, zip(*towers)), tf.trainable_variables()))


@case
def padding_row(p):
    """Memory networks keep the first row of a table at zero, by way of its gradient."""
    p.refused = "concat"

    def without_first(gradients):
        rest = tf.slice(tf.convert_to_tensor(gradients[0]), [1, 0], [-1, -1])
        return [tf.concat([tf.zeros([1, 4]), rest], 0), *gradients[1:]]

    return p.apply(momentum(), p.embedded(), without_first)


@case
def kept_state(p):
    """An RNN's state lives in a variable from one batch to the next."""
    state = tf.Variable(tf.zeros([8, 4]), False, name="state")
    cell = tf.nn.rnn_cell.GRUCell(4)
    _, last = tf.nn.dynamic_rnn(cell, p.input("x", [8, 3, 2]), initial_state=state + 0)
    with tf.control_dependencies([momentum().minimize(p.classify(last))]):
        return tf.group(state.assign(last))


# GANs


def players(p, weight=lambda w: w):
    def discriminator(x):
        with tf.variable_scope("discriminator", reuse=tf.AUTO_REUSE):
            x = tf.nn.conv2d(x, weight(tf.get_variable("w", [3, 3, 1, 3])), [1, 2, 2, 1], "SAME")
            return tf.layers.dense(tf.layers.flatten(tf.nn.leaky_relu(x)), 1, name="score")

    with tf.variable_scope("generator"):
        x = tf.reshape(tf.layers.dense(p.input("z", [None, 3]), 8, use_bias=False), [-1, 2, 2, 2])
        x = tf.nn.relu(tf.layers.batch_normalization(x, momentum=0.9, training=True))
        p.output = tf.layers.conv2d_transpose(x, 1, 3, 2, "same", activation=tf.tanh)
    return discriminator, p.input("real", [None, 4, 4, 1])


def minimize(scope, loss, step=None):
    with tf.control_dependencies(updates()):
        optimizer = train.AdamOptimizer(0.01, 0.5, name=f"train_{scope}")
        return optimizer.minimize(loss, step, tf.trainable_variables(scope))


def dcgan(chosen, p):
    def entropy(logits, like):
        labels = like(logits)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))

    discriminator, real = players(p)
    fake = discriminator(p.output)
    losses = {
        "discriminator": entropy(discriminator(real), tf.ones_like) + entropy(fake, tf.zeros_like),
        "generator": entropy(fake, tf.ones_like),
    }
    ops = {scope: minimize(scope, loss) for scope, loss in losses.items()}
    p.other_ops += ops.values()
    p.loss = losses[chosen]
    return ops[chosen]


CASES["dcgan_generator"] = partial(dcgan, "generator")
CASES["dcgan_discriminator"] = partial(dcgan, "discriminator")


@case
def gradient_penalty(p):
    discriminator, real = players(p)
    mixed = real + tf.sigmoid(p.input("share", [None, 1, 1, 1])) * (p.output - real)
    (slope,) = tf.gradients(discriminator(mixed), [mixed])
    penalty = tf.reduce_mean((tf.sqrt(tf.reduce_sum(tf.square(slope), [1, 2, 3])) - 1) ** 2)
    distance = tf.reduce_mean(discriminator(p.output)) - tf.reduce_mean(discriminator(real))
    p.loss = distance + 10 * penalty
    return minimize("discriminator", p.loss)


@case
def spectral_norm(p):
    def normalized(weight):
        flat = tf.reshape(weight, [-1, 3])
        u = tf.get_variable("u", [1, 3], trainable=False)
        v = tf.stop_gradient(tf.nn.l2_normalize(tf.matmul(u, flat, transpose_b=True)))
        new_u = tf.stop_gradient(tf.nn.l2_normalize(tf.matmul(v, flat)))
        with tf.control_dependencies([u.assign(new_u)]):
            return weight / tf.matmul(tf.matmul(v, flat), new_u, transpose_b=True)

    discriminator, real = players(p, normalized)
    on_real, on_fake = tf.split(discriminator(tf.concat([real, p.output], 0)), 2)
    p.loss = tf.reduce_mean(tf.nn.relu(1 - on_real)) + tf.reduce_mean(tf.nn.relu(1 + on_fake))
    return minimize("discriminator", p.loss)


@case
def equilibrium(p):
    """BEGAN: both players step at once, and then a scalar that their losses read is steered."""
    discriminator, real = players(p)
    k = tf.Variable(0.3, False, name="k")
    on_real, on_fake = (tf.reduce_mean(tf.abs(discriminator(x))) for x in (real, p.output))
    p.loss = on_real - k * on_fake
    own, other = tf.trainable_variables("discriminator"), tf.trainable_variables("generator")
    gradients = tf.tuple(tf.gradients(p.loss, own) + tf.gradients(on_fake, other))
    update = momentum(0.02).apply_gradients(zip(gradients, own + other))
    with tf.control_dependencies([update, *updates()]):
        return tf.group(k.assign(tf.clip_by_value(k + 0.1 * (0.5 * on_real - on_fake), 0, 1)))


@case
def reversed_gradient(p):
    return momentum().minimize(p.dense(middle=lambda x: tf.stop_gradient(1.5 * x) - 0.5 * x))


# Agents


def two_layers(scope, x, units, **options):
    with tf.variable_scope(scope, reuse=tf.AUTO_REUSE):
        hidden = tf.layers.dense(x, 5, tf.tanh, name="hidden", **options)
        return tf.layers.dense(hidden, units, name="out", **options)


@case
def deep_q(p):
    p.output = two_layers("online", p.input("state", [None, 4]), 3)
    later = two_layers("target", p.input("next_state", [None, 4]), 3)
    actions = p.input("actions", [None], tf.int32)
    taken = tf.gather_nd(p.output, tf.stack([tf.range(tf.shape(actions)[0]), actions], 1))
    wanted = tf.stop_gradient(p.input("rewards", [None]) + 0.9 * tf.reduce_max(later, 1))
    p.loss = tf.losses.huber_loss(wanted, taken)
    pairs = zip(tf.global_variables("target"), tf.global_variables("online"))
    p.other_ops += [tf.assign(old, new, name="copy") for old, new in pairs]
    return train.RMSPropOptimizer(0.02, 0.95, 0.95, 0.01).minimize(p.loss)


@case
def advantage_actor_critic(p):
    hidden = tf.layers.dense(p.input("state", [None, 4]), 6, tf.tanh)
    p.output, value = tf.layers.dense(hidden, 3), tf.layers.dense(hidden, 1)[:, 0]
    policy = tf.distributions.Categorical(p.output)
    advantage = p.input("returns", [None]) - value
    gain = policy.log_prob(p.input("actions", [None], tf.int32)) * tf.stop_gradient(advantage)
    p.loss = tf.reduce_mean(0.5 * advantage**2 - gain - 0.01 * policy.entropy())
    optimizer = train.RMSPropOptimizer(p.input("rate", []), 0.99, epsilon=1e-5)
    return p.apply(optimizer, p.loss, lambda gs: tf.clip_by_global_norm(gs, 0.5)[0])


@case
def actor_by_fed_gradient(p):
    """DDPG's actor, which is fed the critic's gradient."""
    p.output = tf.tanh(two_layers("actor", p.input("state", [None, 4]), 2))
    direction, weights = p.input("action_gradient", [None, 2]), tf.trainable_variables()
    gradients = tf.tuple(tf.gradients(p.output, weights, -direction))
    p.loss = tf.reduce_mean(p.output**2)
    return train.AdamOptimizer(0.02).apply_gradients(zip([g / 8 for g in gradients], weights))


@case
def actor_by_critic(p):
    """The same within one graph, and climbing by a negative rate."""
    state = p.input("state", [None, 4])
    p.output = tf.tanh(two_layers("actor", state, 2))
    value = two_layers("critic", tf.concat([state, p.output], 1), 1)
    weights = tf.trainable_variables("actor")
    gradients = tf.gradients(p.output, weights, tf.gradients(value, p.output)[0])
    p.loss = tf.reduce_mean(value)
    return train.AdamOptimizer(-0.02).apply_gradients(zip(tf.tuple(gradients), weights))


@case
def critic_after_targets(p):
    """The targets are moved first, and then read."""
    state, rewards = p.input("state", [None, 4]), p.input("rewards", [None, 1])
    p.output = two_layers("critic", state, 1)
    averages = train.ExponentialMovingAverage(0.8)
    moved = averages.apply(tf.trainable_variables())

    def getter(getter, *args, **options):
        return averages.average(getter(*args, **options))

    with tf.control_dependencies([moved]), tf.variable_scope("", custom_getter=getter):
        wanted = rewards + 0.9 * two_layers("critic", state + 1, 1)
    p.loss = tf.losses.mean_squared_error(wanted, p.output)
    return momentum(0.05).minimize(p.loss)


@case
def tagger(p):
    """A CRF's likelihood, which branches on the length and loops over the steps."""
    hidden = tf.layers.dense(p.input("x", [None, 4, 2]), 3, name="logits")
    p.output = tf.reshape(hidden, [tf.shape(hidden)[0], -1, 3], "scores")  # of no known length
    tags = tf.reshape(p.input("tags", [None, 4], tf.int32), [tf.shape(hidden)[0], -1])
    lengths = p.input("extra_steps", [None], tf.int32) + 2
    likelihoods, _ = tf.contrib.crf.crf_log_likelihood(p.output, tags, lengths)
    p.loss = -tf.reduce_mean(likelihoods)
    return momentum(0.05).minimize(p.loss)


@case
def worker(p):
    """A3C: a worker's gradients go to the shared network."""
    p.refused = "ApplyMomentum"
    state = p.input("state", [None, 4])
    two_layers("shared", state, 1)
    p.output = two_layers("worker", state, 1)
    p.loss = tf.reduce_mean(tf.square(p.output - p.input("returns", [None, 1])))
    gradients = tf.gradients(p.loss, tf.trainable_variables("worker"))
    return momentum().apply_gradients(zip(gradients, tf.trainable_variables("shared")))
