import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import torchport
from torchport.demo import load_digits
from torchport.demo.digits import DATA


def test_the_demo_migrates_the_run_into_a_new_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "torchport-demo").mkdir()
    status, out, err = cli("demo", "--plot", "losses.svg")
    assert status == 0
    assert all(label in Path("losses.svg").read_text() for label in ("TensorFlow", "PyTorch"))
    assert "warning" not in err
    assert "add that to training.py" not in out  # the recipe does what SparseML's ops did
    for label in ["outputs on 297 test images", "next 20 losses, relative"]:
        assert 0 < float(re.search(rf"{label}\s+(\S+)", out)[1]) < 1e-4
    assert re.search(r"logits\s+nn\.Dense\(256, 10\)", out)

    folder = tmp_path / "torchport-demo-2"
    for original in (DATA / "tf_run").iterdir():
        assert (folder / "run" / original.name).read_bytes() == original.read_bytes()
    images, labels = load_digits()
    session = onnxruntime.InferenceSession(folder / "digits.onnx")
    (logits,) = session.run(None, {session.get_inputs()[0].name: images[1500:, ..., None]})
    accuracy = np.mean(logits.argmax(1) == labels[1500:])
    assert re.search(rf"  test accuracy\s+\S+\s+{accuracy:.1%}", out)
    assert accuracy == pytest.approx(np.load(DATA / "tensorflow.npz")["final_accuracy"], abs=0.02)


def test_the_demo_writes_over_nothing(cli, tmp_path):
    assert cli("demo", "-o", tmp_path) == (
        1,
        "",
        f"error: {tmp_path} exists already. Choose a new folder.\n",
    )


def test_a_plot_that_cannot_be_drawn_stops_the_demo_at_once(cli, tmp_path):
    status, _, err = cli("demo", "-o", tmp_path / "demo", "--plot", tmp_path / "losses.txt")
    assert (status, "image format" in err, list(tmp_path.iterdir())) == (1, True, [])


def test_importing_the_package_and_inspecting_need_no_torch():
    code = "import sys, torchport.cli; torchport.cli.main(['inspect', sys.argv[1]]);"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, DATA / "tf_run"]).returncode == 0


def test_every_public_name_resolves():
    assert all(getattr(torchport, name) is not None for name in torchport.__all__)
    assert not hasattr(torchport, "Session")
