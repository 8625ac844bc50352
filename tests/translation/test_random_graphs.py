"""The writer's blocks, rows, branches and reused names, on graphs of seeded shapes."""

import random

import numpy as np
import pytest
import torch
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.util.tensor_util import make_ndarray

import torchport
from tests.helpers.graphs import GraphBuilder

UNARY = {"Tanh": np.tanh, "Neg": np.negative, "Relu": lambda x: np.maximum(x, 0)}
BINARY = {"Add": np.add, "Sub": np.subtract, "Maximum": np.maximum}


class RandomGraph(GraphBuilder):
    """Computes each node with NumPy as it is added."""

    def __init__(self, seed, x):
        super().__init__()
        draw, self.flag = random.Random(seed), seed % 2 == 0
        self.values = {self.placeholder("x", None, 4): x}
        self.add("Placeholder", "flag", dtype=AttrValue(type="DT_BOOL"), shape=AttrValue(shape={}))
        forms, ends = [draw.random() for _ in range(2)], ["x"]
        separator = draw.choice("/_")  # scopes, or none
        for number in range(draw.randint(3, 9)):
            side = draw.choice([ends[0], ends[0], draw.choice(ends)])
            form = random.Random(forms[draw.random() < 0.2])
            ends.append(self.block(f"block{number}{separator}", form, [side, ends[-1]]))
        inner = draw.choice(list(self.values))
        self.outputs = [ends[-1], inner]

    def block(self, scope, draw, tensors):
        for step in range(draw.randint(3, 7)):
            name, x, other = f"{scope}step{step}", tensors[-1], draw.choice(tensors)
            kind = draw.choice(["dense", "dense", "dense", "cond", *UNARY, *BINARY])
            a, b = self.values[x], self.values[other]
            if kind == "dense":
                name = self.dense(name, x, 4, 4)
                kernel, bias = (
                    make_ndarray(self.graph.node[n].attr["value"].tensor) for n in (-6, -3)
                )
                value = a @ kernel + bias
            elif kind == "cond":
                then = self.add(
                    "Tanh", f"{name}/Tanh", self.add("Switch", f"{name}/a", x, "flag") + ":1"
                )
                otherwise = self.add("Switch", f"{name}/b", other, "flag")
                name = self.add("Merge", f"{name}/Merge", then, otherwise, N=AttrValue(i=2))
                value = np.tanh(a) if self.flag else b
            elif kind in UNARY:
                name, value = self.add(kind, name, x), UNARY[kind](a)
            else:
                name, value = self.add(kind, name, x, other), BINARY[kind](a, b)
            self.values[name] = value
            tensors.append(name)
        return tensors[-1]


@pytest.mark.parametrize("seed", range(40))
def test_the_source_computes_what_the_graph_does(tmp_path, seed):
    x = np.random.default_rng(seed).standard_normal((3, 4), "float32")
    graph = RandomGraph(seed, x)
    file = graph.save(tmp_path / "graph.pb")
    net = torchport.load_tf_model(file, inputs=["x"], outputs=graph.outputs, check=False)
    for found, name in zip(net.train(graph.flag)(torch.tensor(x)), graph.outputs, strict=True):
        np.testing.assert_allclose(found.detach(), graph.values[name], rtol=1e-4, atol=1e-5)
