"""How a small model is declared. Its function takes the placeholders and returns the outputs."""

from collections import namedtuple

import tensorflow as tf

Input = namedtuple("Input", "name shape dtype high")
Model = namedtuple("Model", "build inputs kind resource")

MODELS = {}


def floats(name, *shape):
    """Normal noise. A letter in the shape is a free dimension."""
    return Input(name, shape, "float32", None)


def ids(name, high, *shape):
    return Input(name, shape, "int32", high)


def lengths(name="lengths"):
    return Input(name, ("B",), "int32", "T")


def model(*inputs, kind="meta", resource=False):
    def register(build):
        MODELS[build.__name__.replace("_", "-")] = Model(build, inputs, kind, resource)
        return build

    return register


def fixed(name, value):
    """A scalar placeholder, which the recording feeds with `value`."""
    tensor = tf.placeholder(tf.as_dtype(tf.constant(value).dtype), [], name)
    tf.add_to_collection("fixed", (tensor.name, value))
    return tensor
