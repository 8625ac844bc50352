"""What `torchport demo` does: the whole migration, through the public API."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray

import torchport
from torchport.demo.digits import DATA, load_digits
from torchport.demo.run import copy_run
from torchport.export import ExportReport
from torchport.migrate.verification.loss_curves import plot_losses
from torchport.runtime import StepCallback, StepModule
from torchport.translated import import_training
from torchport.translation.report import TranslationReport
from torchport_compat.torch_utils.state import dry_run

TRAIN_ROWS, BATCH = 1500, 50
COMPARED_STEPS = 20
TOLERANCE = 1e-4


class Progress(NamedTuple):
    step: int
    accuracy: float
    sparsity: dict[str, float]


@dataclass(frozen=True)
class Outcome:
    """Our figures beside those that TensorFlow gave when it went on from the same checkpoint."""

    translation: TranslationReport
    output_difference: float
    losses: list[float]  # of every step after the checkpoint
    before: Progress
    after: Progress
    tensorflow: dict[str, NDArray[Any]]
    export: ExportReport

    @property
    def loss_differences(self) -> NDArray[np.float64]:
        """For each step, relative to TensorFlow's loss."""
        ratios: NDArray[np.float64] = np.array(self.losses) / self.tensorflow["next_losses"]
        return np.abs(ratios - 1)

    def plot(self, path: Path) -> None:
        expected = self.tensorflow["next_losses"].tolist()
        plot_losses(path, expected, self.losses, TOLERANCE, first_step=self.before.step + 1)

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
    """Copy the bundled run into `folder`, translate it, train it to its end, and export it."""
    images, labels = load_digits()
    # The run's input pipeline gave images with channels last, and one-hot labels.
    x, y = torch.from_numpy(images[..., None]), torch.eye(10)[labels]
    with np.load(DATA / "tensorflow.npz") as recorded:
        tensorflow = dict(recorded)

    announce("Translating the graph, the weights and the training op into PyTorch")
    run, port = copy_run(folder / "run"), folder / "port"
    report = torchport.translate(
        run, port, recipe=run / "recipe.yaml", steps_per_epoch=TRAIN_ROWS // BATCH
    )
    assert isinstance(report, TranslationReport)
    module: StepModule = import_training(port).load()
    network = module.get_network()

    def predict() -> NDArray[np.float32]:
        with dry_run(network):
            logits: NDArray[np.float32] = network(x[TRAIN_ROWS:]).numpy()
        return logits

    def measure() -> Progress:
        accuracy = float(np.mean(predict().argmax(1) == labels[TRAIN_ROWS:]))
        pruned = (module.tf_import or {})["masks"]
        return Progress(module.global_step, accuracy, {n: _zeros(network, n) for n in pruned})

    announce("Comparing its outputs with TensorFlow's")
    difference, before = float(np.abs(predict() - tensorflow["logits"]).max()), measure()

    announce("Continuing the training under Lightning, and pruning as the recipe says")
    estimator, curve = torchport.Estimator(module, folder / "training"), _LossCurve()
    estimator.train(torchport.array_input_fn(x[:TRAIN_ROWS], y[:TRAIN_ROWS], BATCH), hooks=[curve])

    announce("Exporting ONNX and checking it in ONNX Runtime")
    return Outcome(
        translation=report,
        output_difference=difference,
        losses=curve.losses,
        before=before,
        after=measure(),
        tensorflow=tensorflow,
        export=estimator.export(folder / "digits.onnx", (x[:2],)),
    )


def _zeros(network: torch.nn.Module, name: str) -> float:
    return (network.get_parameter(name) == 0).float().mean().item()
