"""Print the seconds that TensorFlow 1.15 takes for one update. Arguments: name, kwargs, shapes."""

import json
import sys
import time

import tensorflow as tf

name, arguments, shapes, calls = sys.argv[1], *map(json.loads, sys.argv[2:])
pairs = [
    (tf.Variable(tf.random_normal(shape, stddev=0.01)), tf.Variable(tf.random_normal(shape)))
    for shape in shapes
]
update = getattr(tf.train, name)(**arguments).apply_gradients(pairs)
config = tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
with tf.Session(config=config) as session:
    session.run(tf.global_variables_initializer())
    session.run(update)
    start = time.perf_counter()
    for _ in range(calls):
        session.run(update)
    print((time.perf_counter() - start) / calls)
