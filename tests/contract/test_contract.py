"""What every front end promises. `test_xla.py` holds the same entries to XLA."""

import os
import signal
import socket
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

from tests.contract.entry import BATCH, STEPS, all_entries
from tests.helpers.callbacks import AtStep
from tests.helpers.events import read_events
from tests.helpers.processes import in_child
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights, weights
from torchport import data
from torchport.runtime import NanLossError
from torchport.runtime.checkpointing.files import list_checkpoints
from torchport.runtime.distributed.collectives import gather_objects
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport_compat.errors import TorchportError, TorchportWarning
from torchport_compat.torch_utils.trees import leaves


def train(entry, folder, max_steps=STEPS, hooks=(), **settings):
    """A run with everything that has state: dropout, shuffling, slots and masks."""
    run = entry.open(folder, dropout=0.2, **settings)
    run.train(entry.loader(shuffle=True), max_steps=max_steps, hooks=[entry.recipe(), *hooks])
    return weights(run.module)


@cache
def unbroken(entry, devices):
    return train(entry, None, devices=devices)


def test_a_stock_trainer_trains_it_and_resumes_in_mid_epoch(entry, tmp_path):
    def fit(max_steps, ckpt_path=None):
        module, trainer = (
            entry.module(0.2),
            make_trainer(default_root_dir=tmp_path, max_steps=max_steps),
        )
        torch.manual_seed(7 if ckpt_path else 3)
        trainer.fit(module, entry.loader(shuffle=True), ckpt_path=ckpt_path)
        assert trainer.global_step == module.global_step == max_steps
        return weights(module), trainer

    whole, _ = fit(STEPS)
    halfway, trainer = fit(8)
    trainer.save_checkpoint(tmp_path / "halfway.ckpt")
    assert any(not torch.equal(halfway[name], whole[name]) for name in whole)
    assert_same_weights(fit(STEPS, tmp_path / "halfway.ckpt")[0], whole)


def test_plain_ddp_gives_the_weights_of_one_process(entry, tmp_path):
    alone, together = entry.module(), entry.module()
    make_trainer(default_root_dir=tmp_path, max_steps=STEPS).fit(alone, entry.loader())
    with forked_ranks(2, threads=1):
        sampler = torch.utils.data.DistributedSampler(entry.loader().dataset, shuffle=False)
        trainer = make_trainer(
            default_root_dir=tmp_path, max_steps=STEPS, strategy="ddp", devices=2
        )
        trainer.fit(together, entry.loader(BATCH // 2, sampler=sampler))
    assert_same_weights(weights(together), weights(alone), atol=1e-5)


def test_resuming_is_exact(entry, tmp_path):
    for stop in [1, 6, 9]:
        train(entry, tmp_path, stop)
    assert_same_weights(train(entry, tmp_path), unbroken(entry, 1))
    checkpoint = torch.load(list_checkpoints(tmp_path)[STEPS], weights_only=True)
    assert checkpoint["torchport"]["format_version"] == 1
    assert checkpoint["global_step"] == STEPS


def test_a_run_that_is_killed_while_saving_resumes_exactly(entry, tmp_path):
    for step in [3, 8]:
        pause = AtStep(step + 3, lambda *_: time.sleep(60))
        child = in_child(
            lambda p=pause: train(entry, tmp_path, hooks=[p], save_checkpoints_steps=1)
        )
        while child.is_alive() and max(list_checkpoints(tmp_path), default=0) < step + 2:
            if any(tmp_path.glob(f".torchport-{step}.*")):
                break
        child.kill()
        child.join()
        assert child.exitcode == -signal.SIGKILL
    assert_same_weights(train(entry, tmp_path), unbroken(entry, 1))
    assert not list(tmp_path.glob(".torchport-*"))


@pytest.mark.parametrize("devices", [1, 2])
def test_sigterm_saves_and_exits(entry, tmp_path, devices):
    def terminate(trainer, module):
        if trainer.global_rank == devices - 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with pytest.raises(SystemExit) as stop:
        train(entry, tmp_path, hooks=[AtStep(7, terminate)], devices=devices)
    assert stop.value.code == 143
    assert max(list_checkpoints(tmp_path)) == 7
    assert_same_weights(train(entry, tmp_path, devices=devices), unbroken(entry, devices))


def test_a_damaged_checkpoint_gives_way_to_the_one_before(entry, tmp_path):
    train(entry, tmp_path, 9, save_checkpoints_steps=4)
    newest = list_checkpoints(tmp_path)[9]
    newest.write_bytes(newest.read_bytes()[:-100])
    with pytest.warns(TorchportWarning, match="torchport-9.ckpt is damaged"):
        resumed = train(entry, tmp_path)
    assert_same_weights(resumed, unbroken(entry, 1))


def test_a_nan_loss_stops_the_run_and_spoils_no_checkpoint(entry, tmp_path):
    batches = entry.input_fn()()
    for leaf in leaves(batches[3]):
        if leaf.is_floating_point():
            leaf.fill_(torch.nan)
    run = entry.open(tmp_path, save_checkpoints_steps=1)
    with pytest.raises(NanLossError):
        run.train(lambda: batches, max_steps=STEPS)
    assert max(list_checkpoints(tmp_path)) == 3
    saved = torch.load(list_checkpoints(tmp_path)[3], weights_only=True)["state_dict"]
    assert all(value.isfinite().all() for value in saved.values())


def test_two_processes_equal_one_on_the_joined_batch(entry, tmp_path):
    def compare_ranks(trainer, module):
        assert_same_weights(*gather_objects(trainer, weights(module)))

    alone, together = entry.open(), entry.open(tmp_path, devices=2)
    alone.train(entry.input_fn(rows=42), max_steps=STEPS, hooks=[entry.recipe()])
    for stop in [5, STEPS]:  # the last round of a pass leaves rank 1 without a batch
        hooks = [entry.recipe(), AtStep(stop, compare_ranks)]
        together.train(entry.input_fn(BATCH // 2, rows=42), max_steps=stop, hooks=hooks)
        if entry.evaluates:
            results = together.evaluate(entry.input_fn(5))
    assert_same_weights(weights(together.module), weights(alone.module), atol=1e-5)
    if entry.evaluates:
        entry.assert_same_results(results, alone.evaluate(entry.input_fn(44)))


def test_accumulation_equals_the_joined_batch(entry):
    joined, accumulated = entry.open(), entry.open(accumulate_grad_batches=2)
    joined.train(entry.input_fn(), max_steps=STEPS)
    accumulated.train(entry.input_fn(BATCH // 2), max_steps=STEPS)
    assert_same_weights(weights(accumulated.module), weights(joined.module), atol=1e-5)


def test_a_dead_rank_ends_the_job_which_then_resumes(entry, tmp_path):
    def die(trainer, module):
        if trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(TorchportError, match="Rank 1 was killed by SIGKILL"):
        train(entry, tmp_path, hooks=[AtStep(7, die)], devices=2, save_checkpoints_steps=2)
    assert_same_weights(train(entry, tmp_path, devices=2), unbroken(entry, 2))


def test_two_torchrun_nodes_equal_one_process(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={rank}", "-m", "tests.contract.torchrun_node", tmp_path],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in range(2)
    ]
    try:
        assert [node.wait(400) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    for entry in all_entries():
        alone = entry.open()
        alone.train(entry.input_fn(), max_steps=5)
        expected = alone.evaluate(entry.input_fn()) if entry.evaluates else {}
        alone.train(entry.input_fn(), max_steps=STEPS)
        for rank in range(2):
            trained, results = torch.load(tmp_path / f"{entry.name}-{rank}.pt")
            assert_same_weights(trained, weights(alone.module), atol=1e-5)
            entry.assert_same_results(results, expected)
        writers = {path.name.split(".")[-2] for path in (tmp_path / entry.name).rglob("events.*")}
        assert len(writers) == 1  # event files carry their process's id


def test_a_recipe_prunes_it_and_its_summaries_have_tensorflows_tags(entry, tmp_path, recwarn):
    run, recipe = entry.open(tmp_path, save_summary_steps=7, log_step_count_steps=7), entry.recipe()
    run.train(entry.input_fn(), max_steps=STEPS, hooks=[recipe])
    assert recipe.masks
    network = dict(run.module.get_network().named_parameters())
    for name, mask in recipe.masks.items():
        assert torch.equal(network[name] != 0, mask)
        assert (~mask).sum().item() == pytest.approx(mask.numel() / 2, abs=1.5)
    tags = read_events(tmp_path).Tags()["scalars"]
    assert {"loss", "global_step/sec", "sparsity/total"} <= set(tags)
    if entry.evaluates:
        loss = run.evaluate(entry.input_fn())["loss"]
        (event,) = read_events(tmp_path / "eval").Scalars("loss")
        assert (event.step, event.value) == (STEPS, pytest.approx(loss))
    assert not [w.message for w in recwarn if "lightning" in w.filename]


def test_tfrecords_train_it_as_the_same_batches_do(entry, tmp_path):
    x, y = (values.numpy() for values in entry.examples())
    records = (data.serialize_example({"x": x[n], "y": y[n]}) for n in range(len(y)))
    data.write_tfrecords(tmp_path / "train", records)
    spec = {"x": data.FixedLenFeature(x.shape[1:], float), "y": data.FixedLenFeature([], int)}
    input_fn = data.tfrecord_input_fn(
        tmp_path / "train",
        spec,
        batch_size=BATCH,
        map_fn=lambda batch: entry.batch(torch.tensor(batch["x"]), torch.tensor(batch["y"])),
    )
    from_records, from_arrays = entry.open(), entry.open()
    from_records.train(input_fn, max_steps=STEPS)
    from_arrays.train(entry.input_fn(), max_steps=STEPS)
    assert_same_weights(weights(from_records.module), weights(from_arrays.module))


def test_it_exports_what_it_predicts(entry, tmp_path):
    run = entry.open(dropout=0.2)
    run.train(entry.input_fn(), max_steps=STEPS, hooks=[entry.recipe()])
    before = weights(run.module)
    report = run.export(tmp_path / "model.onnx", entry.input_fn(1))
    assert_same_weights(weights(run.module), before)
    assert report.step == STEPS

    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (name,) = report.inputs
    (predicted,) = run.predict(entry.input_fn(7, rows=7), yield_single_examples=False)
    exported = session.run(None, {name: entry.examples(7)[0].numpy()})
    for got, expected in zip(exported, leaves(predicted), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)
