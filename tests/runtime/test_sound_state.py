"""Damaged or diverged state never passes for sound."""

import math
import zipfile
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

import torchport
from tests.helpers.trainers import make_trainer
from tests.runtime.toy import Toy, data, numbered
from torchport.runtime import NanLossError
from torchport.runtime.checkpointing.files import (
    list_checkpoints,
    read_checkpoint,
    write_checkpoint,
)
from torchport_compat.errors import CheckpointError, TorchportError, TorchportWarning

SMALL = {"state_dict": {"w": torch.arange(4.0)}}


def with_each_bit_flipped(path, positions):
    sound = path.read_bytes()
    for position in positions:
        for bit in range(8):
            with path.open("r+b") as file:
                file.seek(position)
                file.write(bytes([sound[position] ^ 1 << bit]))
            yield
        path.write_bytes(sound)


def test_any_flipped_bit_is_caught(tmp_path):
    write_checkpoint(SMALL, path := tmp_path / "a.ckpt")
    assert torch.equal(torch.load(path)["state_dict"]["w"], SMALL["state_dict"]["w"])
    for _ in with_each_bit_flipped(path, range(path.stat().st_size)):
        with pytest.raises(CheckpointError, match="damaged"):
            read_checkpoint(path)


@pytest.mark.slow
def test_no_flipped_bit_changes_what_a_file_without_our_checksum_gives(tmp_path):
    torch.save(SMALL, path := tmp_path / "a.ckpt")
    with zipfile.ZipFile(path) as archive:
        directory = range(archive.start_dir, path.stat().st_size)
    for _ in with_each_bit_flipped(path, directory):
        try:
            torch.testing.assert_close(read_checkpoint(path), SMALL)
        except CheckpointError:
            continue


def test_the_latest_checkpoint_is_a_sound_one(tmp_path):
    run = torchport.Estimator(Toy(), tmp_path, {"save_checkpoints_steps": 2})
    newest = run.train(numbered, steps=4).latest_checkpoint()
    newest.write_bytes(newest.read_bytes()[:-1])
    with pytest.warns(TorchportWarning, match="torchport-4.ckpt is damaged"):
        assert run.latest_checkpoint().name == "torchport-2.ckpt"


def test_every_save_calls_the_hooks(tmp_path):
    hook = LambdaCallback(on_save_checkpoint=lambda _, module, c: c.update(mine=module.global_step))
    torchport.Estimator(Toy(), tmp_path, {"save_checkpoints_steps": 4}).train(numbered, [hook], 6)
    assert [read_checkpoint(path)["mine"] for path in list_checkpoints(tmp_path).values()] == [4, 6]


def normalized():
    module = Toy()
    module.net.insert(1, nn.BatchNorm1d(8))
    return module


def with_nan():
    x, y = data()
    return [data(), (x.index_fill(0, torch.tensor(0), math.nan), y)]


@pytest.mark.parametrize("has_folder", [False, True])
def test_a_diverged_module_is_not_trained_on(has_folder, tmp_path):
    run = torchport.Estimator(normalized(), tmp_path if has_folder else None)
    with pytest.raises(NanLossError):
        run.train(with_nan())
    with pytest.raises(TorchportError, match=r"running_mean has been NaN.*Build the module again"):
        run.train([data()])
    with pytest.raises(TorchportError, match="running_mean has been NaN"):
        make_trainer(max_steps=5).fit(run.module, DataLoader([data()], None))
    assert not list_checkpoints(tmp_path)


def test_with_a_checkpoint_it_goes_back_to_that(tmp_path):
    run = torchport.Estimator(normalized(), tmp_path, {"save_checkpoints_steps": 1})
    with pytest.raises(NanLossError):
        run.train(with_nan())
    assert math.isfinite(run.train([data()], steps=2).evaluate([data()])["loss"])


@pytest.mark.parametrize("is_stock", [False, True])
@pytest.mark.parametrize("what", ["running_var", "slot"])
def test_what_no_loss_shows_is_not_saved_either(what, is_stock, tmp_path):
    def spoil(trainer, module, *_):
        if module.global_step == 2:
            slots = trainer.optimizers[0].state[module.net[0].bias].values()
            slot = [value for value in slots if torch.is_tensor(value) and value.ndim][-1]
            (slot if what == "slot" else module.net[1].running_var).fill_(math.inf)

    hook = LambdaCallback(on_train_batch_end=spoil)
    if is_stock:
        trainer = make_trainer(hook, ModelCheckpoint(tmp_path, every_n_train_steps=1), max_steps=4)
        train = partial(trainer.fit, normalized(), DataLoader([data()] * 4, None))
    else:
        run = torchport.Estimator(normalized(), tmp_path, {"save_checkpoints_steps": 1})
        train = partial(run.train, [data()], [hook], steps=4)
    with pytest.raises(NanLossError, match="infinite after step 2"):
        train()
    assert [read_checkpoint(path)["global_step"] for path in tmp_path.glob("*.ckpt")] == [1]


@pytest.mark.parametrize("values", [[0.0, -math.inf], [1j, 1j]])
def test_a_mask_or_a_complex_weight_that_turns_to_nan_is_not_saved(values, tmp_path):
    module = Toy()
    module.extra = nn.Parameter(torch.tensor(values), requires_grad=False)
    spoil = LambdaCallback(on_train_batch_end=lambda *_: module.extra[1].fill_(math.nan))
    with pytest.raises(NanLossError, match="extra is NaN"):
        torchport.Estimator(module, tmp_path).train(numbered, [spoil], steps=1)
    assert not list(tmp_path.glob("*.ckpt"))


def test_a_users_own_infinities_are_fine(tmp_path):
    def make():
        module = Toy()
        module.mask = nn.Parameter(torch.tensor([0.0, -math.inf]), requires_grad=False)
        module.register_buffer("best", torch.tensor(math.inf))
        module.register_buffer("late_mask", torch.zeros(2))
        module.register_forward_hook(lambda m, *_: m.late_mask.fill_(-math.inf) is None or None)
        return module

    for step in (2, 4):
        run = torchport.Estimator(make(), tmp_path).train(numbered, max_steps=step)
    assert run.latest_checkpoint().name == "torchport-4.ckpt"


def test_lightnings_ways_to_load_find_a_flipped_bit_too(tmp_path):
    run = torchport.Estimator(Toy(), tmp_path).train(numbered, steps=2)
    file = run.latest_checkpoint()
    stored = bytearray(file.read_bytes())
    stored[stored.index(run.module.net[0].weight.detach().numpy().tobytes())] ^= 1
    file.write_bytes(stored)
    batches = DataLoader(numbered(), None)
    for load in [
        partial(Toy.load_from_checkpoint, file),
        partial(make_trainer(max_steps=3).fit, Toy(), batches, ckpt_path=file),
        partial(make_trainer().validate, Toy(), batches, ckpt_path=file),
    ]:
        with pytest.raises(CheckpointError, match=r"torchport-2\.ckpt is damaged"):
            load()
