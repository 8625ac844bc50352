"""Dense and convolutional networks, norms, dropout, embeddings and attention."""

import tensorflow as tf
from tensorflow.contrib import slim

from _graphs.cases import MODELS, fixed, floats, ids, lengths, model

layers, keras = tf.layers, tf.keras.layers
VECTORS = floats("x", "B", 6)
IMAGES = floats("images", "B", "H", "W", 3)
SMALL_IMAGES = floats("images", "B", 8, 8, 3)


def small_classifier(images):
    x = layers.conv2d(images, 4, 3, strides=2, padding="same", use_bias=False, name="conv1")
    x = tf.nn.relu(layers.batch_normalization(x, name="norm1"))
    x = layers.max_pooling2d(x, 2, 2)
    return layers.dense(layers.flatten(x), 5, name="logits")


for kind in ("meta", "frozen", "frozen_text", "saved_model", "saved_model_text", "estimator"):
    model(SMALL_IMAGES, kind=kind)(small_classifier)
    MODELS["file-" + kind.replace("_", "-")] = MODELS.pop("small-classifier")


@model(VECTORS)
def mlp_by_hand(x):
    for size in (8, 7):
        weights = tf.Variable(tf.truncated_normal([int(x.shape[1]), size], stddev=0.4, seed=size))
        x = tf.nn.sigmoid(tf.matmul(x, weights) + tf.Variable(tf.zeros([size])))
    logits = tf.nn.xw_plus_b(x, tf.get_variable("w", [7, 3]), tf.get_variable("b", [3]))
    return tf.nn.softmax(logits), tf.argmax(logits, 1)


@model(VECTORS, resource=True)
def mlp_resource(x):
    return layers.dense(layers.dense(x, 8, tf.nn.elu), 3, use_bias=False)


@model(VECTORS)
def tied_autoencoder(x):
    weights = tf.get_variable("weights", [6, 3])
    code = tf.tanh(tf.matmul(x, weights) + tf.get_variable("encoder_bias", [3]))
    return tf.matmul(code, weights, transpose_b=True) + tf.get_variable("decoder_bias", [6])


@model(floats("left", "B", 6), floats("right", "B", 6))
def siamese(left, right):
    def tower(x):
        with tf.variable_scope("tower", reuse=tf.AUTO_REUSE):
            x = layers.dense(x, 5, tf.nn.leaky_relu, name="hidden")
            return tf.nn.l2_normalize(layers.dense(x, 4, name="code"), 1)

    return tf.reduce_sum(tower(left) * tower(right), 1)


@model(floats("x", "B", "T", 6))
def dense_on_sequences(x):
    return slim.fully_connected(layers.dense(x, 5, tf.nn.softplus), 3)


@model(ids("words", 11, "B", "T"))
def embedding(words):
    vectors = tf.nn.embedding_lookup(tf.get_variable("table", [11, 4]), words)
    return layers.dense(tf.reduce_mean(vectors, 1), 3)


@model(ids("words", 11, "B", "T"))
def partitioned(words):
    with tf.variable_scope("net", partitioner=tf.fixed_size_partitioner(3)):
        table = tf.get_variable("table", [11, 4])
        by_mod = tf.nn.embedding_lookup(table, words)
        by_div = tf.nn.embedding_lookup(table, words, partition_strategy="div")
        return layers.dense(tf.reduce_max(by_mod + 2 * by_div, 1), 3)


@model(ids("words", 11, "B", 7), resource=True)
def text_cnn(words):
    x = tf.nn.embedding_lookup(tf.get_variable("table", [11, 4]), words)[..., None]
    pooled = []
    for width in (2, 3, 4):
        with tf.variable_scope(f"conv-maxpool-{width}"):
            y = tf.nn.conv2d(x, tf.get_variable("W", [width, 4, 1, 3]), [1, 1, 1, 1], "VALID")
            y = tf.nn.relu(tf.nn.bias_add(y, tf.get_variable("b", [3])))
            pooled.append(tf.nn.max_pool(y, [1, 8 - width, 1, 1], [1, 1, 1, 1], "VALID"))
    x = tf.nn.dropout(tf.reshape(tf.concat(pooled, 3), [-1, 9]), fixed("keep_prob", 1.0))
    return layers.dense(x, 2)


@model(IMAGES)
def resnet(images):
    training = fixed("is_training", False)

    def unit(x, filters, size, stride, name):
        x = layers.conv2d(x, filters, size, stride, "same", use_bias=False, name="conv" + name)
        return layers.batch_normalization(x, training=training, name="norm" + name)

    x = tf.nn.relu(unit(images, 4, 3, 1, "0"))
    for stage, filters in enumerate((4, 6)):
        for block in range(3):
            with tf.variable_scope(f"stage{stage + 1}/block{block + 1}"):
                stride = 2 if stage and not block else 1
                y = unit(tf.nn.relu(unit(x, filters, 3, stride, "1")), filters, 3, 1, "2")
                x = tf.nn.relu(y + (x if stride == 1 else unit(x, filters, 1, 2, "_shortcut")))
    return layers.dense(tf.reduce_mean(x, [1, 2]), 5, name="logits")


@model(IMAGES)
def slim_mobilenet(images):
    norm = {"is_training": fixed("is_training", False), "scale": True}
    with slim.arg_scope(
        [slim.conv2d, slim.separable_conv2d],
        activation_fn=tf.nn.relu6,
        normalizer_fn=slim.batch_norm,
        normalizer_params=norm,
    ):
        x = slim.conv2d(images, 4, 3, 2)
        for index in range(2):
            x = slim.separable_conv2d(x, None, 3, 1, stride=index + 1, scope=f"depthwise{index}")
            x = slim.conv2d(x, 6, 1, scope=f"pointwise{index}")
    x = slim.dropout(tf.reduce_mean(x, [1, 2], True), 0.8, is_training=norm["is_training"])
    return tf.squeeze(slim.conv2d(x, 3, 1, activation_fn=None), [1, 2])


@model(IMAGES)
def dilated(images):
    x = layers.conv2d(images, 4, 3, padding="same", dilation_rate=2, activation=tf.nn.relu)
    x = tf.nn.atrous_conv2d(x, tf.get_variable("atrous", [2, 3, 4, 3]), 3, "SAME")
    kernel = tf.get_variable("depthwise", [3, 3, 3, 2])
    x = tf.nn.depthwise_conv2d(x, kernel, [1, 1, 1, 1], "SAME", rate=[2, 2])
    return layers.conv2d(x, 2, 2, dilation_rate=(2, 3))


@model(floats("audio", "B", "W", 2))
def wavenet(audio):
    x = layers.conv1d(audio, 4, 1)
    for rate in (1, 2, 4):
        with tf.variable_scope(f"dilation{rate}"):
            past = tf.pad(x, [[0, 0], [rate, 0], [0, 0]])
            signal, gate = tf.split(layers.conv1d(past, 8, 2, dilation_rate=rate), 2, 2)
            x += layers.conv1d(tf.tanh(signal) * tf.sigmoid(gate), 4, 1)
    x = layers.max_pooling1d(layers.conv1d(x, 3, 4, 2, "same"), 2, 2, "same")
    return layers.average_pooling1d(x, 3, 1, "same")


@model(IMAGES)
def transposed(images):
    x = layers.conv2d(images, 4, 3, 2, "same", activation=tf.nn.leaky_relu)
    kernel = tf.get_variable("up", [3, 3, 3, 4])
    x = tf.nn.conv2d_transpose(x, kernel, tf.shape(images), [1, 2, 2, 1])
    x = layers.conv2d_transpose(tf.concat([x, images], 3), 2, 4, 2, "same")
    return layers.conv2d_transpose(x, 2, (2, 3), (3, 1))


@model(floats("noise", "B", 5))
def dcgan(noise):
    x = tf.reshape(layers.dense(noise, 2 * 2 * 4), [-1, 2, 2, 4])
    x = tf.nn.relu(slim.batch_norm(x, is_training=False, updates_collections=None))
    return slim.conv2d_transpose(x, 1, 5, 2, activation_fn=tf.tanh)


@model(IMAGES)
def separable(images):
    x = layers.separable_conv2d(images, 4, 3, 2, "same", depth_multiplier=2)
    x = tf.nn.lrn(tf.nn.relu(x), 1, alpha=0.1, beta=0.75)
    return layers.average_pooling2d(layers.max_pooling2d(x, 3, 2, "same"), 2, 1, "same")


@model(floats("volume", "B", "T", "H", "W", 2))
def conv3d(volume):
    x = layers.conv3d(volume, 3, (2, 3, 3), (1, 2, 2), "same", activation=tf.nn.relu)
    x = layers.max_pooling3d(layers.batch_normalization(x), 2, 2, "same")
    return layers.average_pooling3d(layers.conv3d_transpose(x, 2, 3, 2, "same"), 2, 1)


@model(floats("images", "B", 3, "H", "W"), kind="channels_first")
def channels_first(images):
    first = {"data_format": "channels_first"}
    x = layers.conv2d(images, 4, 3, 2, "same", **first)
    x = tf.nn.relu(layers.batch_normalization(x, 1, fused=True))
    x = layers.conv2d(layers.max_pooling2d(x, 2, 1, "same", **first), 3, (1, 2), **first)
    return layers.dense(tf.reduce_mean(layers.average_pooling2d(x, 2, 2, **first), [2, 3]), 2)


@model(IMAGES)
def resizing(images):
    x = layers.conv2d(images, 4, 3, 2, "same")
    x = tf.image.resize_bilinear(x, tf.shape(images)[1:3], align_corners=True)
    x = layers.conv2d(tf.image.resize_nearest_neighbor(x, tf.shape(x)[1:3] * 2), 4, 3)
    x = tf.depth_to_space(tf.image.resize_images(x, [5, 7]), 2)
    return layers.conv2d(tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT"), 2, 3)


def norms(images, training):
    x = layers.conv2d(images, 4, 3)
    x = layers.batch_normalization(x, training=training, momentum=0.9, name="fused")
    x = layers.batch_normalization(tf.tanh(x), training=training, fused=False, name="unfused")
    x = slim.batch_norm(tf.tanh(x), is_training=training, updates_collections=None, scope="slim")
    x = layers.dense(tf.reduce_max(x, [1, 2]), 5)
    return layers.batch_normalization(x, training=training, center=False, name="vectors")


@model(IMAGES)
def batch_norm_flag(images):
    return norms(images, fixed("is_training", False))


@model(IMAGES)
def batch_norm_inference(images):
    return norms(images, False)


@model(IMAGES)
def batch_norm_moving_average(images):
    """The recipe that was passed around before there was a layer."""
    x, training = layers.conv2d(images, 4, 3), fixed("phase_train", False)
    with tf.variable_scope("bn"):
        beta, gamma = (
            tf.Variable(tf.zeros([4]), name="beta"),
            tf.Variable(tf.ones([4]), name="gamma"),
        )
        moments = tf.nn.moments(x, [0, 1, 2])
        average = tf.train.ExponentialMovingAverage(0.5)

        def update():
            with tf.control_dependencies([average.apply(moments)]):
                return [tf.identity(moment) for moment in moments]

        mean, variance = tf.cond(training, update, lambda: [average.average(m) for m in moments])
        return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)


@model(IMAGES)
def other_norms(images):
    x = tf.contrib.layers.instance_norm(layers.conv2d(images, 4, 3))
    x = tf.contrib.layers.layer_norm(tf.tanh(x))
    return tf.contrib.layers.layer_norm(layers.dense(tf.reduce_max(x, [1, 2]), 5))


@model(VECTORS)
def dropouts(x):
    keep, training = fixed("keep_prob", 1.0), fixed("is_training", False)
    x = layers.dense(x, 5)
    with tf.name_scope("old_dropout"):  # as tf.nn.dropout was until version 1.12
        x = tf.div(x, keep) * tf.floor(keep + tf.random_uniform(tf.shape(x)))
    x = tf.nn.dropout(layers.dense(x, 5), keep_prob=keep)
    x = tf.nn.dropout(layers.dense(x, 5), rate=fixed("rate", 0.0))
    x = layers.dropout(layers.dense(x, 5), 0.3, training=training)
    return layers.dropout(layers.dense(x, 5), 0.4, [1, 5], training=training)


@model(SMALL_IMAGES, resource=True)
def keras_cnn(images):
    x = keras.Conv2D(4, 3, padding="same")(keras.ZeroPadding2D(((0, 1), (1, 0)))(images))
    x = keras.PReLU(shared_axes=[1, 2])(keras.BatchNormalization()(x))
    x = keras.DepthwiseConv2D(3, 2)(keras.SpatialDropout2D(0.2)(x))
    x = keras.Cropping2D(1)(keras.UpSampling2D()(keras.MaxPool2D()(x)))
    x = keras.Dropout(0.5)(keras.Dense(6, "selu")(keras.Flatten()(x)))
    return keras.Dense(3, "softmax")(keras.LayerNormalization()(x))


@model(floats("memory", "B", "T", 4), floats("query", "B", 3), lengths())
def additive_attention(memory, query, lengths):
    energy = tf.tanh(layers.dense(memory, 5, use_bias=False) + layers.dense(query, 5)[:, None])
    scores = tf.tensordot(energy, tf.get_variable("v", [5]), 1)
    mask = tf.sequence_mask(lengths, tf.shape(memory)[1])
    weights = tf.nn.softmax(tf.where(mask, scores, tf.fill(tf.shape(scores), -1e9)))
    return tf.einsum("bt,btd->bd", weights, memory), weights


@model(ids("words", 11, "B", "T"), lengths())
def transformer(words, lengths):
    batch, time = tf.shape(words)[0], tf.shape(words)[1]
    x = tf.gather(tf.get_variable("words", [11, 8]), words)
    x += tf.get_variable("positions", [12, 8])[:time]
    visible = tf.linalg.band_part(tf.ones([time, time]), -1, 0)
    visible *= tf.sequence_mask(lengths, time, tf.float32)[:, None, None]

    def heads(x, name):
        return tf.transpose(
            tf.reshape(layers.dense(x, 8, name=name), [batch, time, 2, 4]), [0, 2, 1, 3]
        )

    def gelu(x):
        return x * 0.5 * (1.0 + tf.tanh(0.7978845608028654 * (x + 0.044715 * tf.pow(x, 3))))

    for index in range(3):
        with tf.variable_scope(f"layer_{index}"):
            with tf.variable_scope("attention"):
                query, key, value = (heads(x, name) for name in ("query", "key", "value"))
                scores = tf.matmul(query, key, transpose_b=True) * 0.5 + (1 - visible) * -1e4
                y = tf.transpose(tf.matmul(tf.nn.softmax(scores), value), [0, 2, 1, 3])
                y = layers.dense(tf.reshape(y, [batch, time, 8]), 8, name="output")
                x = tf.contrib.layers.layer_norm(x + y, begin_norm_axis=-1)
            with tf.variable_scope("feed_forward"):
                y = layers.dense(layers.dense(x, 12, gelu, name="inner"), 8, name="outer")
                x = tf.contrib.layers.layer_norm(x + y, begin_norm_axis=-1)
    return layers.dense(x, 11, name="logits")
