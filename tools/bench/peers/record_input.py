"""Print tf.data's CPU seconds for one parsed epoch. Arguments: a file, its compression, a spec."""

import json
import sys
import time

import tensorflow as tf

path, compression, described = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
spec = {
    name: tf.io.VarLenFeature(dtype) if shape is None else tf.io.FixedLenFeature(shape, dtype)
    for name, (shape, dtype) in described.items()
}
batches = tf.data.TFRecordDataset(path, compression).batch(256)
batches = batches.map(lambda records: tf.io.parse_example(records, spec))
next(iter(batches))
start = time.process_time()
for _ in batches:
    pass
print(time.process_time() - start)
