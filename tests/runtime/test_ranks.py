"""Two real gloo processes. The contract test covers what every front end must do with them."""

import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from tests.helpers.trainers import make_trainer
from tests.helpers.weights import assert_same_weights
from tests.runtime.toy import Toy, TwoOptimizers, data, numbered
from torchport import optim
from torchport.runtime import Engine, StepCallback, array_input_fn
from torchport.runtime.distributed.collectives import gather_objects
from torchport.runtime.distributed.fork_launcher import forked_ranks
from torchport_compat.errors import TorchportError

INPUTS = {
    "arrays": lambda x, y, size: array_input_fn(x, y, size, shuffle=True),
    "loader": lambda x, y, size: DataLoader(TensorDataset(x, y), size, shuffle=True),
    "generator": lambda x, y, size: lambda: zip(x.split(size), y.split(size), strict=True),
    "sharded loader": lambda x, y, size: DataLoader(
        TensorDataset(x, y), size, sampler=DistributedSampler(x, 2, 0)
    ),
}


@pytest.mark.parametrize("make_input", INPUTS.values(), ids=INPUTS)
def test_every_kind_of_input_is_sharded(make_input):
    runs = {}
    for devices in (1, 2):
        config = {"devices": devices, "seed": 0, "gradient_clip_val": 0.3}
        engine = runs[devices] = Engine(TwoOptimizers(), None, config)
        engine.train(make_input(*data(19), 8 // devices), epochs=2)
    assert runs[2].module.global_step == 6
    assert_same_weights(runs[2].module, runs[1].module, atol=1e-6)
    uneven = make_input(torch.zeros(3, 3), torch.tensor([[0.0], [0], [3]]), 1)
    assert runs[2].evaluate(uneven)["label"] == 1


def test_a_rank_with_nothing_to_evaluate():
    x, y = data(2)
    results = Engine(Toy(), None, {"devices": 2}).evaluate(array_input_fn(x, y))
    assert results["label"] == pytest.approx(y.mean().item())


def test_a_stock_trainer_counts_no_padding():
    rows = TensorDataset(torch.zeros(3, 3), torch.tensor([[3.0], [0], [0]]))
    with forked_ranks(2, threads=1):
        running = make_trainer(strategy="ddp", devices=2)
        (results,) = running.validate(Toy(), DataLoader(rows, 2), verbose=False)
    assert results["val_label"] == 1


class Lookup(Toy):
    """Sparse gradients, and a parameter that only some batches reach."""

    def __init__(self):
        super().__init__()
        self.net = nn.ParameterDict({"table": torch.randn(6, 2), "rare": torch.ones(())})

    def create_optimizers(self):
        return {"all": optim.MomentumOptimizer(self.parameters(), 0.1, 0.9)}

    def compute_losses(self, rows):
        values = nn.functional.embedding(rows, self.net["table"], sparse=True).square().sum(1)
        if (rows == 5).any():
            values = values + (rows == 5) * self.net["rare"]
        return {"all": values.mean()}


@pytest.mark.parametrize("split", [{"devices": 2}, {"accumulate_grad_batches": 2}])
def test_sparse_and_missing_gradients(split):
    rows, joined, parted = torch.tensor([0, 1, 1, 5, 2, 2, 3, 0, 4, 4, 4, 1]), Lookup(), Lookup()
    Engine(joined, None, {"gradient_clip_val": 1}).train(array_input_fn(rows, None, 4), epochs=2)
    Engine(parted, None, {"gradient_clip_val": 1, **split}).train(
        array_input_fn(rows, None, 2), epochs=2
    )
    assert_same_weights(parted, joined, atol=1e-6)


@pytest.mark.parametrize("synchronized", [True, False])
def test_batch_norm(synchronized):
    def run(size, rows=slice(None), **settings):
        module = Toy(optimizer="GradientDescentOptimizer")
        module.net.insert(0, nn.BatchNorm1d(3))
        x, y = data(8)
        Engine(module, None, settings).train(array_input_fn(x[rows], y[rows], size))
        return module

    together = run(4, devices=2, sync_batchnorm=synchronized)
    if synchronized:
        assert_same_weights(together, run(8), atol=1e-6)
    else:  # the statistics are rank 0's, as they were the first tower's
        torch.testing.assert_close(
            together.net[0].running_mean, run(4, slice(4)).net[0].running_mean
        )


def test_ranks_draw_different_dropout():
    class Draw(StepCallback):
        def on_step_end(self, trainer, module, step):
            self.draws = gather_objects(trainer, torch.rand(()).item())

    Engine(Toy(), None, {"devices": 2}).train(numbered, steps=1, hooks=[hook := Draw()])
    assert len(set(hook.draws)) == 2


@pytest.mark.parametrize(("rank", "kind"), [(0, KeyError), (1, TorchportError)])
def test_the_first_error_reaches_the_caller_who_is_left_as_before(rank, kind):
    class Fail(StepCallback):
        def on_step_end(self, trainer, module, step):
            if trainer.global_rank == rank:
                raise KeyError("the real cause")

    environment = dict(os.environ)
    with pytest.raises(kind, match="the real cause"):
        Engine(Toy(), None, {"devices": 2}).train(numbered, hooks=[Fail()])
    assert dict(os.environ) == environment
    assert not torch.distributed.is_initialized()


SCRIPT = """
import sys
from tests.runtime.toy import Toy, numbered
from torchport.runtime import Engine

engine = Engine(Toy(), sys.argv[1], {"devices": 2, **SETTINGS})
engine.train(numbered, steps=2)
loss = engine.evaluate(numbered)["loss"]
engine.train(numbered, steps=2)
sys.stdout.write(f"{engine.module.global_step} {len(list(engine.predict(numbered)))}\\n")
"""


@pytest.mark.parametrize(
    ("settings", "copies"), [({}, 1), pytest.param({"strategy": "ddp"}, 2, marks=pytest.mark.slow)]
)
def test_a_script_trains_evaluates_and_trains_again_in_silence(settings, copies, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.replace("SETTINGS", repr(settings)))
    done = subprocess.run(
        [sys.executable, tmp_path / "script.py", tmp_path / "run"],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(sys.path),
            "GLOO_SOCKET_IFNAME": "lo",
        },
        capture_output=True,
        text=True,
        timeout=200,
    )
    # torch 2.9 prints this as each rank connects, in pieces that interleave.
    greeting = r"\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected.*? : "
    printed = re.findall(r"4 6|[^\d\s]+", re.sub(greeting, "", done.stdout))
    assert (done.returncode, printed, done.stderr) == (0, ["4 6"] * copies, "")
