"""A step of Model and of BaseModel beside the Estimator's, on an MLP at batch 64."""

import argparse
import tempfile

import torch
import torch.nn.functional as F
from harness import Sample, compare, time_calls
from torch import nn

import torchport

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


def estimator(folder, steps, optimizer, metrics):
    module = torchport.ClassificationEstimatorModule(
        make_mlp(), metrics=metrics, optimizer=optimizer, optimizer_params={"learning_rate": 1e-3}
    )
    run = torchport.Estimator(module, folder, {"enable_progress_bar": False})
    run.train(torchport.array_input_fn(X, Y, BATCH), steps=steps)


def model(folder, steps):
    net = Compiled()
    net.compile("adam", "sparse_categorical_crossentropy", metrics=["acc"], checkpoint_dir=folder)
    net.fit(X, Y, BATCH, shuffle=False, max_steps=steps, verbose=0)


def base_model(folder, steps):
    data, settings = {"training": {"x": X, "y": Y}}, {"enable_progress_bar": False}
    net = Based(data, batch_size=BATCH, learning_rate=1e-3, run_config=settings)
    net.fit(steps, output_dir=folder, checkpoint_path=folder)


def per_step(train, steps, *args):
    """A whole run, with its summaries and its checkpoint, divided by its steps."""

    def run(steps=steps):
        with tempfile.TemporaryDirectory() as folder:
            return Sample(time_calls(lambda: train(folder, steps, *args)).seconds / steps)

    run(10)
    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    steps = parser.parse_args().steps
    compare(
        "A training step with Adam and running accuracy",
        {
            "Estimator": per_step(estimator, steps, "AdamOptimizer", ["accuracy"]),
            "Model": per_step(model, steps),
        },
    )
    compare(
        "A training step with RMSProp",
        {
            "Estimator": per_step(estimator, steps, "RMSPropOptimizer", []),
            "BaseModel": per_step(base_model, steps),
        },
    )
