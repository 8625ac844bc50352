"""What the generated source looks like. `TORCHPORT_UPDATE_GOLDEN=1` rewrites the golden files."""

import ast
import os
import subprocess
import sys

import pytest
import torch
from tensorboard.compat.proto.attr_value_pb2 import AttrValue

import torchport
from tests.helpers.archives import FIXTURES, unpacked
from tests.helpers.graphs import GraphBuilder
from tests.helpers.translations import MODELS, imported, translate_model
from tests.translation.training import cases


def assert_golden(file, name):
    golden = FIXTURES / "translation/golden" / f"{name}.py.txt"
    if os.environ.get("TORCHPORT_UPDATE_GOLDEN"):
        golden.write_text(file.read_text())
    assert file.read_text() == golden.read_text()


@pytest.mark.parametrize(
    "name", ["file-meta", "resnet", "transformer", "wavenet", "while-until-small"]
)
def test_golden_networks(name, tmp_path):
    translate_model(unpacked(MODELS) / name, tmp_path, check=False)
    assert_golden(tmp_path / "model.py", name)


@pytest.mark.parametrize("name", ["averaged", "bert", "clip_lookups"])
def test_golden_training(name, tmp_path):
    cases.translated(name, tmp_path, check=False)
    assert_golden(tmp_path / "training.py", f"training-{name}")


def test_the_folder_is_the_same_in_another_process_and_stands_alone(tmp_path):
    source = unpacked(MODELS) / "transformer"
    translate_model(source, tmp_path / "here", check=False)
    script = (
        "import os, pathlib, sys\n"
        "from tests.helpers.translations import translate_model\n"
        f"translate_model(pathlib.Path({str(source)!r}), {str(tmp_path / 'there')!r})\n"
        "assert not {'lightning', 'tensorflow', 'torch._dynamo'} & sys.modules.keys()\n"
        f"os.rename({str(tmp_path / 'there')!r}, {str(tmp_path / 'moved')!r})\n"
        f"sys.path.insert(0, {str(tmp_path / 'moved')!r})\n"
        "import model; model.load()"
    )
    root = str(FIXTURES.parents[1])
    subprocess.run(
        [sys.executable, "-B", "-c", script],
        check=True,
        cwd=root,
        env=os.environ | {"PYTHONHASHSEED": "7"},
    )
    for file in (tmp_path / "here").iterdir():
        assert file.read_bytes() == (tmp_path / "moved" / file.name).read_bytes()


def translated(graph, folder):
    """The network, which the self-check has passed, the names of its classes, and its length."""
    report = torchport.translate(graph.save(folder / "graph.pb"), folder / "port")
    assert report.check.passed
    assert not report.warnings
    text = (folder / "port/model.py").read_text()
    classes = [x.name for x in ast.parse(text).body if isinstance(x, ast.ClassDef)]
    return imported(folder / "port/model.py").load(), classes, text.count("\n")


def test_a_row_of_equal_scopes_is_one_class_in_a_sequence(tmp_path):
    graph = GraphBuilder()
    x = graph.placeholder("x", None, 4)
    for number in range(40):
        x = graph.residual(f"encoder/layer_{number}", x, 4)
    net, classes, lines = translated(graph, tmp_path)
    assert classes == ["Layer", "Net"]
    assert lines < 45
    assert isinstance(net.layers, torch.nn.Sequential)
    assert [name for name, _ in net.layers[39].named_children()] == ["inner", "outer"]


def test_blocks_are_found_without_scopes_and_take_their_sizes_as_arguments(tmp_path):
    graph = GraphBuilder()
    x = graph.placeholder("x", None, 4)
    for number, width in enumerate([5, 6, 7]):
        y = graph.add("Relu", f"Relu_{number}", graph.dense(f"dense_{2 * number}", x, 4, width))
        x = graph.add(
            "Add", f"add_{number}", x, graph.dense(f"dense_{2 * number + 1}", y, width, 4)
        )
    net, classes, _ = translated(graph, tmp_path)
    assert classes == ["ResidualBlock", "Net"]
    assert [block.dense1.out_features for block in net.blocks] == [5, 6, 7]


def test_a_block_holds_blocks(tmp_path):
    graph = GraphBuilder()
    x = graph.placeholder("x", None, 4)
    for stage, width in enumerate([5, 6]):
        x = graph.dense(f"stage{stage}/entry", x, width - 1, width)
        for number in range(2):
            x = graph.residual(f"stage{stage}/unit{number}", x, width)
    net, classes, _ = translated(graph, tmp_path)
    assert classes == ["Unit", "StageBlock", "Net"]
    assert net.stage1.unit1.inner.weight.shape == (6, 6)


def test_scopes_that_compute_different_things_are_not_one_class(tmp_path):
    graph = GraphBuilder()
    x = graph.placeholder("x", None, 4)
    for number in range(2):
        x = graph.residual(f"layer_{number}", x, 4)
    graph.graph.node[-1].op = "Sigmoid"
    assert translated(graph, tmp_path)[1] == ["Net"]


def test_branches_in_a_row_on_one_condition_do_not_nest(tmp_path):
    graph = GraphBuilder()
    x = graph.placeholder("x", None, 4)
    flag = graph.add("Placeholder", "is_training", dtype=AttrValue(type="DT_BOOL"))
    for number in range(70):
        switch = graph.add("Switch", f"cond_{number}/Switch", x, flag)
        then = graph.dense(f"cond_{number}/dense", f"{switch}:1", 4, 4)
        x = graph.add("Merge", f"cond_{number}/Merge", then, switch, N=AttrValue(i=2))
    net, x = translated(graph, tmp_path)[0], torch.ones(1, 4)
    assert (tmp_path / "port/model.py").read_text().count("if self.training") == 1
    assert torch.equal(net(x), x)
    torch.testing.assert_close(net.train()(x), torch.nn.Sequential(*net.children())(x))
