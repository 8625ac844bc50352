import random
import shutil

import pytest

from tests.compat.graph.samples import PLACEHOLDER, constant, graph_def, meta_graph, node, read
from tests.helpers.archives import unpacked
from torchport.demo import copy_run
from torchport_compat.errors import CheckpointError
from torchport_compat.graph import Ref, limits, read_graph


def read_whole(path):
    graph = read_graph(path)
    for name, item in graph.nodes.items():
        dict(item.attrs)
        graph.spec(Ref(name))
    return graph


@pytest.fixture
def meta(tmp_path):
    shutil.copytree(unpacked("translation/training.tar.xz") / "partitioned", tmp_path / "run")
    return tmp_path / "run/model.ckpt.meta"


@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.parametrize("kept", [0, 0.001, 0.3, 0.7])
def test_a_cut_file_is_refused(meta, as_text, kept):
    data = str(meta_graph(meta)).encode() if as_text else meta.read_bytes()
    meta.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(CheckpointError, match=r"model\.ckpt\.meta: it.* cut short"):
        read_graph(meta)


def test_seeded_damage_gives_a_graph_or_a_message(meta):
    data, generator, refused = meta.read_bytes(), random.Random(0), 0
    for _ in range(150):
        damaged = bytearray(data)
        for _ in range(generator.choice([1, 1, 4])):
            damaged[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        meta.write_bytes(damaged)
        try:
            read_whole(meta)
        except CheckpointError as error:
            assert str(error).isprintable()  # noqa: PT017
            refused += 1
    assert refused > 30


@pytest.mark.parametrize("value", ["i: 3", 's: "x"', "list { f: 1 }", "shape {}", "type: DT_BOOL"])
@pytest.mark.parametrize(
    ("op", "attribute"),
    [("VariableV2", "shape"), ("Placeholder", "dtype"), ("Const", "value"), ("Unpack", "num")],
)
def test_an_attribute_of_the_wrong_kind_is_refused(tmp_path, op, attribute, value):
    right = {"shape": "shape {}", "dtype": "type: DT_BOOL", "num": "i: 3"}.get(attribute)
    attrs = {"T": "type: DT_FLOAT", "dtype": "type: DT_FLOAT", attribute: value}
    text = " ".join(f'attr {{ key: "{key}" value {{ {item} }} }}' for key, item in attrs.items())
    (tmp_path / "graph.pbtxt").write_text(
        node("n", op, *["x"] * (op == "Unpack"), attrs=text) + PLACEHOLDER
    )
    if value == right:
        assert read_whole(tmp_path).nodes["n"].op == op
    else:
        with pytest.raises(CheckpointError, match=f"its attribute '{attribute}' is no "):
            read_whole(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (node("a", "Neg", "b") + node("b", "Neg", "a"), "'a' depends on itself"),
        (node("a", "NoOp", "^a"), "'a' depends on itself"),
        (node("a", "Neg", "b") + node("b", "NextIteration", "a"), "depends on itself"),
        (node("a", "Neg", "gone:1"), "reads 'gone', which is not there"),
        (PLACEHOLDER + node("a", "Neg", "x:1"), "reads 'x:1', which is not there"),
        (PLACEHOLDER + node("a", "MatMul", "x"), "has 1 inputs, not 2"),
        (PLACEHOLDER * 2, "two of its nodes are called 'x'"),
        (PLACEHOLDER + node("", "Neg", "x"), "has no name"),
        (constant("DT_FLOAT", [3], 'tensor_content: "abcd"'), "4 bytes where its shape needs 12"),
        (constant("DT_FLOAT", [2], "float_val: [1, 2, 3]"), "3 values where its shape needs 2"),
        (constant("DT_FLOAT", [2**20, 2**20], "float_val: [1, 2]"), "over the limit"),
        (constant("DT_FLOAT", [-2], ""), "shape"),
    ],
)
def test_a_graph_that_makes_no_sense_is_refused(tmp_path, text, message):
    (tmp_path / "graph.pbtxt").write_text(text)
    with pytest.raises(CheckpointError, match=message):
        read_whole(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!DOCTYPE html><title>Sign in</title>", "not a TensorFlow graph"),
        (bytes(range(256)), "not a TensorFlow graph"),
        (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
    ],
)
def test_other_files_are_told_apart(tmp_path, content, message):
    (tmp_path / "frozen.pb").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        read_graph(tmp_path / "frozen.pb")


@pytest.mark.parametrize(
    ("limit", "name"),
    [("MAX_NODES", "a.pb"), ("MAX_BINARY_BYTES", "a.pb"), ("MAX_TEXT_BYTES", "a.pbtxt")],
)
def test_limits_of_size(tmp_path, monkeypatch, limit, name):
    text = PLACEHOLDER + node("y", "Neg", "x")
    (tmp_path / "a.pbtxt").write_text(text)
    (tmp_path / "a.pb").write_bytes(graph_def(text).SerializeToString())
    monkeypatch.setattr(limits, limit, 1)
    with pytest.raises(CheckpointError, match="over the limit of 1"):
        read_graph(tmp_path / name)


def test_deep_nesting_is_refused_and_a_long_chain_is_not(tmp_path):
    nested = 'attr { key: "f" value { func { ' * 2000 + "} } }" * 2000
    (tmp_path / "deep.pbtxt").write_text(node("a", "NoOp", attrs=nested))
    with pytest.raises(CheckpointError, match="malformed"):
        read_graph(tmp_path / "deep.pbtxt")
    chain = "".join(node(f"n{n}", "Neg", f"n{n + 1}", attrs="") for n in range(5000))
    graph = read(tmp_path, chain + node("n5000", "NoOp"))
    assert next(iter(graph.nodes)) == "n5000"
    assert len(graph.needed(["n0"])) == 5001


def test_a_run_without_a_graph_or_with_another_runs(tmp_path, meta):
    run = copy_run(tmp_path / "demo")
    graph = meta_graph(run / "model.ckpt-120.meta")
    (beta,) = (n for n in graph.graph_def.node if n.name == "net/bn/beta")
    beta.attr["shape"].shape.dim[0].size = 9
    (run / "model.ckpt-120.meta").write_bytes(graph.SerializeToString())
    with pytest.raises(CheckpointError, match=r"shape \[8\], and the graph needs \[9\]"):
        read_graph(run)
    meta.unlink()
    with pytest.raises(CheckpointError, match=r"no \.meta, graph\.pbtxt or saved_model\.pb"):
        read_graph(meta.parent)
