import json
import shutil

import numpy as np
import pytest
from google.protobuf import text_format

from tests.compat.graph.samples import PLACEHOLDER, constant, meta_graph, node, read, structure
from tests.helpers.archives import unpacked
from torchport.demo import copy_run
from torchport_compat import open_checkpoint
from torchport_compat.errors import CheckpointError, ConfigError
from torchport_compat.graph import Ref, read_graph

PREFIX = "model.ckpt-120"


@pytest.fixture
def run(tmp_path):
    return copy_run(tmp_path / "run")


@pytest.mark.parametrize("name", ["", PREFIX, f"{PREFIX}.meta", f"{PREFIX}.index", "checkpoint"])
def test_any_name_of_a_run_gives_its_graph_and_its_weights(run, name):
    graph = read_graph(run / name)
    assert (graph.format, graph.checkpoint.step) == ("meta", 120)
    assert graph.collections["train_op"] == ("train/Momentum",)
    assert graph.spec(Ref("IteratorGetNext", 1))[1:] == ("float32", (None, 10))
    assert graph.variables["net/conv1/kernel"].trainable
    assert not graph.variables["net/bn/moving_mean"].trainable
    with open_checkpoint(run) as checkpoint:
        np.testing.assert_array_equal(graph.value("net/bn/beta"), checkpoint["net/bn/beta"])


@pytest.mark.parametrize(
    ("name", "part", "encode"),
    [
        ("graph.pbtxt", "graph_def", text_format.MessageToBytes),
        ("graph.pb", "graph_def", lambda message: message.SerializeToString()),
        ("graph.pb", "graph_def", text_format.MessageToBytes),  # a suffix that misleads
        ("model.ckpt.meta", None, text_format.MessageToBytes),
        ("graph.pbtxt", "graph_def", lambda m: str(m).replace("\n", "\r\n").encode("utf-8-sig")),
    ],
)
def test_a_run_reads_the_same_in_text_and_without_its_meta_file(tmp_path, name, part, encode):
    run = shutil.copytree(unpacked("translation/training.tar.xz") / "descent", tmp_path / "run")
    original, meta = read_graph(run), meta_graph(run / "model.ckpt.meta")
    (run / "model.ckpt.meta").unlink()
    (run / name).write_bytes(encode(getattr(meta, part) if part else meta))
    graph = read_graph(run)
    assert structure(graph) == structure(original)
    assert [v.key for v in graph.variables.values()] == [v.key for v in original.variables.values()]


def test_saved_models_and_frozen_graphs_hold_what_tensorflow_ran():
    formats = set()
    for folder in unpacked("translation/models.tar.xz").iterdir():
        if not (folder / "run").exists():
            case = json.loads((folder / "case.json").read_text())
            graph = read_graph(folder / case["path"])
            formats.add((graph.format, graph.path.suffix))
            keys = {key for s in graph.signatures.values() for key in (*s.inputs, *s.outputs)}
            assert all(n in keys or graph.tensor(n) for n in case["inputs"] + case["outputs"])
            assert all(graph.value(n).shape == v.shape for n, v in graph.variables.items())
            assert bool(graph.variables) == bool(keys) == (graph.format == "savedmodel")
    assert formats == {
        (kind, end) for kind in ("savedmodel", "graphdef") for end in (".pb", ".pbtxt")
    }


def test_functions_are_read_and_their_variables_found(fixtures):
    graph = read_graph(fixtures / "checkpoints/saved_model")
    assert graph.functions
    for function in graph.functions.values():
        seen = set()
        for name, item in function.nodes.items():
            assert {ref.node for ref in item.inputs} <= seen
            seen.add(name)
    assert {v.key for v in graph.variables.values()} <= set(graph.checkpoint)
    with pytest.raises(ConfigError, match=r"no graph tagged \['train'\], only \['serve'\]"):
        read_graph(graph.path, tags=["train"])


def test_the_parts_of_a_variable_are_cut_from_the_whole():
    graph = read_graph(unpacked("translation/training.tar.xz") / "partitioned")
    parts = [graph.value(f"net/hidden/kernel/part_{number}") for number in range(2)]
    np.testing.assert_array_equal(np.concatenate(parts), graph.checkpoint["net/hidden/kernel"])


def test_old_graphs_get_defaults_and_open_shapes(tmp_path):
    shaped = PLACEHOLDER[:-1] + 'attr { key: "shape" value { shape {} } } }'
    text = shaped + node("y", "MatMul", "x", "x")
    old, new = read(tmp_path, text), read(tmp_path, text + "versions { producer: 26 }")
    assert (old.spec(Ref("x")).shape, new.spec(Ref("x")).shape) == (None, ())
    assert old.nodes["y"].attrs["transpose_a"] is False


def test_nodes_come_after_their_sources_and_a_loop_is_no_cycle(tmp_path):
    text = node("next", "NextIteration", "half:1") + node("half", "Switch", "merge", "x", "^x")
    graph = read(tmp_path, text + node("merge", "Merge", "x", "next") + PLACEHOLDER)
    assert list(graph.nodes) == ["x", "merge", "half", "next"]
    assert graph.nodes["next"].inputs == (Ref("half", 1),)
    assert graph.nodes["half"].controls == ("x",)


@pytest.mark.parametrize(
    ("dtype", "shape", "values", "expected"),
    [
        ("DT_FLOAT", [2, 2], "float_val: [1, 2]", [[1, 2], [2, 2]]),
        ("DT_FLOAT", [2], "", [0, 0]),
        ("DT_INT32", [0, 3], "", []),
        ("DT_INT16", [2], r'tensor_content: "\001\000\377\377"', [1, -1]),
        ("DT_HALF", [], "half_val: 15872", 1.5),
        ("DT_UINT64", [2], f"uint64_val: [1, {2**64 - 1}]", [1, 2**64 - 1]),
        ("DT_COMPLEX64", [1], "scomplex_val: [1, 2]", [1 + 2j]),
        ("DT_STRING", [2], r'string_val: "a\000"', [b"a\0", b"a\0"]),
        ("DT_BOOL", [2], "bool_val: [true, false]", [True, False]),
    ],
)
def test_constants(tmp_path, dtype, shape, values, expected):
    value = read(tmp_path, constant(dtype, shape, values)).nodes["c"].attrs["value"]
    assert (value.tolist(), list(value.shape)) == (expected, shape)


def test_a_wrong_name_gets_the_nearest(run):
    graph = read_graph(run)
    with pytest.raises(ConfigError, match="Did you mean 'net/logits/BiasAdd'"):
        graph.tensor("logits/BiasAdd:0")
    with pytest.raises(ConfigError, match="has outputs 0 to 1"):
        graph.tensor("IteratorGetNext:2")


def test_another_steps_weights_do_not_stand_in(run):
    shutil.copy(run / f"{PREFIX}.meta", run / "model.ckpt-60.meta")
    with pytest.raises(CheckpointError, match="has no value: no checkpoint lies beside"):
        read_graph(run / "model.ckpt-60.meta").value("net/bn/beta")


def test_public_graphs(shared):
    cases = {p.parent: json.loads(p.read_text()) for p in shared.glob("graphs/*/case.json")}
    for folder, case in cases.items():
        if case["tensorflow"] == 1:
            graph = read_graph(folder / case["path"])
            fed = {graph.tensor(name) for name in [*case["inputs"], *case["fixed"]]}
            needed = graph.needed([graph.tensor(name).node for name in case["outputs"]], fed)
            assert {graph.nodes[name].op for name in needed} | {"Placeholder"} == {*case["ops"]}
