"""An Engine's faster route on several processes, and the exchanges among forked ranks."""

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import LambdaCallback
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from tests.helpers.callbacks import Losses
from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Toy, data
from torchport.runtime import Engine, RunConfig, StepCallback, array_input_fn
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport.runtime.distributed.links import find_links

HOOKS = ["on_before_zero_grad", "on_before_backward", "on_after_backward"]


class Calls(StepCallback):
    def __init__(self):
        self.names, self.iterations = [], 0
        for name in [*HOOKS, "on_before_optimizer_step", "on_step_start", "on_step_end"]:
            setattr(self, name, lambda *_, name=name: self.names.append(name))

    def on_train_batch_end(self, *_):
        self.iterations += 1


@pytest.mark.parametrize("devices", [2, 3])
def test_it_gives_the_bits_and_calls_the_hooks_of_lightnings_loop(devices):
    def train(*hooks):
        module, losses, calls = Toy(dropout=0.2), Losses(), Calls()
        engine = Engine(module, None, RunConfig(devices=devices, seed=0, gradient_clip_val=0.5))
        engine.train(array_input_fn(*data(20), 3), max_steps=9, hooks=[losses, calls, *hooks])
        return module, losses.values, calls

    direct, losses, calls = train()
    expected, expected_losses, expected_calls = train(LambdaCallback())
    assert_same_weights(direct, expected)
    assert (losses, calls.names) == (expected_losses, expected_calls.names)
    assert calls.iterations < expected_calls.iterations == 9


def test_a_users_communication_hook_stays():
    buckets = []

    class Register(StepCallback):
        def on_train_start(self, trainer, module):
            trainer.model.register_comm_hook(
                None, lambda group, bucket: buckets.append(1) or allreduce_hook(group, bucket)
            )

    engine = Engine(Toy(), None, {"devices": 2})
    engine.train(array_input_fn(*data(), 4), steps=3, hooks=[Register()])
    assert len(buckets) == 3


def test_each_rank_gathers_in_the_order_of_the_ranks():
    with forked_ranks(4, threads=1):
        for size in (1, 5000):
            parts = find_links(4).gather(bytes([dist.get_rank()] * size))
            assert parts == [bytes([rank] * size) for rank in range(4)]
    assert find_links(4) is None


def test_a_pair_adds_as_gloo_does():
    with forked_ranks(2, threads=1):
        torch.manual_seed(dist.get_rank())
        for size, dtype in [(1_300_001, torch.float32), (7, torch.float64), (9, torch.bfloat16)]:
            ours = torch.randn(size).to(dtype)
            dist.all_reduce(expected := ours.clone())
            find_links(2).add_pair(ours)
            assert torch.equal(ours, expected)
