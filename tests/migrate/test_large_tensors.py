"""Large tensors are read a block at a time, straight into their places."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import torchport
from tests.compat.checkpoint.samples import RECORDED, expectation, write_bundle
from tests.helpers.weights import assert_same_weights
from tests.migrate import ports
from tests.migrate.recordings import load, recording
from torchport.migrate import in_place
from torchport.migrate.in_place import loading_in_place
from torchport_compat import CheckpointError, open_checkpoint
from torchport_compat.checkpoint import bundle
from torchport_compat.errors import TorchportWarning

KERNEL = np.random.default_rng(0).random((2000, 1000), np.float32)


@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize("name", ["partitioned_v2", "grid", "types_v2", "types_v1"])
def test_the_blocks_make_up_the_tensor(name, size, monkeypatch):
    monkeypatch.setattr(bundle, "_BLOCK_BYTES", size)
    with open_checkpoint(RECORDED / name / expectation(name)["open"]) as checkpoint:
        for key in (key for key in checkpoint if checkpoint.info(key).nbytes):
            joined = np.zeros_like(checkpoint[key])
            for region, block in checkpoint.blocks(key):
                joined[region] = block
            assert joined.tobytes() == checkpoint[key].tobytes()


def test_loading_in_place_gives_the_same_weights_and_slots(monkeypatch):
    def loaded():
        net = ports.autoencoder()
        optimizer = torchport.optim.create("AdamOptimizer", net.parameters(), **ports.ADAM[1])
        inputs = (torch.ones(1, 4, 6, 3),)
        torchport.load_tf_checkpoint(
            net, recording("autoencoder"), example_inputs=inputs, optimizer=optimizer
        )
        return net, optimizer.state_dict()["state"]

    whole, whole_slots = loaded()
    monkeypatch.setattr(bundle, "_BLOCK_BYTES", 40)
    monkeypatch.setattr(in_place, "_LEAST_BYTES", 0)
    with loading_in_place():
        net, slots = loaded()
    assert_same_weights(net, whole)
    assert slots
    torch.testing.assert_close(slots, whole_slots, rtol=0, atol=0)


def test_the_comparison_with_the_translation_holds_in_place_and_leaves_no_trace(monkeypatch):
    def make(hidden):
        return nn.Sequential(nn.Linear(4, 6), hidden(), nn.Linear(6, 3))

    def spoil(layer, *_):
        layer.weight.data.zero_()

    load(expected := make(nn.Tanh), "beside_softmax")
    monkeypatch.setattr(in_place, "_LEAST_BYTES", 0)
    right, wrong = make(nn.Tanh), make(nn.Sigmoid)
    right[0].register_forward_hook(spoil)
    with loading_in_place():
        assert "layers agree" in str(load(right, "beside_softmax"))
        with pytest.raises(TorchportWarning, match="differs from the graph's translation"):
            load(wrong, "beside_softmax")
    assert_same_weights(right, expected)


def test_convert_never_holds_a_second_copy(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_BLOCK_BYTES", 2**18)
    prefix = write_bundle(tmp_path / "model", {"dense/kernel": KERNEL})
    (tmp_path / "port.py").write_text("import torch\nnet = torch.nn.Linear(2000, 1000, False)")
    command = ["convert", prefix, "--model", f"{tmp_path}/port.py:net", "--force", "-o"]
    assert cli(*command, tmp_path / "a.safetensors")[0] == 0  # for what is imported on use
    tracemalloc.start()  # which counts NumPy's memory, and not the model's
    try:
        assert cli(*command, tmp_path / "a.safetensors")[0] == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.3 * KERNEL.nbytes
    assert np.array_equal(load_file(tmp_path / "a.safetensors")["weight"], KERNEL.T)


def test_damage_in_the_first_block_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "_BLOCK_BYTES", 2**18)
    prefix = write_bundle(tmp_path / "model", {"dense/kernel": KERNEL})
    with Path(f"{prefix}.data-00000-of-00001").open("r+b") as file:
        file.write(b"\0\0\0\0")
    with loading_in_place(), pytest.raises(CheckpointError, match="checksum"):
        torchport.load_tf_checkpoint(nn.Linear(2000, 1000, False), prefix)
