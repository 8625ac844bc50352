"""Save a network of BERT-base's shape, with random weights and Adam, into a folder."""

import sys

import tensorflow as tf

LAYERS, WIDTH, HEADS, WORDS, LENGTH = 12, 768, 12, 30522, 128


def add_and_norm(x, y):
    return tf.contrib.layers.layer_norm(x + y, begin_norm_axis=-1)


def attend(x):
    def heads(name):
        y = tf.reshape(tf.layers.dense(x, WIDTH, name=name), [-1, LENGTH, HEADS, WIDTH // HEADS])
        return tf.transpose(y, [0, 2, 1, 3])

    scores = tf.matmul(heads("query"), heads("key"), transpose_b=True) * (WIDTH // HEADS) ** -0.5
    y = tf.transpose(tf.matmul(tf.nn.softmax(scores), heads("value")), [0, 2, 1, 3])
    return add_and_norm(x, tf.layers.dense(tf.reshape(y, [-1, WIDTH]), WIDTH, name="output"))


def gelu(x):
    return x * 0.5 * (1 + tf.erf(x / 2**0.5))


def main(folder):
    words = tf.placeholder(tf.int32, [None, LENGTH], "words")
    x = tf.gather(tf.get_variable("embeddings", [WORDS, WIDTH]), words)
    x = tf.reshape(add_and_norm(x, tf.get_variable("positions", [LENGTH, WIDTH])), [-1, WIDTH])
    for layer in range(LAYERS):
        with tf.variable_scope(f"layer_{layer}/attention"):
            x = attend(x)
        with tf.variable_scope(f"layer_{layer}/output"):
            x = add_and_norm(x, tf.layers.dense(tf.layers.dense(x, 4 * WIDTH, gelu), WIDTH))
    logits = tf.identity(tf.layers.dense(tf.reshape(x, [-1, LENGTH, WIDTH])[:, 0], 2), "logits")
    loss = tf.losses.sparse_softmax_cross_entropy(tf.placeholder(tf.int32, [None], "label"), logits)
    tf.train.AdamOptimizer().minimize(loss, tf.train.get_or_create_global_step(), name="train")
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, f"{folder}/model.ckpt")


if __name__ == "__main__":
    main(sys.argv[1])
