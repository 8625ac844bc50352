"""What cannot be translated gets one clear message, and nothing is written."""

import json
import random
import shutil
import warnings

import numpy as np
import pytest
import torch
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

import torchport
from tests.helpers.archives import unpacked
from tests.helpers.graphs import GraphBuilder
from tests.helpers.translations import MODELS, imported, translate_model
from torchport_compat.errors import CheckpointError, ConfigError, TorchportError
from torchport_compat.graph import read_graph

SEEDS = 25


@pytest.fixture
def port(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out" / "port"


def refusal(port, path, kind=TorchportError, **options):
    with pytest.raises(kind) as caught:
        torchport.translate(path, port, **options)
    assert not any(port.parent.iterdir())
    return str(caught.value)


def with_unknown_ops(folder):
    graph = GraphBuilder()
    x = graph.dense("first", graph.placeholder("x", None, 4), 4, 4)
    for op, name in (("Warp", "warp1"), ("Warp", "warp2"), ("Fold", "fold")):
        x = graph.add(op, name, x)
    graph.dense("last", x, 4, 2)
    return graph.save(folder / "graph.pb")


def test_unknown_ops_are_listed_together(tmp_path, port):
    message = refusal(port, with_unknown_ops(tmp_path))
    assert "\n  Fold, 1 node: fold\n  Warp, 2 nodes: warp1, warp2\n" in message
    assert "--allow-missing" in message


def test_unknown_ops_outside_the_cut_do_no_harm(tmp_path, port):
    report = torchport.translate(with_unknown_ops(tmp_path), port, inputs=["fold"])
    assert [layer.path for layer in report.layers] == ["last"]


def test_missing_ops_can_be_left_to_the_user(tmp_path, port):
    report = torchport.translate(with_unknown_ops(tmp_path), port, allow_missing=True)
    assert report.missing == ["missing_warp1", "missing_warp2", "missing_fold"]
    assert "Left for you to write" in str(report)
    file, x = port / "model.py", torch.ones(2, 4)
    with pytest.raises(NotImplementedError, match=r"Write missing_warp1 in model\.py"):
        imported(file).load()(x)
    file.write_text(file.read_text().replace("raise NotImplementedError(", "return 2 * input1  # "))
    net = imported(file).load()
    torch.testing.assert_close(net(x), net.last(8 * net.first(x)))


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"outputs": ["logits/BiasAd"]}, "Did you mean 'logits/BiasAdd'"),
        ({"inputs": ["image"]}, "Did you mean 'images'"),
        ({"fixed": {"imagse": 1}}, "Did you mean 'images'"),
        ({"outputs": ["output:3"]}, "outputs 0 to 0"),
        ({"inputs": ["global_step"], "outputs": ["output"]}, "also need images:0"),
        ({"outputs": ["output"], "fixed": {"images": "one"}}, "not made of numbers"),
    ],
)
def test_a_wrong_name_gets_the_nearest_right_one(port, options, advice):
    assert advice in refusal(port, unpacked(MODELS) / "file-meta/run", ConfigError, **options)


def test_a_graph_without_its_checkpoint(tmp_path, port):
    meta = shutil.copy(unpacked(MODELS) / "file-meta/run/model.ckpt.meta", tmp_path)
    assert "no checkpoint lies beside" in refusal(port, meta, CheckpointError, outputs=["output"])


def test_a_cut_graph_and_a_cycle(tmp_path, port):
    graph = GraphBuilder()
    graph.add("Add", "sum", graph.placeholder("x", None, 4), graph.add("Tanh", "back", "sum"))
    file = graph.save(tmp_path / "graph.pb")
    assert "depends on itself" in refusal(port, file, CheckpointError)
    file.write_bytes(file.read_bytes()[:-30])
    assert "graph.pb" in refusal(port, file, CheckpointError)


def test_a_small_file_cannot_ask_for_all_memory(tmp_path, port):
    graph = GraphBuilder()
    x = graph.placeholder("x", None, 2**14)
    for number in range(5):
        x = graph.add("MatMul", f"product{number}", x, graph.constant(f"w{number}", np.float32(1)))
        graph.graph.node[-2].attr["value"].tensor.tensor_shape.dim.add(size=2**14)
        graph.graph.node[-2].attr["value"].tensor.tensor_shape.dim.add(size=2**14)
    assert "over the limit" in refusal(port, graph.save(tmp_path / "graph.pb"), CheckpointError)


@pytest.mark.parametrize(("depth", "is_refused"), [(64, False), (65, True)])
def test_branches_have_a_limit_of_depth(tmp_path, port, depth, is_refused):
    graph, flag = GraphBuilder(), AttrValue(type="DT_BOOL")
    x = graph.dense("dense", graph.placeholder("x", None, 4), 4, 4)
    for level in range(depth):
        test = graph.add("Placeholder", f"test{level}", dtype=flag, shape=AttrValue(shape={}))
        x = graph.add("Tanh", f"tanh{level}", graph.add("Switch", f"switch{level}", x, test) + ":1")
    for level in reversed(range(depth)):
        x = graph.add("Merge", f"merge{level}", x, f"switch{level}", N=AttrValue(i=2))
    file = graph.save(tmp_path / "graph.pb")
    names = {"inputs": ["x", *(f"test{level}" for level in range(depth))], "outputs": [x]}
    if is_refused:
        assert "64 branches" in refusal(port, file, CheckpointError, **names)
    else:
        net, x = torchport.load_tf_model(file, **names), torch.ones(1, 4)
        flags = torch.arange(depth) < 2
        torch.testing.assert_close(net(x, *flags), net.dense(x).tanh().tanh())


def test_a_folder_with_files_is_kept_unless_told(port):
    source = unpacked(MODELS) / "file-frozen"
    port.mkdir()
    (port / "model.py").write_text("mine")
    with pytest.raises(TorchportError, match="not empty"):
        translate_model(source, port)
    assert (port / "model.py").read_text() == "mine"
    translate_model(source, port, overwrite=True)
    assert "class Net" in (port / "model.py").read_text()


def damage(graph, needed, draw):
    """Change one node in a way that protobuf cannot notice."""
    node = draw.choice([node for node in graph.node if node.name in needed])
    kind = draw.randrange(4)
    if kind == 0 and node.input:
        node.input[draw.randrange(len(node.input))] = draw.choice(sorted(needed))
    elif kind == 1:
        alike = [other for other in graph.node if len(other.input) == len(node.input)]
        node.op = draw.choice(alike).op
    elif node.attr:
        key = draw.choice(sorted(node.attr))
        attr, number = node.attr[key], draw.choice([-2, -1, 0, 1, 3, 99])
        if attr.list.i:
            attr.list.i[:] = [number] * draw.choice([1, len(attr.list.i)])
        elif attr.tensor.int_val:
            attr.tensor.int_val[0] = number
        elif attr.HasField("i"):
            attr.i = number
        elif attr.HasField("type"):
            attr.type = draw.choice([1, 3, 7, 10])
        else:
            del node.attr[key]


@pytest.mark.parametrize("name", ["cond-nested", "keras-cnn", "rnn-gru-lengths", "scan", "wavenet"])
def test_seeded_damage_gives_a_module_or_a_message(tmp_path, name):
    source = shutil.copytree(unpacked(MODELS) / name, tmp_path / name)
    case = json.loads((source / "case.json").read_text())
    file = source / case.pop("path")
    whole, graph = file.read_bytes(), read_graph(file)
    needed = graph.needed(graph.tensor(output).node for output in case["outputs"])
    outcomes = set()
    for seed in range(SEEDS):
        meta = MetaGraphDef.FromString(whole)
        damage(meta.graph_def, needed, random.Random(seed))
        file.write_bytes(meta.SerializeToString())
        with warnings.catch_warnings(action="ignore"):
            try:
                outcomes.add(type(torchport.load_tf_model(file, **case)).__name__)
            except TorchportError:
                outcomes.add("refused")
    assert outcomes == {"Net", "refused"}
