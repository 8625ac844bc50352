"""One contender of the training benchmark, in a process of its own. Prints the seconds per step."""

import multiprocessing
import os
import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice

import lightning
import numpy as np
import torch
from torch import distributed, nn

import torchport
from torchport import nn as tf_nn
from torchport.runtime import StepCallback

SHAPES = {"mlp": (784,), "conv": (3, 32, 32), "lstm": (50, 32)}
BATCH = 64


def network(name):
    if name == "mlp":
        hidden = [tf_nn.Dense(784, 256), nn.ReLU(), tf_nn.Dense(256, 128), nn.ReLU()]
    elif name == "lstm":
        hidden = [tf_nn.RNN(tf_nn.LSTMCell(32, 128, forget_bias=1.0))]
    else:
        hidden = []
        for before, after, stride in ((3, 32, 1), (32, 64, 2), (64, 128, 2)):
            convolution = tf_nn.Conv2d(before, after, 3, stride, "same", bias=False)
            hidden += [convolution, tf_nn.BatchNorm2d(after), nn.ReLU()]
        hidden += [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*hidden, tf_nn.Dense(128, 10))


class Clock(StepCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def estimator(net, x, y, steps, clock, **settings):
    module = torchport.ClassificationEstimatorModule(net)
    with tempfile.TemporaryDirectory() as folder:
        run = torchport.Estimator(module, folder, settings)
        run.train(torchport.array_input_fn(x, y, BATCH), [clock], steps)


def plain_lightning(net, x, y, steps, clock):
    class Plain(lightning.LightningModule):
        def training_step(self, batch, _):
            loss = nn.functional.cross_entropy(net(batch[0]), batch[1])
            self.log("loss", loss)
            clock.on_step_end()
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(net.parameters())

    fit(Plain(), x, y, steps)


def stock_trainer(net, x, y, steps, clock):
    fit(torchport.ClassificationEstimatorModule(net), x, y, steps, clock)


def fit(module, x, y, steps, *callbacks):
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH)
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            max_steps=steps, default_root_dir=folder, accelerator="cpu", callbacks=list(callbacks)
        )
        trainer.fit(module, loader)


def with_tf32(*args):
    torch.set_float32_matmul_precision("high")
    estimator(*args, accelerator="gpu")


def bare_loop(net, x, y, steps, clock, device="cpu"):
    optimizer = torch.optim.Adam(net.to(device).parameters(), fused=True)
    for features, labels in islice(cycle(zip(x.split(BATCH), y.split(BATCH), strict=True)), steps):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(features.to(device)), labels.to(device)).backward()
        optimizer.step()
        clock.on_step_end()


def plain_ddp(net, x, y, steps, clock):
    """The bare loop in two processes of one thread, under torch's DistributedDataParallel."""

    def train(rank):
        torch.set_num_threads(1)
        distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
        wrapped = nn.parallel.DistributedDataParallel(net)
        bare_loop(wrapped, x.chunk(2)[rank], y.chunk(2)[rank], steps, clock)
        distributed.barrier()  # gloo can hang if it is shut down straight after a backward pass
        del wrapped
        distributed.destroy_process_group()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # as torchport's own ranks do
    with tempfile.TemporaryDirectory() as folder:
        other = multiprocessing.get_context("fork").Process(target=train, args=[1])
        other.start()
        train(0)
        other.join()


def side_by_side(*args):
    """Two runs of one thread that exchange nothing: the most that two processes can reach."""
    run = partial(estimator, *args, threads=1)
    other = multiprocessing.get_context("fork").Process(target=run)
    other.start()
    run()
    other.join()


CONTENDERS = {
    "estimator": estimator,
    "lightning": plain_lightning,
    "bare": bare_loop,
    "stock": stock_trainer,
    "bare-gpu": lambda *args: bare_loop(*args, device="cuda"),
    "gpu": lambda *args: estimator(*args, accelerator="gpu"),
    "gpu-tf32": with_tf32,
    "one-thread": lambda *args: estimator(*args, threads=1),
    "two-processes": lambda *args: estimator(*args, threads=1, devices=2),
    "ddp": plain_ddp,
    "side-by-side": side_by_side,
}


def data(name):
    torch.manual_seed(0)
    return torch.randn(2048, *SHAPES[name]), torch.randint(10, (2048,))


def step_time(contender, name, window, windows):
    clock = Clock()
    CONTENDERS[contender](network(name), *data(name), (windows + 2) * window, clock)
    return statistics.median(np.diff(clock.times[window::window])) / window


def memory(steps):
    """Resident megabytes at each tenth of a long run."""

    class Meter(StepCallback):
        def on_step_end(self, trainer, module, step):
            if step % (steps // 10) == 0:
                with open("/proc/self/statm") as statm:
                    pages = int(statm.read().split()[1])
                print(f"{pages * resource.getpagesize() / 2**20:.1f}", end=" ")

    net = nn.Sequential(tf_nn.Dense(784, 16), nn.ReLU(), tf_nn.Dense(16, 10))
    estimator(net, *data("mlp"), steps, Meter(), save_checkpoints_steps=steps // 100)


if __name__ == "__main__":
    if sys.argv[1] == "memory":
        memory(int(sys.argv[2]))
    else:
        print(f"\n{step_time(*sys.argv[1:3], *map(int, sys.argv[3:]))}")
