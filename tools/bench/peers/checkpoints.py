"""TensorFlow's side of bench_checkpoints.py: `write PREFIX COUNT SIZE`, `list` or `convert`."""

import sys

import tensorflow as tf
from safetensors.numpy import save_file


def write(prefix, count, size):
    names = [f"layer_{number}/kernel" for number in range(int(count))]
    values = [tf.random.uniform([int(size)])] * len(names)
    slices = [""] * len(names)
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=names, shape_and_slices=slices, tensors=values)


def list_tensors(prefix):
    reader = tf.train.load_checkpoint(prefix)
    dtypes = reader.get_variable_to_dtype_map()
    for name, shape in sorted(reader.get_variable_to_shape_map().items()):
        print(name, shape, dtypes[name].name)


def convert(prefix, output):
    reader = tf.train.load_checkpoint(prefix)
    names = reader.get_variable_to_shape_map()
    save_file({name: reader.get_tensor(name) for name in names}, output)


if __name__ == "__main__":
    {"write": write, "list": list_tensors, "convert": convert}[sys.argv[1]](*sys.argv[2:])
