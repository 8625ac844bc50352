"""Names and strings in a graph are data: none becomes code, or leaves the output folder."""

import ast
import keyword
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.compat.proto.attr_value_pb2 import AttrValue
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

import torchport
from tests.helpers.graphs import FLOAT, STRING, GraphBuilder
from tests.helpers.translations import imported
from tests.translation.training.cases import case_of, folder_of
from torchport.translation.identifiers import RESERVED, Namespace, identifier
from torchport.translation.imports import IMPORTS
from torchport.translation.writing.source import docstring
from torchport_compat.graph import Ref

PIECES = [
    *("'", '"', '"""', "'''", "\\", "\n", "\r", "\0", "\x1b[2J", "\u2028", "\u202e", "#", ";"),
    *("{}", "{0.__class__}", "%s", "/", "../", "/tmp/", ".", "..", "*", "[", "(", "_1", "0", " "),
    *("__import__('os').mkdir('escaped')", "\nimport os\n", "# coding: utf-7", "!!python/name:os"),
    *("\uff45val", "\u00e9", "\u00b2", "\u0663", "a" * 300, "__class__", "_modules", "None", "Net"),
    *"class self x torch nn F ops device load forward training features eval range super".split(),  # noqa: SIM905
    *("Tensor", "layer_", "block"),
]
texts = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), min_size=1, max_size=4).map("".join)
# TensorFlow's own syntax: "^x" is a control edge, and "x:1" an output.
node_names = texts.map(lambda text: text.replace(":", "").lstrip("^")).filter(bool)
seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def network(names, text, unknown):
    """Blocks, a loose weight and maybe an op that is left to the user, under any names."""
    given, scope, head, loose, last = names
    graph = GraphBuilder()
    x = graph.placeholder(given, None, 4)
    for number in range(3):
        x = graph.residual(f"a/{scope}{number}", x, 4)
    x = graph.add("Mul", "b", graph.dense(f"c/{head}", x, 4, 3), graph.weight(f"d/{loose}", 3))
    x = graph.add("Tanh", f"e/{last}", x)
    if unknown:
        label = graph.constant("f", text.encode())
        graph.add(f"Odd{text}", "g", x, label, T=FLOAT, U=STRING, note=AttrValue(s=text.encode()))
    return graph, x


def translated(graph, root, name="graph", **options):
    folder = Path(root, "deep", "port")
    report = torchport.translate(graph.save(Path(root, f"{name}.pb")), folder, **options)
    assert sorted(str(file.relative_to(root)) for file in Path(root).rglob("*.*")) == sorted(
        [f"{name}.pb", *(f"deep/port/{x}" for x in ("map.yaml", "model.py", "weights.safetensors"))]
    )
    assert all(line.isprintable() for line in str(report).split("\n"))
    return folder / "model.py"


def assert_only_our_code(file):
    tree = ast.parse(file.read_bytes())
    nodes = list(ast.walk(tree))
    imports = [x for x in nodes if isinstance(x, ast.Import | ast.ImportFrom)]
    assert {alias.asname or alias.name for x in imports for alias in x.names} <= IMPORTS.keys()
    assert all(x in imports or isinstance(x, ast.ClassDef | ast.FunctionDef) for x in tree.body[1:])
    own = {x.name for x in tree.body if isinstance(x, ast.ClassDef | ast.FunctionDef)}
    called = {x.func.id for x in nodes if isinstance(x, ast.Call) and isinstance(x.func, ast.Name)}
    assert called <= {*own, "super", "range", "load_file", "Path", "NotImplementedError"}
    assert {x.attr for x in nodes if isinstance(x, ast.Attribute) and x.attr[0] == "_"} == {
        "__init__"
    }


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    graph, _ = network("vwxyz", "", unknown=False)
    x = torch.linspace(-1, 1, 8).reshape(2, 4)
    return x, torchport.load_tf_model(graph.save(tmp_path_factory.mktemp("plain") / "graph.pb"))(x)


@seeded
@given(st.tuples(node_names.filter(lambda name: name != "b"), *[node_names] * 4), texts)
def test_names_change_nothing_but_names(expected, names, title):
    graph, output = network(names, "", unknown=False)
    title = "g" + "".join(char for char in title if char not in "/.\0")[:40]
    with tempfile.TemporaryDirectory() as root:
        file = translated(graph, root, title, outputs=[output])
        assert_only_our_code(file)
        torch.testing.assert_close(imported(file).load()(expected[0]), expected[1])


@seeded
@given(st.tuples(*[node_names] * 5), texts)
def test_strings_and_unknown_ops_stay_text(names, text):
    graph, _ = network((f"in{names[0]}", *names[1:]), text, unknown=True)
    with tempfile.TemporaryDirectory() as root:
        file = translated(graph, root, outputs=["g"], allow_missing=True)
        assert_only_our_code(file)
        module = imported(file)
        (stub,) = (name for name in vars(module) if name.startswith("missing_"))
        net = module.load()
        net.forward.__globals__[stub] = lambda x, label: label
        assert net(torch.zeros(1, 4)) == text


@settings(seeded, max_examples=300)
@given(st.lists(texts, max_size=8))
def test_any_texts_give_different_plain_identifiers(wanted):
    names = Namespace().take_all([identifier(text) for text in wanted])
    assert len(set(names)) == len(wanted)
    for name in names:
        assert name.isascii()
        assert name.isidentifier()
        assert name not in (*keyword.kwlist, *RESERVED)
        assert name[0] != "_"


@settings(seeded, max_examples=300)
@given(texts)
def test_any_text_stays_inside_its_docstring(text):
    (statement,) = ast.parse(ast.unparse(ast.Module([docstring(text, 1)], []))).body
    assert isinstance(statement.value, ast.Constant)


@settings(seeded, max_examples=10)
@given(st.tuples(*[node_names] * 3))
def test_names_do_not_become_code_in_training(names):
    case = case_of("adam")
    old = [Ref.parse(name).node for name in (*case["inputs"], case["train_op"])]
    new = {
        name: f"n{index}{text}" for index, (name, text) in enumerate(zip(old, names, strict=True))
    }
    with tempfile.TemporaryDirectory() as root:
        file = shutil.copytree(folder_of("adam"), Path(root, "run")) / "model.ckpt.meta"
        meta = MetaGraphDef.FromString(file.read_bytes())
        for node in meta.graph_def.node:
            node.name = new.get(node.name, node.name)
            node.input[:] = [
                "^" * (x[0] == "^") + new.get(x.lstrip("^"), x.lstrip("^")) for x in node.input
            ]
        file.write_bytes(meta.SerializeToString())
        *inputs, train_op = new.values()
        report = torchport.translate(
            file,
            Path(root, "port"),
            inputs=inputs,
            outputs=case["outputs"],
            loss=case["loss"],
            train_op=train_op,
        )
        assert all(line.isprintable() for line in str(report).split("\n"))
        assert sorted(x.name for x in Path(root).iterdir()) == ["port", "run"]
        torchport.translate(
            folder_of("adam"),
            Path(root, "plain"),
            **{key: case[key] for key in ("inputs", "outputs", "loss", "train_op")},
        )
        ours, plain = (Path(root, name) for name in ("port", "plain"))
        for name in ("model.py", "training.py"):
            assert form_of(ours / name) == form_of(plain / name)
        configs = [yaml.safe_load((x / "fit.yaml").read_text()) for x in (ours, plain)]
        assert configs[0].keys() == configs[1].keys()


def form_of(file):
    """A file's syntax, without its names and constants."""
    return [type(node) for node in ast.walk(ast.parse(file.read_bytes()))]
