"""`verify` and `export` take the folder that `translate` wrote, with nothing more said."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import save_file

from tests.helpers.archives import unpacked
from tests.helpers.graphs import FLOAT, GraphBuilder
from tests.helpers.translations import MODELS, translate_model
from torchport.demo.digits import DATA


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_suggested_export_keeps_the_axes_that_tensorflow_left_free(cli, tmp_path):
    source = unpacked(MODELS) / "separable"
    command = str(translate_model(source, tmp_path / "port", check=False)).splitlines()[-1]
    assert cli(*shlex.split(command)[1:], "--input-names", "pixels")[0] == 0
    session, recorded = onnxruntime.InferenceSession("model.onnx"), np.load(source / "io.npz")
    assert session.get_inputs()[0].shape[:3] == ["batch", "height", "width"]
    for size in "ab":
        output = session.run(None, {"pixels": recorded[f"{size}_in_0"]})[0]
        np.testing.assert_allclose(output, recorded[f"{size}_out_0"], atol=1e-4)


def test_a_batch_size_that_the_graph_needs_stays_fixed(cli, tmp_path):
    graph = GraphBuilder()
    graph.add("Reshape", "y", graph.placeholder("x", 1, 4), graph.constant("shape", [2, 2]))
    assert cli("translate", graph.save(tmp_path / "graph.pb"), "-o", "port")[0] == 0
    status, out, _ = cli("export", "port", "-o", "model.onnx")
    assert (status, "x [1, 4]" in out) == (0, True)


def test_verify_replays_training_where_the_recording_has_it(cli):
    assert cli("demo", "--files-only", "-o", "digits")[0] == 0
    assert cli("translate", DATA / "tf_run", "-o", "port", "--no-check")[0] == 0
    status, out, _ = cli("verify", "port", "digits/recording.npz", "--batch-statistics")
    assert (status, "also over 20 steps of training" in out) == (0, True)


@pytest.mark.parametrize("name", ["awkward.keras", "awkward.h5"])
def test_a_keras_file_passes_against_what_the_recorder_made_of_it(cli, name):
    source = Path(__file__).parents[1] / "fixtures/verify" / name
    assert cli("translate", source, "-o", "port", "--no-check")[0] == 0
    assert cli("verify", "port", f"{source}.npz")[0] == 0


def test_an_input_of_unknown_shape_needs_an_example(cli, tmp_path):
    graph = GraphBuilder()
    graph.add("Neg", "y", graph.add("Placeholder", "x", dtype=FLOAT))
    assert cli("translate", graph.save(tmp_path / "graph.pb"), "-o", "port")[0] == 0
    status, _, err = cli("export", "port", "-o", "model.onnx")
    assert (status, "the shape of x. Give an example" in err) == (1, True)
    np.savez("batch.npz", **{"scope/input": np.ones((2, 3), "float32")})
    status, out, _ = cli("export", "port", "-o", "model.onnx", "--inputs", "batch.npz")
    assert (status, "x [batch, 3]" in out) == (0, True)


@pytest.mark.parametrize("metadata", [{}, {"torchport_inputs": json.dumps([1])}])
@pytest.mark.parametrize("words", ["export other -o model.onnx", "verify other recording.npz"])
def test_the_code_in_any_other_folder_is_not_run(cli, tmp_path, words, metadata):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/model.py").write_text("open('ran', 'w').close()")
    save_file({"weight": torch.ones(1)}, "other/weights.safetensors", metadata)
    status, _, err = cli(*words.split())
    assert (status, "--model" in err, (tmp_path / "ran").exists()) == (1, True, False)
