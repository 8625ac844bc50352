import hashlib
import os
import pty
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file

from tests.compat.checkpoint.samples import RECORDED, copy_of, expectation, write_bundle
from tools.fuzz.checkpoints import SEEDS

RUN = RECORDED / "training_state"


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "model.safetensors"


@pytest.mark.parametrize("name", SEEDS)
def test_the_library_reads_back_tensorflows_bytes(cli, output, name):
    status, out, err = cli("convert", RECORDED / name, "-o", output)
    assert (status, err) == (0, "")
    tensors = expectation(name)["tensors"]
    left_out = {key for key in tensors if tensors[key]["dtype"] in ("string", "complex128")}
    assert all(key in out for key in left_out)
    assert {
        key: (stored["shape"], hashlib.sha256(stored["data"]).hexdigest())
        for key, stored in deserialize(output.read_bytes())
    } == {key: (tensors[key]["shape"], tensors[key]["sha256"]) for key in tensors.keys() - left_out}


def test_types_keep_their_meaning(cli, output):
    cli("convert", RECORDED / "types_v2", "-o", output)
    with safe_open(output, "pt") as file:
        for name in ("bfloat16", "float16", "float64", "int16", "uint16", "bool", "complex64"):
            assert str(file.get_tensor(name).dtype) == f"torch.{name}"


def test_weights_only_says_what_it_left_out(cli, output):
    out = cli("convert", RUN, "-o", output, "--weights-only")[1]
    assert load_file(output).keys() == {"fc/weights", "stray", "w"}
    assert "(optimizer slot): w/Momentum" in out
    assert "(moving average): w/ExponentialMovingAverage" in out
    assert "no mask applied" in out
    with safe_open(output, "np") as file:
        assert file.metadata()["global_step"] == "10"


def test_a_file_is_replaced_only_by_force_and_only_by_a_whole_one(cli, output, tmp_path):
    output.parent.mkdir()
    output.write_text("precious")
    status, _, err = cli("convert", RUN, "-o", output)
    assert (status, "--force" in err) == (1, True)
    shard = copy_of("grid", tmp_path) / "model.data-00000-of-00001"
    shard.write_bytes(shard.read_bytes()[:-1] + b"!")
    status, _, err = cli("convert", shard, "-o", output, "--force")
    assert (status, "checksum" in err) == (1, True)
    assert (list(output.parent.iterdir()), output.read_text()) == ([output], "precious")
    assert cli("convert", RUN, "-o", output, "--force")[0] == 0
    assert load_file(output)["w"].tolist() == [1, 1]


@pytest.mark.parametrize(
    "arguments", [["model.ckpt"], ["model.index"], ["a.safetensors", "--moving-averages"]]
)
def test_what_needs_a_model_is_refused(cli, tmp_path, arguments):
    status, _, err = cli("convert", RUN, "-o", tmp_path / arguments[0], *arguments[1:])
    assert (status, "--model" in err, list(tmp_path.iterdir())) == (1, True, [])


def test_names_stay_text(cli, output, tmp_path):
    write_bundle(tmp_path / "model", {'../"\x1b': 1.0, "__metadata__": 2.0})
    out = cli("convert", tmp_path / "model", "-o", output)[1]
    assert load_file(output).keys() == {'../"\x1b'}
    assert "__metadata__" in out


def test_memory_stays_below_one_tensor(cli, output, tmp_path):
    values = np.arange(2**21, dtype=np.float64)
    write_bundle(tmp_path / "model", {"w": values})
    tracemalloc.start()
    cli("convert", tmp_path / "model", "-o", output)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert np.array_equal(load_file(output)["w"], values)


def test_a_terminal_gets_a_progress_bar(output):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "torchport", "convert", RUN, "-o", output]
    subprocess.run(command, stderr=terminal, stdout=subprocess.PIPE, check=True)
    assert b"80/80 bytes" in os.read(screen, 2**16)
    os.close(screen)
    os.close(terminal)
