"""Save one dense layer and its graph with TensorFlow 1.15: `PREFIX INPUTS OUTPUTS`."""

import sys

import tensorflow as tf

prefix, inputs, outputs = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
tf.layers.dense(tf.placeholder(tf.float32, [None, inputs]), outputs, use_bias=False)
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    tf.train.Saver().save(session, prefix)
