"""Frozen graphs of any size and with any names, built without TensorFlow."""

import numpy as np
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.types_pb2 import DT_FLOAT, DT_STRING
from tensorboard.util.tensor_util import make_tensor_proto

FLOAT, STRING = AttrValue(type=DT_FLOAT), AttrValue(type=DT_STRING)


class GraphBuilder:
    """Each method adds nodes, and returns the name of the last."""

    def __init__(self):
        self.graph = GraphDef(versions={"producer": 27})
        self.random = np.random.default_rng(0)

    def add(self, op, name, *inputs, **attrs):
        attrs = attrs if "dtype" in attrs else {"T": FLOAT, **attrs}
        self.graph.node.add(op=op, name=name, input=inputs, attr=attrs)
        return name

    def placeholder(self, name, *shape):
        sizes = [{"size": -1 if size is None else size} for size in shape]
        return self.add("Placeholder", name, dtype=FLOAT, shape=AttrValue(shape={"dim": sizes}))

    def constant(self, name, value):
        tensor = make_tensor_proto(value)
        dtype = AttrValue(type=tensor.dtype)
        return self.add("Const", name, dtype=dtype, value=AttrValue(tensor=tensor))

    def weight(self, name, *shape):
        values = self.random.standard_normal(shape, "float32") / np.float32(2 * shape[0] ** 0.5)
        return self.add("Identity", f"{name}/read", self.constant(name, values))

    def dense(self, scope, x, given, made):
        x = self.add("MatMul", f"{scope}/MatMul", x, self.weight(f"{scope}/kernel", given, made))
        return self.add("BiasAdd", f"{scope}/BiasAdd", x, self.weight(f"{scope}/bias", made))

    def residual(self, scope, x, width):
        """Fifteen nodes."""
        y = self.add("Relu", f"{scope}/Relu", self.dense(f"{scope}/inner", x, width, width))
        y = self.add("Add", f"{scope}/add", x, self.dense(f"{scope}/outer", y, width, width))
        return self.add("Tanh", f"{scope}/Tanh", y)

    def save(self, path):
        path.write_bytes(self.graph.SerializeToString())
        return path
