"""`CannedModule`: the LightningModule of all six canned estimators."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.functional import pad
from torch.optim import Optimizer
from torchmetrics import Metric

from torchport.estimator.canned.networks import CannedNetwork
from torchport.estimator.canned.optimizers import OptimizerFn, match_sparsity
from torchport.estimator.canned.task import Task
from torchport.estimator.canned.tf_variables import averages_by_default, name_map
from torchport.feature_column.base import IDS
from torchport.feature_column.encoding import encode_features, ragged_axes
from torchport.feature_column.features import Features
from torchport.heads import BinaryClassHead
from torchport.metrics import Mean
from torchport.runtime.callbacks.metric_state import on_device
from torchport.runtime.front_end import FrontEnd
from torchport.runtime.predictions import PredictionPath
from torchport_compat.checkpoint import open_checkpoint
from torchport_compat.errors import ConfigError, TorchportWarning
from torchport_compat.files import StrPath
from torchport_compat.printing import listed

if TYPE_CHECKING:
    from torchport.export import ExportReport
    from torchport.migrate import LoadReport


class CannedModule(FrontEnd):
    """A canned network, its task, and an optimizer for each of its parts.

    Attributes:
        model: The network from features to logits, with a `dnn`, a `linear` or both.
    """

    _needs_named_features = True

    def __init__(
        self, model: CannedNetwork, task: Task, optimizer_fns: Mapping[str, OptimizerFn]
    ) -> None:
        super().__init__()
        self.model, self.task, self.optimizer_fns = model, task, optimizer_fns
        self.loss_reduction = "sum" if task.reduction == "sum" else "mean"
        # In a plain dictionary, which keeps them out of checkpoints and of DDP's broadcasts.
        self._metrics = {"loss": Mean(), **task.head.create_metrics()}
        _ = self.named_optimizers  # DDP must know which gradients are sparse before it starts

    def get_network(self) -> nn.Module:
        return self.model

    def example_inputs(self, batch: Any) -> tuple[Any, ...]:
        return super().example_inputs(self._as_pair(batch))

    def logits_to_distill(self, outputs: Any) -> Any:
        is_binary = isinstance(self.task.head, BinaryClassHead) and isinstance(outputs, Tensor)
        return pad(outputs, (1, 0)) if is_binary and outputs.shape[-1] == 1 else outputs

    def create_optimizers(self) -> dict[str, Optimizer]:
        made = {name: self.optimizer_fns[name](part) for name, part in self.model.parts().items()}
        for optimizer in made.values():
            if not isinstance(optimizer, Optimizer):
                raise ConfigError(f"An optimizer's function returned {optimizer!r}.")
        match_sparsity(self.model, list(made.values()))
        return made

    def compute_losses(self, batch: Any) -> dict[str, Tensor]:
        return dict.fromkeys(self.named_optimizers, self.task.loss(*self._run(batch)))

    def clip_gradients(
        self,
        optimizer: Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """What a subclass's clipping hook calls. Lightning's own takes no sparse gradients."""
        FrontEnd.configure_gradient_clipping(
            self,
            optimizer,
            gradient_clip_val or self.trainer.gradient_clip_val,
            gradient_clip_algorithm or self.trainer.gradient_clip_algorithm,
        )

    def evaluate_batch(self, batch: Any) -> dict[str, Tensor]:
        results, metrics = self._run(batch), self.evaluation_metrics()
        metrics["loss"].update(self.task.loss(*results))  # TensorFlow's is a mean over batches
        for name, arguments in self.task.head.metric_inputs(*results).items():
            metrics[name].update(*arguments)
        return {}

    def evaluation_metrics(self) -> Mapping[str, Metric]:
        return on_device(self._metrics, self.device)

    def predict_batch(self, batch: Any) -> dict[str, Any]:
        predictions = self.task.predictions(self(*self.example_inputs(batch)))
        return predictions | self.task.class_names(predictions)

    def prediction_module(self) -> nn.Module:
        def predict(features: Features) -> dict[str, Tensor]:
            return self.task.predictions(self.model(features))

        return PredictionPath(predict, model=self.model)

    def import_tf_checkpoint(
        self, path: StrPath, batch: Any = None, **options: Any
    ) -> "LoadReport":
        """Carry on from a run of TensorFlow's estimator, whose names need no map and no batch."""
        strict = options.get("strict", True)
        with open_checkpoint(path) as checkpoint:
            if "name_map" not in options:
                options["name_map"] = name_map(self.model, checkpoint, strict=strict)
            if strict and self.task.reduction == "sum" and averages_by_default(checkpoint):
                warnings.warn(
                    f"{path} is a run of TensorFlow 2 or tf.contrib.learn, whose loss is by "
                    "default the mean over a batch, and here it is the sum. Pass loss_reduction="
                    '"sum_over_batch_size", and an optimizer with the settings of that run.',
                    TorchportWarning,
                    stacklevel=2,
                )
        report = super().import_tf_checkpoint(path, None, **options)
        report.notes = [note for note in report.notes if "example_inputs" not in note]
        return report

    def export(self, path: StrPath, example_inputs: Any = None, **options: Any) -> "ExportReport":
        """Write the predictions as ONNX, whose inputs are the result of `encode_features`."""
        (features,) = self.example_inputs(example_inputs)
        inputs = encode_features(features, self.model.columns)
        options.setdefault("dynamic_axes", ragged_axes(inputs, self.model.columns))
        report = super().export(path, (inputs,), **options)
        if not (outside := [name for name in inputs if name.endswith(IDS)]):
            return report
        note = (
            f"Strings are hashed and looked up outside the ONNX model, for {listed(outside)}. "
            "Feed it torchport.feature_column.encode_features(features, columns)."
        )
        warnings.warn(note, TorchportWarning, stacklevel=2)
        return replace(report, notes=(*report.notes, note))

    def _run(self, batch: Any) -> tuple[Tensor, Tensor, Any]:
        features, labels = self._features_and_labels(batch)
        if labels is None:
            raise ConfigError("A batch must be a pair (features, labels), and this has no labels.")
        logits = self(features)
        return logits, *self.task.targets(features, labels, logits)
