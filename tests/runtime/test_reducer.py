"""Modules with one optimizer on several processes: DDP's reducer, and FSDP2."""

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.helpers.callbacks import Losses
from tests.helpers.processes import run_in_child
from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights, weights
from tests.runtime.toy import Toy, data
from torchport import nn as tf_nn
from torchport.runtime import Engine, RunConfig, array_input_fn
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport_compat.errors import ConfigError


def train(module, devices=1, batch_size=12, rows=27, hooks=(), steps=7, folder=None, **settings):
    """With 27 rows, each epoch's last round leaves some rank without a batch."""
    size = batch_size // devices // settings.get("accumulate_grad_batches", 1)
    engine = Engine(module, folder, RunConfig(devices=devices, seed=0, **settings))
    engine.train(array_input_fn(*data(rows), size), max_steps=steps, hooks=hooks)
    return module


def test_gradients_travel_in_ddps_buckets_during_the_backward_pass():
    module, early = Toy(), []

    def note(group, bucket):
        early.append(module.net[0].weight.grad is None)
        return allreduce_hook(group, bucket)

    with forked_ranks(2, threads=1):
        hook = LambdaCallback(on_train_start=lambda t, _: t.model.register_comm_hook(None, note))
        trainer = make_trainer(
            hook, strategy=DDPStrategy(bucket_cap_mb=1e-6), devices=2, max_steps=1
        )
        trainer.fit(module, DataLoader(TensorDataset(*data()), 4))
    assert early[0]  # before the first layer had its gradient
    assert len(early) == 4


class Branches(Toy):
    """One layer is never used, and one only for some examples and steps."""

    def __init__(self):
        super().__init__()
        self.never, self.some = nn.Linear(3, 1), nn.Linear(3, 1)

    def forward(self, x):
        output, chosen = self.net(x), x[:, :1] > 1.2
        if chosen.any() and self.global_step % 3:
            output = output + self.some(x) * chosen
        return output


class Sparse(Toy):
    def __init__(self):
        super().__init__(optimizer="AdagradOptimizer")
        self.table = nn.Parameter(torch.randn(8, 1))

    def forward(self, x):
        return self.net(x) + F.embedding((x[:, 0] * 2).long() % 8, self.table, sparse=True)


class Idle(Toy):
    def compute_losses(self, batch):
        return super().compute_losses(batch) if self.global_step % 3 else {}


class Thawing(Toy):
    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def after_step(self):
        self.net[0].requires_grad_(self.global_step > 1)
        self.net[3].bias.requires_grad_(self.global_step < 4)


class Summed(Toy):
    loss_reduction = "sum"

    def __init__(self):
        super().__init__(optimizer="GradientDescentOptimizer", rate=0.01)
        self.net[3] = tf_nn.Dense(8, 1, kernel_regularizer=tf_nn.regularizers.L2(0.5))

    def compute_losses(self, batch):
        loss = (self(batch[0]) - batch[1]).square().sum()
        return {"all": self.regularized(loss, self.net[0].weight.square().sum())}


class SummedByHand(Summed):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


@pytest.mark.parametrize("kind", [Toy, Branches, Sparse, Idle, Thawing, Summed, SummedByHand])
@pytest.mark.parametrize(("devices", "accumulate"), [(1, 3), (2, 1), (2, 2)])
def test_ranks_and_accumulation_equal_the_joined_batch(kind, devices, accumulate):
    alone, together = Losses(), Losses()
    expected = train(kind(), hooks=[alone])
    hooks = [together, LambdaCallback()]
    module = train(kind(), devices, hooks=hooks, accumulate_grad_batches=accumulate)
    assert_same_weights(module, expected, atol=1e-5)
    assert together.values == pytest.approx(alone.values, rel=1e-5)
    if accumulate == 1:  # without a hook of Lightning's kind, it takes the faster route
        assert_same_weights(train(kind(), devices), module)


class Wide(Toy):
    """Large enough for DDP to regroup its buckets."""

    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(*(nn.Linear(*size) for size in [(3, 600), (600, 600), (600, 1)]))


def test_three_ranks_resume_to_the_same_bits(tmp_path):
    train(Wide(), 3, steps=2, folder=tmp_path)
    assert_same_weights(train(Wide(), 3, steps=4, folder=tmp_path), train(Wide(), 3, steps=4))


def test_each_rank_keeps_its_own_buffers():
    class Counting(Toy):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            assert self.count == self.global_step * self.global_rank
            self.count += self.global_rank
            return self.net(x)

    assert train(Counting(), 2).global_step == 7


class Sharded(Toy):
    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        if self.trainer.world_size > 1:
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_sharded(module, devices, steps, ckpt_path=None):
    strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
    trainer = make_trainer(
        strategy=strategy if devices > 1 else "auto",
        devices=devices,
        max_steps=steps,
        gradient_clip_val=0.5,
        num_sanity_val_steps=0,
    )
    training, validation = TensorDataset(*data(24)), TensorDataset(*data(9))
    samplers = (
        DistributedSampler(each, devices, trainer.global_rank, shuffle=False)
        for each in (training, validation)
    )
    loaders = [DataLoader(s.dataset, 8 // devices, sampler=s) for s in samplers]
    trainer.fit(module, *loaders, ckpt_path=ckpt_path)
    return trainer


@pytest.mark.parametrize("optimizer", ["AdamOptimizer", "RMSPropOptimizer", "Adam"])
def test_fsdp2_shards_a_run_and_resumes_it(optimizer, tmp_path):
    run_in_child(lambda: shard_and_resume(optimizer, tmp_path))  # DTensor's caches hold the rank


def shard_and_resume(optimizer, tmp_path):
    alone, module, resumed = (Sharded(optimizer=optimizer) for _ in range(3))
    fit_sharded(alone, 1, 9)
    fit_sharded(module, 1, 3)  # so that there are slots to shard
    with forked_ranks(2, threads=1):
        fit_sharded(module, 2, 5).save_checkpoint(tmp_path / "5.ckpt")
        torch.distributed.barrier()
        fit_sharded(resumed, 2, 9, tmp_path / "5.ckpt")
        resumed.net.reshard()
        assert resumed.net[0].weight.to_local().shape == (4, 3)
        whole = {name: p.full_tensor().detach() for name, p in resumed.named_parameters()}
    assert_same_weights(whole, weights(alone), atol=1e-5)
    assert resumed.last_evaluation == pytest.approx(alone.last_evaluation, rel=1e-4)


def test_an_engine_refuses_shards():
    config = RunConfig(strategy=ModelParallelStrategy(1, 1))
    with pytest.raises(ConfigError, match="ModelParallelStrategy"), forked_ranks(1, threads=1):
        Engine(Sharded(), config=config).train(array_input_fn(*data()))
