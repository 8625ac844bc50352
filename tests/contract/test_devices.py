"""Every front end on a second device: a stand-in on every run, and CUDA under `make test-gpu`."""

import pytest
import torch

from tests.contract.entry import STEPS
from tests.helpers import stand_in
from tests.helpers.devices import needs_stand_in, on_each_device
from tests.helpers.processes import run_in_child
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights, weights
from torchport.runtime.distributed.fork_launcher import forked_ranks


@on_each_device
def test_it_does_there_what_it_does_on_the_cpu(entry, device, tmp_path):
    def work(folder, **settings):
        for step in (5, STEPS):
            run = entry.open(folder, gradient_clip_val=1.0, save_summary_steps=4, **settings)
            run.train(entry.loader(), max_steps=step, hooks=[entry.recipe()])
        results = run.evaluate(entry.loader()) if entry.evaluates else {}
        predictions = list(run.predict(entry.loader()))
        return weights(run.module), results, predictions

    there, here = work(tmp_path / "there", accelerator=device.accelerator), work(tmp_path / "here")
    assert_same_weights(there[0], here[0], atol=1e-4)
    entry.assert_same_results(there[1], here[1])
    torch.testing.assert_close(there[2], here[2], rtol=0, atol=1e-4)


@on_each_device
@pytest.mark.slow
def test_a_stock_trainer_fits_it_twice_there(entry, device):
    def fit(accelerator):
        module = entry.module()
        for step in (3, 6):
            trainer = make_trainer(
                accelerator=accelerator, max_steps=step, accumulate_grad_batches=2
            )
            trainer.fit(module, entry.loader(), entry.loader() if entry.evaluates else None)
        return weights(module)

    assert_same_weights(fit(device.accelerator), fit("cpu"), atol=1e-4)


@needs_stand_in
@pytest.mark.slow
def test_no_collective_gets_a_cpu_tensor(entry, tmp_path):
    alone = entry.open().train(entry.input_fn(), max_steps=STEPS, hooks=[entry.recipe()])

    def work():
        with forked_ranks(2, threads=1), stand_in.stand_in() as accelerator:
            run = entry.open(tmp_path, accelerator=accelerator, devices=2, sync_batchnorm=True)
            run.train(entry.input_fn(4), max_steps=STEPS, hooks=[entry.recipe()])
            if entry.evaluates:
                run.evaluate(entry.input_fn(5))
            assert_same_weights(weights(run.module), weights(alone.module), atol=1e-4)

    run_in_child(work)


@needs_stand_in
def test_the_stand_in_refuses_what_cuda_and_nccl_refuse():
    def work():
        with forked_ranks(2, threads=1), stand_in.stand_in():
            there = torch.ones(2, device=stand_in.NAME)
            torch.distributed.all_reduce(there)
            assert there.tolist() == [2, 2]
            with pytest.raises(RuntimeError, match="same device"):
                there + torch.ones(2)
            with pytest.raises(RuntimeError, match="CPU tensor"):
                torch.distributed.all_reduce(torch.ones(2))

    run_in_child(work)
