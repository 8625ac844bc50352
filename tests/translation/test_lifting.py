"""Spellings that people use, each held by the self-check to the op-by-op translation."""

import numpy as np
import pytest
import torch
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

import torchport
from tests.helpers.graphs import GraphBuilder
from tests.helpers.translations import imported


class Formula(GraphBuilder):
    """Builds a graph from nested tuples of an op and its inputs. Numbers become constants."""

    def of(self, item):
        if isinstance(item, str):
            return item
        if not isinstance(item, tuple):
            name = f"Const_{len(self.graph.node)}"
            return self.constant(name, np.float32(item) if isinstance(item, float) else item)
        op, *inputs = item
        attrs = inputs.pop() if isinstance(inputs[-1], dict) else {}
        inputs = [self.of(part) for part in inputs]
        return self.add(op, f"{op}_{len(self.graph.node)}", *inputs, **attrs)


def source_of(graph, folder):
    report = torchport.translate(graph.save(folder / "graph.pb"), folder / "port")
    assert report.check.passed
    assert not report.warnings
    return (folder / "port/model.py").read_text()


X, SLOPES, KEEP = "dense/BiasAdd", "alpha/read", {"keep_dims": AttrValue(b=True)}
SPELLINGS = {
    "F.leaky_relu(self.dense(x), 0.2)": (
        "Sub",
        ("Relu", X),
        ("Mul", 0.2, ("Relu", ("Mul", -1.0, X))),
    ),
    "F.leaky_relu(self.dense(x), 3.0)": ("Select", ("Greater", X, 0.0), X, ("Mul", X, 3.0)),
    "torch.nn.PReLU(3)": ("Select", ("Less", 0.0, X), X, ("Mul", X, SLOPES)),
    "F.normalize(self.dense(x), dim=1, eps=0.5)": (
        "Mul",
        X,
        ("Rsqrt", ("Maximum", ("Sum", ("Square", X), np.int32(1), KEEP), 0.25)),
    ),
}


@pytest.mark.parametrize("expected", SPELLINGS)
def test_an_activation_is_known_in_any_spelling(tmp_path, expected):
    graph = Formula()
    graph.dense("dense", graph.placeholder("x", None, 4), 4, 3)
    if "PReLU" in expected:
        graph.weight("alpha", 3)
    graph.of(SPELLINGS[expected])
    assert expected in source_of(graph, tmp_path)


def test_a_norm_over_one_channel_that_comes_first(tmp_path):
    graph = Formula()
    graph.placeholder("x", None, 1, 5, 6)
    mean, scale, offset = (
        graph.weight(f"norm/{key}", 1, 1, 1, 1) for key in ("moving_mean", "gamma", "beta")
    )
    variance = graph.constant("norm/moving_variance", np.full([1, 1, 1, 1], 2, np.float32))
    variance = graph.add("Identity", f"{variance}/read", variance)
    standard = ("RealDiv", ("Sub", "x", mean), ("Sqrt", ("Add", variance, 0.001)))
    graph.of(("Add", ("Mul", standard, scale), offset))
    assert "nn.BatchNorm2d(1" in source_of(graph, tmp_path)


def test_an_instance_norm_of_a_large_image_keeps_its_digits(tmp_path):
    graph, axes = Formula(), np.int32([1, 2])
    graph.placeholder("x", None, None, None, 8)
    mean = graph.of(("Mean", "x", axes, KEEP))
    axes = graph.graph.node[-1].input[1]
    variance = ("Mean", ("SquaredDifference", "x", mean), axes, KEEP)
    standard = ("RealDiv", ("Sub", "x", mean), ("Sqrt", ("Add", variance, 0.001)))
    graph.of(
        ("Add", ("Mul", standard, graph.weight("norm/gamma", 8)), graph.weight("norm/beta", 8))
    )
    assert "GroupNorm(8, 8" in source_of(graph, tmp_path)
    net = imported(tmp_path / "port/model.py").load()
    x = 5 + torch.randn(1, 400, 300, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(net(x), net.double()(x.double()).float(), rtol=0, atol=1e-5)


def test_a_declared_batch_size_is_only_a_hint(tmp_path):
    graph = GraphBuilder()
    graph.residual("block", graph.placeholder("x", 32, 4), 4)
    net, x = torchport.load_tf_model(graph.save(tmp_path / "graph.pb")), torch.rand(32, 4)
    torch.testing.assert_close(net(x[:1]), net(x)[:1])
