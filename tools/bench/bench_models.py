"""A step of each front end beside the Estimator's, on an MLP at batch 64.

AdaNet has the MLP as its one candidate. Many short rounds let a noisy machine treat all alike.
"""

import argparse
import io
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout

import torch
import torch.nn.functional as F
from harness import Sample, compare
from torch import nn

import torchport
from torchport import adanet
from torchport.runtime import StepCallback

BATCH = 64
X, Y = torch.rand(BATCH * 200, 784), torch.randint(10, (BATCH * 200,))


def make_mlp():
    torch.manual_seed(0)
    hidden = [nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(128, 10))


class Compiled(torchport.Model):
    def __init__(self):
        super().__init__()
        self.mlp = make_mlp()

    def forward(self, x):
        return self.mlp(x).softmax(-1)


class Based(torchport.BaseModel):
    input_spec = {"x": {"shape": [None, 784], "type": torch.float32}}

    def _build(self, **config):
        self.mlp = make_mlp()

    def _model(self, inputs, mode, **config):
        return {"logits": self.mlp(inputs["x"])}

    def _loss(self, outputs, inputs, **config):
        return F.cross_entropy(outputs["logits"], inputs["y"])

    def _metrics(self, outputs, inputs, **config):
        return {}


class Edflow(torchport.trainers.BaseTrainer):
    def make_losses(self, batch):
        return {"mlp": F.cross_entropy(self.model["mlp"](batch["x"]), batch["y"])}


class Clock(StepCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *_):
        self.times.append(time.perf_counter())


def estimator(folder, steps, clock, optimizer="AdamOptimizer", metrics=()):
    module = torchport.ClassificationEstimatorModule(
        make_mlp(), metrics=metrics, optimizer=optimizer, optimizer_params={"learning_rate": 1e-3}
    )
    torchport.Estimator(module, folder).train(torchport.array_input_fn(X, Y, BATCH), [clock], steps)


def model(folder, steps, clock):
    net = Compiled()
    net.compile(
        "adam",
        "sparse_categorical_crossentropy",
        metrics=["acc"],
        checkpoint_dir=folder,
        train_hooks=[clock],
    )
    net.fit(X, Y, BATCH, shuffle=False, max_steps=steps, verbose=0)


def base_model(folder, steps, clock):
    net = Based({"training": {"x": X, "y": Y}}, batch_size=BATCH, learning_rate=1e-3)
    net.fit(steps, output_dir=folder, checkpoint_path=folder, hooks=[clock])


def edflow(folder, steps, clock):
    config = {"lr": 1e-3, "num_steps": steps, "ckpt_freq": 10_000}
    module = Edflow(config, nn.ModuleDict({"mlp": make_mlp()}))
    input_fn = torchport.array_input_fn({"x": X, "y": Y}, batch_size=BATCH)
    torchport.Estimator(module, folder).train(input_fn, [clock])


def search(folder, steps, clock):
    run = adanet.AutoEnsembleEstimator(
        adanet.MultiClassHead(10), [make_mlp()], steps + 1, model_dir=folder
    )
    run.train(torchport.array_input_fn(X, Y, BATCH), [clock], steps)


def per_step(train, steps, *args):
    """The mean time of a run's steps, summaries included, after the first tenth of them."""

    def run():
        clock = Clock()
        with (
            tempfile.TemporaryDirectory() as folder,
            redirect_stdout(None),
            redirect_stderr(io.StringIO()),
        ):
            train(folder, steps, clock, *args)
        times = clock.times[steps // 10 :]
        return Sample((times[-1] - times[0]) / (len(times) - 1))

    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=21)
    args = parser.parse_args()
    jobs = {
        "Adam": ((), {"edflow BaseTrainer": edflow, "AdaNet": search}),
        "Adam and running accuracy": (("AdamOptimizer", ["accuracy"]), {"Model": model}),
        "RMSProp": (("RMSPropOptimizer",), {"BaseModel": base_model}),
    }
    for title, (settings, others) in jobs.items():
        contenders = {"Estimator": per_step(estimator, args.steps, *settings)}
        contenders |= {name: per_step(train, args.steps) for name, train in others.items()}
        compare(f"A training step with {title}", contenders, args.rounds)
