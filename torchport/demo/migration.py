"""What `torchport demo` does: the whole migration, through the public API."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray

import torchport
from torchport.demo.digits import DATA, load_digits
from torchport.demo.run import DigitsNet, copy_run
from torchport.export import ExportReport
from torchport.migrate import LoadReport
from torchport.runtime import StepCallback, StepModule
from torchport_compat import open_checkpoint

TRAIN_ROWS, BATCH = 1500, 50
COMPARED_STEPS = 20
TOLERANCE = 1e-4


@dataclass(frozen=True)
class Outcome:
    """Our figures beside those that TensorFlow gave when it went on from the same checkpoint."""

    load: LoadReport
    output_difference: float
    loss_differences: NDArray[np.float64]  # relative, for every step after the checkpoint
    sparsity: dict[str, tuple[float, float]]  # before and after
    before: dict[str, Any]
    after: dict[str, Any]
    tensorflow: dict[str, NDArray[Any]]
    export: ExportReport

    @property
    def agrees(self) -> bool:
        differences = [self.output_difference, *self.loss_differences[:COMPARED_STEPS]]
        return all(difference <= TOLERANCE for difference in differences)


class _LossCurve(StepCallback):
    def __init__(self) -> None:
        self.losses: list[float] = []

    def on_step_end(self, trainer: Trainer, module: StepModule, step: int) -> None:
        assert module.last_loss is not None
        self.losses.append(module.last_loss.item())


def migrate(folder: Path, announce: Callable[[str], None]) -> Outcome:
    """Copy the bundled run into `folder`, carry it on to its recipe's end, and export it."""
    images, labels = load_digits()
    x, y = torch.from_numpy(images[:, None]), torch.from_numpy(labels)
    train_input = torchport.array_input_fn(x[:TRAIN_ROWS], y[:TRAIN_ROWS], BATCH)
    test_input = torchport.array_input_fn(x[TRAIN_ROWS:], y[TRAIN_ROWS:], BATCH)
    with np.load(DATA / "tensorflow.npz") as recorded:
        tensorflow = dict(recorded)

    announce("Reading the TensorFlow checkpoint and verifying its checksums")
    run = copy_run(folder / "run")
    with open_checkpoint(run) as checkpoint:
        dict(checkpoint)

    announce("Mapping it onto a PyTorch module and comparing the outputs")
    net = DigitsNet()
    load = torchport.load_tf_checkpoint(net, run, example_inputs=(x[:2],))
    with torch.no_grad():
        logits = net.eval()(x[TRAIN_ROWS:]).numpy()

    announce("Converting the SparseML recipe")
    recipe = folder / "recipe.yaml"
    torchport.recipes.load_recipe(run / "recipe.yaml").save(recipe)

    announce("Training on under Lightning")
    module = torchport.ClassificationEstimatorModule(
        DigitsNet(),
        metrics=["accuracy"],
        optimizer="MomentumOptimizer",
        optimizer_params={"learning_rate": 0.05, "momentum": 0.9},
        recipe_path=recipe,
        keep_learning_rate=True,  # SparseML never passed the recipe's rate to the optimizer
    )
    estimator, curve = torchport.Estimator(module, run), _LossCurve()
    before = estimator.evaluate(test_input)
    after = estimator.train(train_input, hooks=[curve]).evaluate(test_input)

    announce("Exporting ONNX and checking it in ONNX Runtime")
    export = estimator.export(folder / "digits.onnx", (x[:2],))

    return Outcome(
        load=load,
        output_difference=float(np.abs(logits - tensorflow["logits"]).max()),
        loss_differences=np.abs(np.array(curve.losses) / tensorflow["next_losses"] - 1),
        sparsity={name: (_zeros(net, name), _zeros(module.model, name)) for name in load.masks},
        before=before,
        after=after,
        tensorflow=tensorflow,
        export=export,
    )


def _zeros(network: torch.nn.Module, name: str) -> float:
    return (network.get_parameter(name) == 0).float().mean().item()
